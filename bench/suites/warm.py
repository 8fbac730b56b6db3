"""Content that the servers already hold."""

from ..client import discard, get, load, pull, push_image, streaming, verify
from ..content import drop_from_page_cache, read_through
from ..lab import Lab, clients_text, in_turn
from ..process import reaped_cpu_seconds, require, timed
from ..servers import Distribution, Nginx, Server, Stowage
from ..tools import openssl_speed

TRANSPORTS = "HTTP", "TLS"


def warm_stowage(lab: Lab) -> Stowage:
    stowage = Stowage(lab, lab.origin(lab.image))
    get(stowage.repository, stowage.repository.manifest(lab.image.digest))
    pull(stowage.repository, lab.layer)
    return stowage


def warm_servers(lab: Lab) -> list[Server]:
    # distribution serves pushed content, which spares it the bookkeeping of its cache mode.
    distribution = Distribution(lab, tls=True)
    push_image(distribution.repository, lab.image)
    nginx = Nginx(lab, lab.image)
    servers = [warm_stowage(lab), distribution, nginx]
    # The size and place of a file's pages change the cost of sending it, so all three servers get
    # the very same ones.
    shared, copy = (server.file_of(lab.layer) for server in servers[:2])
    for name in copy, nginx.place(nginx.repository.blob(lab.layer)):
        name.unlink()
        name.hardlink_to(shared)
    drop_from_page_cache(shared)
    read_through(shared)
    return servers


def sample_pull(lab: Lab, server: Server, transport: str, clients: int) -> None:
    process = server.processes[transport]
    server_cpu, client_cpu = process.cpu_seconds(), reaped_cpu_seconds()
    seconds = pull(server.repositories[transport], lab.layer, clients)
    server_cpu, client_cpu = process.cpu_seconds() - server_cpu, reaped_cpu_seconds() - client_cpu

    gigabytes = clients * lab.layer.size / 1e9
    case = clients_text(clients)
    lab.record(f"Warm {transport} throughput, {case}", "GB/s", server.name, gigabytes / seconds)
    lab.record(f"Warm {transport} server CPU, {case}", "s/GB", server.name, server_cpu / gigabytes)
    if clients == 1:  # near 1, it is curl that sets the pace
        lab.record(f"Warm {transport} client load, {case}", "cores", server.name,
                   client_cpu / seconds)


def sample_discard(lab: Lab, server: Server, transport: str, clients: int) -> None:
    process = server.processes[transport]
    server_cpu = process.cpu_seconds()
    seconds = discard(server.repositories[transport], lab.layer, clients)
    server_cpu = process.cpu_seconds() - server_cpu

    gigabytes = clients * lab.layer.size / 1e9
    case = f"{clients_text(clients)} discarding"
    lab.record(f"Warm {transport} throughput, {case}", "GB/s", server.name, gigabytes / seconds)
    lab.record(f"Warm {transport} server CPU, {case}", "s/GB", server.name, server_cpu / gigabytes)


def ceiling(lab: Lab) -> None:
    """curl is slower than these servers, so this shows their own limits."""
    stowage, _, nginx = warm_servers(lab)
    for transport in TRANSPORTS:
        for clients in 1, 8:
            rounds = lab.settings.rounds * (3 if clients == 1 else 1)
            for server in in_turn([stowage, nginx], rounds):
                sample_discard(lab, server, transport, clients)
                if (transport, clients, server) == ("TLS", 1, stowage):
                    lab.record("Warm TLS throughput, 1 client discarding", "GB/s", "openssl speed",
                               openssl_speed("aes-128-gcm"))


def throughput(lab: Lab) -> None:
    servers = warm_servers(lab)
    for transport in TRANSPORTS:
        for server in servers:
            verify(server.repositories[transport], lab.layer)
        for clients in 1, 8:
            # The shorter a sample is, the noisier, so all but the longest get more rounds.
            rounds = lab.settings.rounds * (1 if (transport, clients) == ("TLS", 8) else 3)
            for server in in_turn(servers, rounds):
                sample_pull(lab, server, transport, clients)
    for server in servers[:2]:
        lab.record("Warm peak memory", "MiB", server.name,
                   max(process.peak_mib() for process in server.processes.values()))


def manifests(lab: Lab) -> None:
    servers = warm_servers(lab)
    for transport in TRANSPORTS:
        for server in in_turn(servers, lab.settings.rounds):
            repository = server.repositories[transport]
            path = repository.manifest(lab.image.digest)
            require(get(repository, path) == lab.image.manifest, f"{server.name}: wrong manifest")
            lab.record(f"Manifests by digest, {transport}", "replies/s", server.name,
                       load(repository, [path], 32, lab.settings.seconds).per_second)
            with streaming(repository, lab.layer, 8):
                lab.record(f"Manifest p99 during 8 streams, {transport}", "ms", server.name,
                           load(repository, [path], 4, lab.settings.seconds).p99_ms)


def manifests_unlogged(lab: Lab) -> None:
    """Only nginx has its access log off."""
    servers = [warm_stowage(lab), Nginx(lab, lab.image, access_log=False)]
    for transport in TRANSPORTS:
        for server in in_turn(servers, lab.settings.rounds):
            repository = server.repositories[transport]
            path = repository.manifest(lab.image.digest)
            rate = load(repository, [path], 64, lab.settings.seconds)
            lab.record(f"Manifests, 64 connections, no nginx log, {transport}", "replies/s",
                       server.name, rate.per_second)


def from_disk(lab: Lab) -> None:
    stowage = warm_stowage(lab)
    file = stowage.file_of(lab.layer)
    drop_from_page_cache(file)
    verify(stowage.repository, lab.layer)
    require(stowage.process.disk_bytes_read() > 0.9 * lab.layer.size,
            "the blob stays in memory: put --work on a disk")
    # A fast disk outruns the client, and then nginx shows what a server can do.
    servers: list[Server | None] = [stowage, Nginx(lab, lab.image), None]
    for server in in_turn(servers, 2 * lab.settings.rounds + 1):
        drop_from_page_cache(server.file_of(lab.layer) if server else file)
        seconds = (pull(server.repository, lab.layer) if server
                   else timed(lambda: read_through(file)))
        lab.record("Blob not in the page cache", "GB/s", server.name if server else "plain read",
                   lab.layer.size / 1e9 / seconds)
