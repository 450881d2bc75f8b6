"""Draws docs/shares.png from the table in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = re.findall(r"^\| ([^|]+?) \|.*\| ([\d.]+)% \| (\d+)% \|$", (DOCS / "performance.md").read_text(), re.M)
    names, shares, targets = zip(*((name, float(a), float(b)) for name, a, b in reversed(table)), strict=True)
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, shares, label="measured"), fmt="%.0f%%", label_type="center", color="white")
    axes.plot(targets, names, "k|", markersize=16, markeredgewidth=2, label="target")
    axes.set(xlim=(0, 100), xlabel="% of the hardware's limit, on one H100 with dummy weights")
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "shares.png", dpi=100)
