"""The README's chart. It has no background, and colours that read on both light and dark ones."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from results import COMPILED, GRAPHS, STOCK, Row

INK = "#768390"
BARS = {
    STOCK: ("PyTorch", "#9aa4ae"),
    COMPILED: ("torch.compile", "#4c8fd6"),
    GRAPHS: ("hotops, graphs=True", "#e8702a"),
}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hotops",  # the same results give the same file
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "xtick.color": INK,
    "axes.edgecolor": INK,
}


def headline_ms(row: Row) -> dict[str, float]:
    """The others get their GPU time alone, as if their host were free, so that a slow host flatters no ratio."""
    peers = {side: row["busy_ms"][side] for side in (STOCK, COMPILED) if side in row["busy_ms"]}
    return peers | {GRAPHS: row["step_ms"][GRAPHS]}


@matplotlib.rc_context(STYLE)
def draw(rows: list[Row], path: Path) -> None:
    times = [headline_ms(row) for row in rows]
    sides = [side for side in BARS if any(side in each for each in times)]
    figure, width = Figure(figsize=(8, 2.1), layout="constrained"), 0.84 / len(sides)
    axes = figure.subplots()
    for i, side in enumerate(sides):
        offset, (label, colour) = (i - (len(sides) - 1) / 2) * width, BARS[side]
        speeds = {place + offset: each[STOCK] / each[side] for place, each in enumerate(times) if side in each}
        bars = axes.bar(list(speeds), list(speeds.values()), 0.92 * width, label=label, color=colour)
        if side != STOCK:
            axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=9)
    axes.set_xticks(range(len(rows)), [row["title"] for row in rows])
    axes.set_yticks([])
    axes.margins(x=0.01, y=0.14)
    axes.tick_params(length=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.set_title("Training speed", loc="left", fontsize=10, fontweight="bold", pad=8)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(sides), frameon=False, borderaxespad=0)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
