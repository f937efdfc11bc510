"""Results as a figure: the ratios to the fastest peer or, in a run without peers, the scaling."""

from pathlib import Path
from typing import Any

import numpy as np

from benches.peers import load
from benches.results import Results, Scaling, Timing


def write_plot(results: Results, path: Path) -> None:
    figure = load("matplotlib.figure").Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    if timings := [timing for timing in results.timings if timing.ratio]:
        _draw_ratios(axes, timings)
        figure.set_figheight(1 + 0.2 * max(len(timings), 10))
    elif results.scaling:
        _draw_scaling(axes, results.scaling)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _draw_ratios(axes: Any, timings: list[Timing]) -> None:
    """For each row, a bar for each thread count. Bars start at 1x, and the scale is logarithmic."""
    rows = {timing.row: timing.about for timing in timings}
    counts = sorted({timing.threads for timing in timings})
    height = 0.8 / len(counts)
    for index, threads in enumerate(counts):
        own = [timing for timing in timings if timing.threads == threads]
        places = [[*rows].index(timing.row) + (index + 0.5) * height - 0.4 for timing in own]
        ratios = np.array([timing.ratio for timing in own])
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, ratios - 1, height, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=2, fontsize="small")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed over the fastest peer")
    axes.set_yticks(range(len(rows)), rows.values())
    axes.invert_yaxis()
    axes.legend(loc="upper right")


def _draw_scaling(axes: Any, points: list[Scaling]) -> None:
    counts = sorted({point.threads for point in points})
    axes.plot(counts, counts, "k--", label="ideal")
    for index, (row, about) in enumerate({point.row: point.about for point in points}.items()):
        speedups = [point.speedup for point in points if point.row == row]
        marker = "os^v"[index // 10 % 4]  # the colours repeat after ten lines
        axes.plot(counts, speedups, marker=marker, label=about)
    axes.set(xlabel="threads", ylabel="speed-up over one thread", xticks=counts)
    axes.legend(fontsize="small")
