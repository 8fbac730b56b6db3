"""A cold image reaches many nodes through peers, and through one server for comparison."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from ..cluster import MEGABITS, Cluster, Node
from ..content import KIB, MIB, Image
from ..lab import Lab
from ..network import Bridge, inside
from ..process import require
from ..servers import Distribution, Stowage

LAYER_SIZE = 24 * MIB
SMALL_LAYER_SIZE = 4 * MIB  # for one server, which takes as many times longer as there are nodes
MIXED_KIB = [3000, 1, 700, 9000, 40, 5000, 200, 4, 4000, 1500, 100, 1200]
NODES = 16  # of the cases with a fault


@dataclass(frozen=True)
class Workload:
    """An image, and the seconds that one machine takes to pull it from the upstream."""

    lab: Lab
    image: Image
    direct: float

    def record_time(self, name: str, seconds: float, subject: str = Stowage.name) -> None:
        self.lab.record(name, "s", subject, seconds)
        self.lab.record(name, "s", "one direct download", self.direct)

    def record(self, case: str, cluster: Cluster, seconds: float) -> None:
        self.record_time(f"Peers: {case}", seconds)
        self.lab.record(f"Peers: {case}, upstream traffic", "copies", Stowage.name,
                        cluster.take_copies())


def workload(lab: Lab, *sizes: int) -> Workload:
    config, *layers = lab.library.slices([2 * KIB, *sizes])
    image = Image(config, layers)
    with Cluster(lab, image, 1) as cluster:
        machine = cluster.bridge.add(0, MEGABITS)
        seconds = cluster.pull_from(cluster.origin.repository, [machine])
    return Workload(lab, image, seconds)


def nodes_text(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


@contextmanager
def fleet(work: Workload, size: int, slow: int = -1) -> Iterator[tuple[Cluster, list[Node]]]:
    """It has room for one more node."""
    with Cluster(work.lab, work.image, size + 1) as cluster:
        yield cluster, [Node(cluster, number, size, MEGABITS / 10 if number == slow else MEGABITS)
                        for number in range(size)]


def at_once(work: Workload, size: int, case: str = "") -> tuple[float, float]:
    """Returns the most memory that a node had when idle, and during the pull."""
    case = case or nodes_text(size)
    with fleet(work, size) as (cluster, nodes):
        idle = max(node.process.resident_mib() for node in nodes)
        work.record(case, cluster, cluster.pull(nodes))
        work.lab.record(f"Peers: {case}, requests for the tag", "requests", Stowage.name,
                        cluster.origin.tag_requests)
        if size == NODES:
            # The others have not heard of it yet, as before their next look at DNS.
            work.record("a late node", cluster, cluster.pull([Node(cluster, size, size + 1)]))
        peak = max(node.process.peak_mib() for node in nodes)
    return idle, peak


def quarter_killed(work: Workload) -> None:
    layer = work.image.layers[0]
    with fleet(work, NODES) as (cluster, nodes):
        start = time.perf_counter()
        pulls = dict(zip(nodes, cluster.start_pulls(nodes)))
        time.sleep(work.direct / 2)
        victims = {node for node in nodes if node.sources(layer)[-1:] == ["upstream"]}
        require(victims, "no node's log says that it fetches from the upstream")
        victims.add(max(nodes, key=lambda node: node.score(layer)))
        victims.update(random.sample([node for node in nodes if node not in victims],
                                     NODES // 4 - len(victims)))
        for node in victims:
            node.kill()
            require(pulls.pop(node).exception(), "a node had the layer before it was killed")
        errors = Counter(str(pull.exception()) for pull in pulls.values() if pull.exception())
        work.record("a quarter killed", cluster, time.perf_counter() - start)
        work.lab.record_errors("Peers: a quarter killed, failed pulls", "pulls", Stowage.name,
                               errors)


def slow_node(work: Workload, position: int, case: str) -> None:
    """Those before it start first, and then it does, so that it gets this place in the chain."""
    with fleet(work, NODES, position) as (cluster, nodes):
        start, pulls = time.perf_counter(), []
        for group in nodes[:position], [nodes[position]], nodes[position + 1:]:
            pulls += cluster.start_pulls(group)
            for node in group:
                node.await_source(work.image.layers[0])
        del pulls[position]
        seconds = max(pull.result() for pull in pulls) - start
        nodes[position].kill()
        work.record(case, cluster, seconds)


def unreachable(work: Workload) -> None:
    seconds = []
    for members in 0, NODES:
        with Cluster(work.lab, work.image, NODES) as cluster:
            seconds.append(cluster.pull([Node(cluster, 0, members)]))
    work.lab.record("Peers: delay when all are unreachable", "s", Stowage.name,
                    seconds[1] - seconds[0])


def one_server(work: Workload, kind: type[Stowage] | type[Distribution], title: str) -> None:
    for size in 1, 4, NODES:
        with Cluster(work.lab, work.image, size + 1) as cluster:
            with inside(cluster.bridge.add(size, MEGABITS)):
                server = kind(work.lab, cluster.origin, host=Bridge.address(size))
            cluster.callback(server.close)
            machines = [cluster.bridge.add(number, MEGABITS) for number in range(size)]
            work.record_time(f"{title}: {nodes_text(size)}",
                             cluster.pull_from(server.repository, machines), kind.name)


def measure(lab: Lab) -> None:
    small = workload(lab, SMALL_LAYER_SIZE)
    # Each of these has a bridge of its own, and keeps one link busy and the cores idle.
    with ThreadPoolExecutor() as pool:
        servers = [pool.submit(one_server, small, Stowage, "One Stowage"),
                   pool.submit(one_server, small, Distribution, "One distribution")]
        mixing = pool.submit(workload, lab, *(size * KIB for size in MIXED_KIB))
        work, mixed = workload(lab, LAYER_SIZE), mixing.result()
        require(work.direct >= 10, f"the links are too fast: one download took {work.direct} s")
        others = [pool.submit(unreachable, work), *servers]
        for size in 1, 4:
            at_once(work, size)
        for task in others:
            task.result()

    for _ in range(lab.settings.slow_rounds):
        idle, peak = zip(at_once(work, NODES), at_once(work, 64),
                         at_once(mixed, 32, "12 layers on 32 nodes"))
        lab.record("Peers: idle memory", "MiB", Stowage.name, max(idle))
        lab.record("Peers: peak memory", "MiB", Stowage.name, max(peak))
        quarter_killed(work)
        slow_node(work, NODES // 2, "a slow node in the middle")
        slow_node(work, 0, "a slow node first")
