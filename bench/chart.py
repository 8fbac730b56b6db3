"""The charts: a panel of bars for each headline measure, and a pull's time against its nodes."""

import math
import re
from html import escape

from .process import require
from .report import number
from .results import Measure, Results

PANELS = [
    ("Warm HTTP throughput, 8 clients", "higher"),
    ("Warm TLS throughput, 1 client", "higher"),
    ("Warm HTTP server CPU, 8 clients", "lower"),
    ("Manifests by digest, TLS", "higher"),
    ("Cold upstream traffic, 8 clients", "lower"),
    ("Cold time, 1 client", "lower"),
]
CURVES = [
    ("Peers", "Stowage with peers", 'stroke="#2f81f7"'),
    ("One Stowage", "One Stowage", 'stroke="#2f81f7" stroke-dasharray="5 4"'),
    ("One distribution", "distribution", 'stroke="#8c959f"'),
]
SERVERS = ["stowage", "distribution", "nginx"]
MARGIN, PANEL_WIDTH, PANEL_HEIGHT, LABEL_WIDTH, BAR_WIDTH, ROW = 20, 400, 132, 92, 220, 24

# The chart brings its own background: a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #fff; stroke: #d1d9e0 } .ours { fill: #0969da } .peer { fill: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d } .ours { fill: #4493f8 } .peer { fill: #6e7681 }
}
"""


def text(x: float, y: float, words: str, kind: str = "") -> str:
    style = f' class="{kind}"' if kind else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def card(width: int, height: int, title: str, parts: list[str]) -> str:
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" role="img">',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6" class="card"/>',
        *parts, "</svg>\n"])


def panel(x: int, y: int, name: str, better: str, measure: Measure) -> list[str]:
    medians = measure.medians
    note = f"{measure.unit}, {better} is better" + (" (reduced run)" if measure.reduced else "")
    parts = [text(x, y + 14, name, "title"), text(x, y + 31, note, "note")]
    for row, server in enumerate(server for server in SERVERS if server in medians):
        top = y + 42 + row * ROW
        width = max(1, BAR_WIDTH * medians[server] / max(medians.values()))
        ours = server == "stowage"
        parts += [text(x, top + 13, "Stowage" if ours else server),
                  f'<rect x="{x + LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="17" rx="2" '
                  f'class="{"ours" if ours else "peer"}"/>',
                  text(x + LABEL_WIDTH + width + 6, top + 13, number(medians[server]))]
    return parts


def chart(results: Results) -> str:
    panels = [(name, better) for name, better in PANELS if name in results.measures]
    require(panels, "nothing to draw: the chart shows the suites warm, manifests, cold and unpack")
    width = MARGIN + 2 * PANEL_WIDTH
    height = MARGIN + (len(panels) + 1) // 2 * PANEL_HEIGHT
    parts = []
    for index, (name, better) in enumerate(panels):
        parts += panel(MARGIN + index % 2 * PANEL_WIDTH, MARGIN + index // 2 * PANEL_HEIGHT,
                       name, better, results.measures[name])
    return card(width, height, "Stowage beside distribution and nginx", parts)


def curve(results: Results, case: str) -> list[tuple[int, float]]:
    """The numbers of nodes, each with its time as a multiple of one direct download."""
    return sorted((int(found[1]), measure.medians[subject] / measure.medians["one direct download"])
                  for name, measure in results.measures.items()
                  if (found := re.fullmatch(rf"{case}: (\d+) nodes?", name))
                  for subject in SERVERS if subject in measure.samples)


def peers_chart(results: Results) -> str:
    curves = [(label, style, curve(results, case)) for case, label, style in CURVES]
    require(all(points for _, _, points in curves), "nothing to draw: run the suite peers")
    title = "Time until the last node has a cold layer"
    left, right, top, bottom = 56, 600, 70, 300
    most_nodes = max(points[-1][0] for _, _, points in curves)
    highest = 5 * math.ceil(max(ratio for _, _, points in curves for _, ratio in points) / 5)

    def place(nodes: int, ratio: float) -> tuple[float, float]:
        return left + (right - left) * nodes / most_nodes, bottom - (bottom - top) * ratio / highest

    parts = [text(MARGIN, 32, title, "title"),
             text(MARGIN, 49, "In multiples of one direct download; all links have the same rate",
                  "note"),
             text(right + 24, bottom + 20, "nodes", "note")]
    for ratio in range(0, highest + 1, 5):
        y = place(0, ratio)[1]
        parts += [f'<path d="M{left} {y:.0f}H{right}" class="card"/>',
                  text(MARGIN, y + 4, f"{ratio}x", "note")]
    parts += [text(place(nodes, 0)[0] - 6, bottom + 20, str(nodes), "note")
              for nodes, _ in curves[0][2]]
    taken = math.inf
    for label, style, points in sorted(curves, key=lambda line: line[2][-1][1]):
        places = [place(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        taken = min(places[-1][1] + 4, taken - 16)
        parts += [f'<polyline points="{path}" fill="none" stroke-width="2" {style}/>',
                  *(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" class="peer"/>' for x, y in places),
                  text(places[-1][0] + 10, taken, f"{label}, {number(points[-1][1])}x")]
    return card(MARGIN + 2 * PANEL_WIDTH, bottom + 40, title, parts)
