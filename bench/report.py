"""Results as Markdown tables, which read as well in a terminal."""

from collections.abc import Sequence

from .results import Results
from .targets import Verdict, judge


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    rule = ["-" * width for width in widths]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |"
                     for row in [rows[0], rule, *rows[1:]])


def measure_table(results: Results) -> str:
    rows = [["Measure", "Of", "Median", "Range", "Samples", "Stowage / this"]]
    for name, measure in results.measures.items():
        title = f"{name} ({measure.unit})"
        for subject, values in measure.samples.items():
            spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
            ratio = f"{number(measure.ratios[subject])}x" if subject in measure.ratios else ""
            rows.append([title, subject, number(measure.medians[subject]), spread,
                         str(len(values)), ratio])
            title = ""
    return table(rows)


def target_table(verdicts: Sequence[Verdict]) -> str:
    rows = [["Measure", "Target", "Result", "Verdict"]]
    for verdict in verdicts:
        if verdict.value is not None:
            word = "met" if verdict.met else "MISSED"
            rows.append([verdict.measure, verdict.target, f"{verdict.value:.4g}",
                         word + (" (reduced run)" if verdict.reduced else "")])
    return table(rows)


def report(results: Results) -> str:
    verdicts = judge(results)
    outcomes = [verdict.met for verdict in verdicts]
    parts = [f"Run of {started}\n" + "\n".join(f"- {key}: {text}" for key, text in facts.items())
             for started, facts in results.runs.items()]
    if results.measures:
        parts.append(measure_table(results))
    if any(met is not None for met in outcomes):
        parts += [target_table(verdicts),
                  f"Targets: {outcomes.count(True)} met, {outcomes.count(False)} missed, "
                  f"{outcomes.count(None)} not measured."]
    parts += [f"FAILED {suite}: {problem}" for suite, problem in results.failures.items()]
    return "\n\n".join(parts)
