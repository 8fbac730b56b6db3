"""What a suite works with: the settings, content, a scratch folder and its record of figures."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from .content import GIB, Blob, Image, Library
from .origin import Origin
from .process import run
from .results import Measure

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """The command line. Each field is described in `bench/run --help`."""

    binary: Path
    work: Path
    tmpfs: Path
    layer: Path | None
    size: int
    rounds: int
    slow_rounds: int
    seconds: int
    slow_peers: bool
    blobs: int
    soak_seconds: int
    containerd: Path | None
    unpack_in: Path | None
    url: str | None
    image: str | None
    ca_file: Path | None


class Lab(ExitStack):
    """Lasts for one suite, and undoes what was registered with it."""

    def __init__(self, settings: Settings, scratch: Path, logs: Path) -> None:
        super().__init__()
        self.settings = settings
        self.scratch = scratch
        self.logs = logs
        self.library = Library(settings.work / "content")
        self.measures: dict[str, Measure] = {}
        self.reduced = False  # smaller or shorter than the targets are set for

    @cached_property
    def layer(self) -> Blob:
        given = self.settings.layer
        layer = self.library.file(given) if given else self.library.noise(self.settings.size)
        self.reduced |= layer.size < GIB
        return layer

    @cached_property
    def image(self) -> Image:
        return self.library.image(self.layer)

    @cached_property
    def certificate(self) -> tuple[Path, Path]:
        """The one certificate and key that all servers present."""
        certificate, key = self.scratch / "server.crt", self.scratch / "server.key"
        run("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
            "-nodes", "-days", "90", "-subj", "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1",
            "-out", certificate, "-keyout", key)
        return certificate, key

    def origin(self, *images: Image, host: str = "127.0.0.1", rate: float | None = None) -> Origin:
        origin = Origin(host, rate)
        self.callback(origin.stop)
        for image in images:
            origin.add_image(image)
        return origin

    def record(self, name: str, unit: str, subject: str, value: float) -> None:
        measure = self.measures.setdefault(name, Measure(unit))
        measure.samples.setdefault(subject, []).append(value)
        measure.reduced = self.reduced

    def record_errors(self, name: str, unit: str, subject: str, errors: Counter[str]) -> None:
        self.record(name, unit, subject, errors.total())
        for problem, times in errors.most_common(5):
            print(f"\n{name}: {times} times {problem}", file=sys.stderr)


def in_turn(subjects: Sequence[T], rounds: int) -> Iterator[T]:
    """Interleaves the subjects, each round starting with another, so that drift hits all alike."""
    for first in range(rounds):
        for index in range(len(subjects)):
            yield subjects[(first + index) % len(subjects)]


def clients_text(count: int) -> str:
    return "1 client" if count == 1 else f"{count} clients"
