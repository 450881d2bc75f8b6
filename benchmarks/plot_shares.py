"""Draws docs/shares.png from the table in docs/performance.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+?) \|.*\| ([\d.]+)% \| ([\d.]+)% \| (\d+)% \|$"  # those with both cards' shares and a target

if __name__ == "__main__":
    names, *columns = zip(*re.findall(ROW, (DOCS / "performance.md").read_text().replace("*", ""), re.M), strict=True)
    h100, h200, targets = np.array(columns, dtype=float)
    places = np.arange(len(names))
    figure = Figure((7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for card, shares, shift, colour in (("H100", h100, -0.2, "tab:blue"), ("H200", h200, 0.2, "tab:gray")):
        bars = axes.barh(places + shift, shares, 0.4, label=card, color=colour)
        axes.bar_label(bars, fmt="%.0f%%", label_type="center", color="white", fontsize=8)
    axes.plot(targets, places, "k|", markersize=22, markeredgewidth=2, label="target")
    axes.set_yticks(places, names)
    axes.set(xlim=(0, 100), ylim=(len(names) - 0.4, -0.6), xlabel="% of the hardware's limit, with dummy weights")
    axes.legend(loc="lower right", markerscale=0.5)
    figure.savefig(DOCS / "shares.png", dpi=100)
