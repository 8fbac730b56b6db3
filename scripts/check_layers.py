"""Checks that the C sources depend on each other in one direction only.

usage: check_layers.py BUILD_FOLDER, from the top of the source tree, after a build.

It fails if the files of storage/ call each other in a cycle, or if a file uses a symbol or includes
a header of a higher folder. The subdir() lines of meson.build list the folders, lowest first.
"""

import graphlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# For each source file, the other files that it uses, and one symbol or header name for each.
Uses = dict[Path, dict[Path, str]]


def read_folders() -> list[Path]:
    names = re.findall(r"^subdir\('(.+)'\)", Path("meson.build").read_text(), re.MULTILINE)
    return [Path(name) for name in names if not name.startswith("tests/")]


def rank(path: Path, folders: list[Path]) -> int | None:
    return next((i for i, folder in enumerate(folders) if path.is_relative_to(folder)), None)


def symbol_uses(build: Path, folders: list[Path]) -> Uses:
    # The compile commands leave out the object files that remain from deleted sources.
    defined: dict[str, Path] = {}
    undefined: dict[Path, list[str]] = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(os.path.relpath(build / command["file"]))
        if rank(source, folders) is None or rank(Path(command["output"]), folders) is None:
            continue
        listing = subprocess.check_output(["nm", "-gP", build / command["output"]], text=True)
        for symbol, kind, *_ in map(str.split, listing.splitlines()):
            if kind == "U":
                undefined.setdefault(source, []).append(symbol)
            else:
                defined[symbol] = source
    return {
        source: {defined[symbol]: symbol for symbol in symbols if symbol in defined}
        for source, symbols in undefined.items()
    }


def include_uses(folders: list[Path]) -> Uses:
    pattern = re.compile(r'^\s*#\s*include "(.+)"', re.MULTILINE)
    return {
        source: {Path(header): "#include" for header in pattern.findall(source.read_text())}
        for folder in folders
        for source in folder.rglob("*.[ch]")
    }


def upward_uses(uses: Uses, folders: list[Path]) -> Iterator[str]:
    for source, targets in sorted(uses.items()):
        for target, how in targets.items():
            own, other = rank(source, folders), rank(target, folders)
            if own is not None and other is not None and other > own:
                yield f"{source} uses {target} ({how}), which is in a higher folder"


def storage_cycle(uses: Uses) -> Iterator[str]:
    graph = {source: set(uses[source]) for source in uses if source.is_relative_to("storage")}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        files = error.args[1][::-1]
        steps = (f"{a} uses {b} ({uses[a][b]})" for a, b in zip(files, files[1:]))
        yield "the files of storage/ form a cycle: " + ", ".join(steps)


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folders = read_folders()
    symbols = symbol_uses(Path(sys.argv[1]), folders)
    problems = [
        *storage_cycle(symbols),
        *upward_uses(symbols, folders),
        *upward_uses(include_uses(folders), folders),
    ]
    for problem in problems:
        print(f"{problem}; move the shared code to a lower file or folder", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
