"""Many nodes pull many cold images through one slow uplink, into a cache that is full."""

import multiprocessing
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event

from ..client import Curl, Repository, Session, get, pull, push_image
from ..content import KIB, MIB, Blob, Image, digest_of
from ..lab import Lab
from ..network import inside, link, new_namespace
from ..process import Failure, require, run
from ..servers import UPSTREAM, Nginx, Stowage

MEGABITS = 400  # low enough that the uplink sets the pace, and not this machine's cores
CLIENTS = 500
IMAGES = 50
BASE_SIZES = [2 * MIB, 8 * MIB, 16 * MIB, 24 * MIB, 32 * MIB]
OWN_LAYERS = 2
SMALLEST, LARGEST = KIB, 256 * MIB
LAYERS_AT_ONCE = 3  # as containerd fetches them
FORKING = multiprocessing.get_context("fork")


class Content:
    """Distinct blobs and images, cut from one file."""

    def __init__(self, lab: Lab) -> None:
        self.library = lab.library
        self.source = lab.library.noise(LARGEST + MIB)
        self.count = 0

    def blob(self, size: int) -> Blob:
        self.count += 1
        blob = Blob("", size, self.source.path, 32 * self.count)
        return replace(blob, digest=self.library.remembered(
            f"digest-{blob.offset}-{size}", blob.path, lambda: digest_of(blob.read())))

    def image(self, tag: str, layers: Sequence[Blob]) -> Image:
        return Image(self.blob(2 * KIB), layers, tag)

    def rollout(self) -> list[Image]:
        """The layers' sizes are spread evenly on a logarithmic scale."""
        count = IMAGES * OWN_LAYERS
        sizes = [round(SMALLEST * (LARGEST / SMALLEST) ** (step / (count - 1)))
                 for step in range(count)]
        random.Random(1).shuffle(sizes)
        bases = [self.blob(size) for size in BASE_SIZES]
        return [self.image(f"v{number}", [bases[number % len(bases)],
                                          *map(self.blob, sizes[number::IMAGES])])
                for number in range(IMAGES)]


def blobs_of(image: Image) -> list[Blob]:
    return [image.config, *image.layers]


def distinct_bytes(images: Iterable[Image]) -> int:
    return sum(blob.size for blob in {blob for image in images for blob in blobs_of(image)})


def repository_of(stowage: Stowage, image: Image) -> Repository:
    return replace(stowage.repository, name=f"{UPSTREAM}/team/{image.tag}")


def fill(lab: Lab, content: Content, max_size: int) -> tuple[Stowage, Image]:
    """Returns a server at its cap, and the image that it cached last."""
    images = [content.image(f"old{number}", [content.blob(64 * MIB)])
              for number in range(max_size // (64 * MIB) + 1)]
    stowage = Stowage(lab, lab.origin(*images), max_size=max_size)
    for image in images:
        repository = repository_of(stowage, image)
        get(repository, repository.manifest(image.tag))
        pull(repository, image.layers[0])
    stowage.file_of(images[-1].layers[0])
    return stowage, images[-1]


def pull_images(stowage: Stowage, images: Sequence[Image]) -> Counter[str]:
    """Starts every client, and returns the errors once all have ended."""
    errors: Counter[str] = Counter()
    with ExitStack() as stack:
        clients = []
        for number in range(CLIENTS):
            image = images[number % len(images)]
            repository = repository_of(stowage, image)
            paths = [repository.manifest(image.tag), *map(repository.blob, blobs_of(image))]
            curl = Curl(repository, "--parallel", "--parallel-immediate", "--parallel-max",
                        str(LAYERS_AT_ONCE), *(repository.url + path for path in paths))
            clients.append((stack.enter_context(closing(curl)), image))
        for curl, image in clients:
            try:
                require(curl.finish(200) == len(image.manifest) + distinct_bytes([image]),
                        "a pull was short")
            except Failure as problem:
                errors[str(problem)] += 1
    return errors


def time_manifests(repository: Repository, image: Image, done: Event, results: Connection) -> None:
    """Runs in a process of its own, or it would time this interpreter's other threads too."""
    milliseconds = []
    with closing(Session(repository)) as session:
        while not done.wait(0.02):
            start = time.perf_counter()
            session.ask("GET", repository.manifest(image.digest))
            milliseconds.append(1000 * (time.perf_counter() - start))
    results.send(milliseconds)


def start_timer(lab: Lab, repository: Repository, image: Image, done: Event) -> Connection:
    """The samples arrive on the connection once `done` is set."""
    latencies, results = FORKING.Pipe(duplex=False)
    timer = FORKING.Process(target=time_manifests, args=(repository, image, done, results))
    timer.start()
    lab.callback(timer.join)
    results.close()
    return latencies


def measure(lab: Lab) -> None:
    content = Content(lab)
    images = content.rollout()
    warmed = content.image("warmed", [content.blob(48 * MIB) for _ in range(4)])
    pushed = lab.library.image(lab.library.noise(128 * MIB))
    needed = distinct_bytes([*images, warmed])
    max_size = needed + needed // 4

    site, internet = lab.enter_context(new_namespace()), lab.enter_context(new_namespace())
    _, address = link(site, internet, 0, MEGABITS)
    with inside(internet):
        origin = lab.origin(*images, warmed, host=address)
    lab.enter_context(inside(site))
    stowage, cached = fill(lab, content, max_size)
    stowage.stop()
    stowage.upstreams[UPSTREAM] = {"url": origin.url}
    stowage.start(max_size)

    largest = max((layer for image in images for layer in image.layers), key=lambda blob: blob.size)
    rate = largest.size / pull(origin.repository, largest)
    origin.take_count()

    # nginx has no other client, so its times are the delay that the busy cores add to any request.
    idle = Nginx(lab, cached)
    done = FORKING.Event()
    timers = {stowage.name: start_timer(lab, repository_of(stowage, cached), cached, done),
              "an idle nginx": start_timer(lab, idle.repository, cached, done)}
    with ThreadPoolExecutor(2) as pool:
        start = time.perf_counter()
        warm = pool.submit(run, lab.settings.binary, "warm", "--server", stowage.repository.url,
                           f"{UPSTREAM}/team/warmed:warmed")
        push = pool.submit(push_image, replace(stowage.repository, name="team/pushed"), pushed)
        try:
            errors = pull_images(stowage, images)
            errors.update(str(error) for error in (warm.exception(), push.exception()) if error)
            seconds = time.perf_counter() - start
        finally:
            done.set()

    lab.record_errors("Rollout: errors", "pulls", stowage.name, errors)
    lab.record("Rollout: upstream traffic", "copies", stowage.name, origin.take_count() / needed)
    lab.record("Rollout: time", "s", stowage.name, seconds)
    lab.record("Rollout: time", "s", "the uplink alone", needed / rate)
    for name, latencies in timers.items():
        lab.record("Rollout: cached manifest p99", "ms", name,
                   statistics.quantiles(latencies.recv(), n=100)[98])
    lab.record("Rollout: peak memory", "MiB", stowage.name, stowage.process.peak_mib())
