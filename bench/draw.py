"""Turns the file of figures into the tables of docs/performance.md, and its plot."""

import math
import re
from collections.abc import Iterator
from html import escape
from typing import Any

from harness import OURS, ROOT, Figure, Result

# Each benchmark, in the order in which they run.
TITLES = {
    "start": "A start",
    "kept": "Long-lived sandboxes",
    "image": "Images",
    "network": "The gateway",
    "inspection": "Inspection",
    "server": "The server",
    "fleet": "A fleet",
    "tiers": "Tiers",
    "wasm": "WebAssembly",
    "browser": "Browsers",
    "check": "Checking containers",
}
# The plot's lines are ROW apart. A ratio of 1 is at CENTRE, and each doubling is OCTAVE wide.
WIDTH, ROW, LABELS, CENTRE, OCTAVE = 810, 16, 350, 585, 52
BETTER, WORSE, FAINT = "#1f77b4", "#d9731a", "#d0d0d0"


def number(value: float) -> str:
    """Three digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def amount(result: Result, unit: str) -> str:
    text = f"{number(result['median'])} {unit}".strip().replace(" %", "%")
    return f"{text}, p99 {number(result['p99'])}" if result["samples"] >= 300 else text


def label(figure: Figure, ours: Result) -> str:
    return figure["measure"] + ("" if ours["name"] == OURS else f": {ours['name']}")


def figures(kept: Any, name: str) -> Iterator[tuple[Figure, bool]]:
    """Those of one benchmark, and whether each is from the latest run."""
    for key, part in kept["parts"].items():
        if key.startswith(f"{name}."):
            yield from ((it, part["stamp"] == kept["stamp"]) for it in part["figures"])


def table(kept: Any, name: str) -> str:
    lines = ["| Measure | Bulkhead | Beside it | Samples |", "|---|---|---|---|"]
    for figure, is_current in figures(kept, name):
        unit, remark = figure["unit"], "" if is_current else " (an earlier run)"
        for ours in figure["ours"]:
            peers = "; ".join(
                f"{peer['name']} {amount(peer, unit)} ({times(ours['median'] / peer['median'])})"
                for peer in figure["peers"]
            )
            cells = [label(figure, ours) + remark, amount(ours, unit), peers, str(ours["samples"])]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def costs(kept: Any, name: str) -> Iterator[tuple[str, float]]:
    """Our time or memory over each peer's. A rate is turned into a time."""
    for figure, _ in figures(kept, name):
        power = -1 if figure["unit"].endswith("/s") else 1
        for ours in figure["ours"] if figure["plot"] else []:
            for peer in figure["peers"]:
                words = f"{label(figure, ours)} / {peer['name']}".replace("`", "")
                yield words, (ours["median"] / peer["median"]) ** power


def plot(kept: Any) -> str:
    def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
        place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}"'
        return f"<text {place}>{escape(words)}</text>"

    marks, y = [], 3 * ROW
    for name, title in TITLES.items():
        if rows := list(costs(kept, name)):
            y += ROW + 4
            marks.append(text(8, y, title, weight="bold"))
        for words, ratio in rows:
            y += ROW
            end = CENTRE + OCTAVE * max(min(math.log2(ratio), 3.4), -3.4)
            colour, gap, anchor = (WORSE, 4, "start") if ratio > 1 else (BETTER, -4, "end")
            marks += [
                text(LABELS, y, words, "end"),
                f'<path d="M{CENTRE} {y - 4}H{end:.0f}" stroke="{colour}" stroke-width="10"/>',
                text(end + gap, y, times(ratio), anchor),
            ]
    heading = "Bulkhead's time or memory over its peer's. Left is better."
    grid = [text(CENTRE, ROW + 2, heading, "middle", "bold")]
    for octave, name in enumerate(["1/8", "1/4", "1/2", "1", "2", "4", "8"], -3):
        x, colour = CENTRE + OCTAVE * octave, FAINT if octave else "black"
        grid.append(text(x, 3 * ROW - 4, name, "middle"))
        grid.append(f'<path d="M{x} {3 * ROW}V{y + 6}" stroke="{colour}"/>')
    size = f'width="{WIDTH}" height="{y + ROW}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *grid, *marks, "</svg>\n"])


def page(kept: Any) -> None:
    """Fills in each `<!-- bench: NAME -->`, up to its `<!-- end -->`."""

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        body = f"Measured on {kept['on']}." if name == "machine" else table(kept, name)
        return f"<!-- bench: {name} -->\n\n{body}\n\n<!-- end -->"

    path = ROOT / "docs/performance.md"
    path.write_text(re.sub(r"(?s)<!-- bench: (\w+) -->.*?<!-- end -->", fill, path.read_text()))
    path.with_suffix(".svg").write_text(plot(kept))
