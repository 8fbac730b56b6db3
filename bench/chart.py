"""The README's chart: one panel of bars for each headline measure."""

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
    ("Pull and unpack, containerd 1.x", "lower"),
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
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
             f'width="{width}" height="{height}" role="img">',
             "<title>Stowage beside distribution and nginx</title>",
             f"<style>{STYLE}</style>",
             f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6" class="card"/>']
    for index, (name, better) in enumerate(panels):
        parts += panel(MARGIN + index % 2 * PANEL_WIDTH, MARGIN + index // 2 * PANEL_HEIGHT,
                       name, better, results.measures[name])
    return "\n".join([*parts, "</svg>\n"])
