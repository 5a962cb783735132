"""Draw a comparison: one panel of bars for each row."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.peers.race import Entry, is_ours
from benchmarks.timing import figure

_COLUMNS = 2


def draw(path: Path, title: str, panels: Mapping[str, Mapping[str, Entry]]) -> None:
    from matplotlib.figure import Figure

    lines = -(-len(panels) // _COLUMNS)
    chart = Figure(figsize=(11, 0.6 + 2.0 * lines), layout="constrained")
    chart.suptitle(title)
    for place, (heading, entries) in enumerate(panels.items(), 1):
        axes = chart.add_subplot(lines, _COLUMNS, place)
        for height, (name, entry) in enumerate(entries.items()):
            median, samples = entry.measured.median, entry.measured.samples
            axes.barh(height, median, color="#1f6fb2" if is_ours(name) else "#b4b9bf")
            axes.plot([min(samples), max(samples)], [height, height], color="black", linewidth=1)
            axes.annotate(figure(median), (max(samples), height), (4, 0), textcoords="offset points", va="center")
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.set_yticks(range(len(entries)), list(entries))
        axes.set(xticks=[], ylim=(max(len(entries), 4) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
