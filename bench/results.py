"""Measured figures, and their form as JSON."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Measure:
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)  # by what was measured
    reduced: bool = False
    suite: str = ""
    run: str = ""

    @property
    def medians(self) -> dict[str, float]:
        return {subject: statistics.median(values) for subject, values in self.samples.items()}

    @property
    def ratios(self) -> dict[str, float]:
        """Stowage's median over each other subject's."""
        medians = self.medians
        ours = medians.pop("stowage", None)
        return {subject: ours / median for subject, median in medians.items()
                if ours is not None and median}


@dataclass
class Results:
    runs: dict[str, dict[str, str]] = field(default_factory=dict)  # machine, versions, settings
    measures: dict[str, Measure] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by suite

    def merge(self, later: "Results") -> None:
        """Measures are replaced whole, so that a ratio never spans two runs."""
        for measure in later.measures.values():
            self.failures.pop(measure.suite, None)
        self.runs.update(later.runs)
        self.measures.update(later.measures)
        self.failures.update(later.failures)

    def save(self, path: Path, extra: Mapping[str, object]) -> None:
        measures = {name: {**vars(measure), "medians": measure.medians, "ratios": measure.ratios}
                    for name, measure in self.measures.items()}
        draft = path.with_name(path.name + ".new")
        draft.write_text(json.dumps({**vars(self), "measures": measures, **extra}, indent=1) + "\n")
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        measures = {name: Measure(m["unit"], m["samples"], m["reduced"], m["suite"], m["run"])
                    for name, m in saved["measures"].items()}
        return Results(saved["runs"], measures, saved["failures"])
