"""The README's chart. It has no background, and colours that read on both light and dark ones."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from results import Network, ratio

INK = "#768390"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hotops",  # the same results give the same file
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "ytick.color": INK,
}


@matplotlib.rc_context(STYLE)
def draw(networks: list[Network], path: Path) -> None:
    """Bars start at PyTorch's speed, on a scale of ratios, so a loss points left."""
    networks = [each for each in networks if each.over_eager]
    compiled = [ratio(each.eager["ms"], each.compiled_ms) for each in networks]
    series = [("hotops, by the clock", "#e8702a", [each.over_eager for each in networks])]
    series += [("torch.compile, GPU time alone", "#4c8fd6", compiled)] * any(compiled)
    figure, height = Figure(figsize=(8, 0.6 + 0.32 * len(networks)), layout="constrained"), 0.84 / len(series)
    axes = figure.subplots()
    for i, (label, colour, speeds) in enumerate(series):
        offset = (i - (len(series) - 1) / 2) * height
        known = {place + offset: speed for place, speed in enumerate(speeds) if speed}
        bars = axes.barh(list(known), [speed - 1 for speed in known.values()], height, 1, label=label, color=colour)
        axes.bar_label(bars, [f"{speed:.2f}x" for speed in known.values()], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(networks)), [each.title for each in networks])
    axes.xaxis.set_visible(False)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title("Speed against PyTorch", loc="left", fontsize=10, fontweight="bold")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(series), frameon=False, borderaxespad=0)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
