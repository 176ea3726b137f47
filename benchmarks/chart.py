"""Draws docs/speed.svg from the tables in docs/performance.md: python -m benchmarks.chart"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = (
    "Networks",
    "Iterations in torch",
    "The optimizer",
    "Sparse gradients",
    "Batching",
    "JSON Lines",
    "Training",
)
TICKS = [1, 2, 5, 10, 20, 50, 100]

rows = []
for section in (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## "):
    title = section.partition("\n")[0]
    if title in SECTIONS:
        first_table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
        cells = re.findall(r"^\| (.+?) \|.*?\|.*?\| ([\d.]+) \|", first_table, re.MULTILINE)
        rows += [(case, float(ratio), f"C{SECTIONS.index(title)}") for case, ratio in cells]

cases, ratios, colours = zip(*rows, strict=True)
figure = Figure(figsize=(8, 0.19 * len(rows) + 1), layout="constrained")
axes = figure.subplots()
bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios], padding=3, fontsize=8)
axes.set_yticks(range(len(rows)), cases, fontsize=8)
axes.set_xscale("log")
axes.set_xticks(TICKS, map(str, TICKS))
axes.set(
    xlim=(0.7 * min(ratios), 1.3 * max(ratios)),
    ylim=(len(rows), -1),
    xlabel="the fastest peer's time over ours",
)
axes.minorticks_off()
axes.axvline(1, color="black", linewidth=0.8)
axes.legend(
    handles=[Patch(color=f"C{number}", label=title) for number, title in enumerate(SECTIONS)],
    loc="right",
    bbox_to_anchor=(1, 0.78),
)
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
