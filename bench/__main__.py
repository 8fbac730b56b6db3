"""Measures Stowage beside distribution and nginx, in turn and on one machine.

Exit status: 0 measured, whether or not the targets were met; 1 a suite failed; 2 wrong usage.
"""

import argparse
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from . import tools
from .chart import chart, peers_chart
from .content import GIB, MIB
from .lab import Lab, Settings
from .process import Failure
from .report import report
from .results import Results
from .suites import SUITES
from .targets import judge


def size(text: str) -> int:
    found = re.fullmatch(r"(?i)(\d+) ?([MG])(i?B|i)?", text)
    value = int(found[1]) * (GIB if found[2] in "Gg" else MIB) if found else 0
    if value < 16 * MIB:
        raise argparse.ArgumentTypeError("give at least 16MiB, written like 128MiB or 2GiB")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def path(text: str) -> Path:
    return Path(text).resolve()


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path(text)


def make_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10} {suite.summary}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser("bench/run", description=__doc__, epilog=f"suites:\n{listing}",
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE",
        help="default: all but s3-*, layout, archive, soak, unpack, split and remote")
    add("--binary", type=existing, metavar="FILE", help="default: build a release binary")
    add("--work", type=path, default=tools.ROOT / "build-bench", metavar="DIR",
        help="on the disk to measure; keeps the build and generated layers (build-bench)")
    add("--layer", type=existing, metavar="FILE", help="default: generate one")
    add("--size", type=size, default=2 * GIB, help="of the generated layer (2GiB)")
    add("--rounds", type=count, default=3, metavar="N", help="for each median (3)")
    add("--slow-rounds", type=count, default=1, metavar="N",
        help="rounds of uplink, capped, cuts, peers, layout, archive and unpack, "
        "and of split on disk or capped (1)")
    add("--seconds", type=count, default=2, metavar="N", help="of each request-rate sample (2)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=path, metavar="FILE", help="default: a new file in the work folder")
    add("--chart", type=path, metavar="FILE", help="draw the README's chart as SVG")
    add("--peers-chart", type=path, metavar="FILE", help="draw time against nodes as SVG")
    add("--merge", type=existing, nargs="+", default=[], metavar="JSON",
        help="start from earlier results, the later file winning; runs only suites that are named")

    add = parser.add_argument_group("single suites").add_argument
    add("--slow-peers", action="store_true", help="uplink: measure distribution too (minutes)")
    add("--blobs", type=count, default=100_000, metavar="N", help="scale: store size (100000)")
    add("--tmpfs", type=path, default=Path("/dev/shm"), metavar="DIR",
        help="scale and split: where the data is kept (/dev/shm)")
    add("--soak-seconds", type=count, default=600, metavar="N", help="soak: its length (600)")
    add("--containerd", type=existing, metavar="DIR",
        help="unpack and split: the folder with containerd and ctr (from PATH)")
    add("--unpack-in", type=existing, metavar="DIR",
        help="unpack: where containerd keeps its data (the work folder)")
    add("--url", help="remote: a registry of yours, like https://registry.lan:5000; "
        "set BENCH_LOGIN=USER:PASSWORD if it needs one")
    add("--image", help="remote: like nvcr.io/nvidia/cuda:13.0.0-devel-ubuntu24.04")
    add("--ca-file", type=existing, metavar="FILE", help="remote: the CA to trust")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args()
    if not arguments.suites and not arguments.merge:
        arguments.suites = ["remote"] if arguments.url else [
            name for name, suite in SUITES.items() if suite.by_default]
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name}: choose from {', '.join(SUITES)}")
        for option in SUITES[name].options:
            if not getattr(arguments, option):
                parser.error(f"{name} needs --{option}")
    return arguments


def prepare(arguments: argparse.Namespace) -> tuple[Settings, dict[str, str]]:
    """Makes the machine ready, and returns the settings and a description of the run."""
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.containerd:
        os.environ["PATH"] = f"{arguments.containerd}:{os.environ['PATH']}"
    programs = {"curl", "openssl"}.union(*(SUITES[name].programs for name in arguments.suites))
    tools.provide(programs)
    facts = {"suites": " ".join(arguments.suites), "machine": tools.machine()}
    if set(arguments.suites) != {"remote"}:
        if not arguments.binary:
            tools.build(arguments.work / "release")
            arguments.binary = arguments.work / "release/registry/cli/stowage"
        layer = arguments.layer
        facts["layer"] = (f"{layer.name}, {layer.stat().st_size // MIB} MiB" if layer
                          else f"generated, {arguments.size // MIB} MiB")
        facts["stowage"] = tools.version(arguments.binary, "--version")

    # No proxy, and no setting meant for a registry in service, may reach what is measured.
    for variable in list(os.environ):
        if re.search(r"(?i)_proxy$|^(aws|registry|stowage)_", variable):
            del os.environ[variable]
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    settings = Settings(**{field.name: vars(arguments)[field.name] for field in fields(Settings)})
    return settings, facts | tools.versions(programs)


def run_suite(name: str, settings: Settings, run: str) -> Results:
    """A suite that fails gives no figures, and keeps its servers' logs."""
    logs = settings.work / "logs" / name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    try:
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=settings.work) as scratch, \
                Lab(settings, Path(scratch), logs) as lab:
            SUITES[name].measure(lab)
    except Exception as problem:
        (logs / "traceback").write_text(traceback.format_exc())
        return Results(failures={name: f"{str(problem) or repr(problem)} (logs in {logs})"})
    shutil.rmtree(logs)
    for measure in lab.measures.values():
        measure.suite, measure.run = name, run
    return Results(measures=lab.measures)


def save(results: Results, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    results.save(destination, {"targets": [vars(verdict) for verdict in judge(results)]})


def run_suites(arguments: argparse.Namespace, results: Results) -> None:
    settings, facts = prepare(arguments)
    run = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    results.runs[run] = facts
    destination = arguments.json or settings.work / f"results-{re.sub('[-:]', '', run)}.json"
    print("Results go to", destination, file=sys.stderr)
    for name in arguments.suites:
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        start = time.monotonic()
        results.merge(run_suite(name, settings, run))
        save(results, destination)
        print(results.failures.get(name, "done"), f"in {time.monotonic() - start:.0f} s",
              file=sys.stderr)


def load(paths: Sequence[Path]) -> Results:
    results = Results()
    for file in paths:
        try:
            results.merge(Results.load(file))
        except (ValueError, KeyError, TypeError) as problem:
            raise Failure(f"{file} is not a result file of bench/run") from problem
    return results


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = load(arguments.merge)
    if arguments.suites:
        run_suites(arguments, results)
    elif arguments.json:
        save(results, arguments.json)
    print(report(results))
    if arguments.chart:
        arguments.chart.write_text(chart(results))
    if arguments.peers_chart:
        arguments.peers_chart.write_text(peers_chart(results))
    return 1 if results.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(f"bench/run: {error}")
    except KeyboardInterrupt:
        sys.exit("bench/run: interrupted; the suites that ended are saved")
