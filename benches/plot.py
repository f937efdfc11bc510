"""Results as a figure: the ratios to the fastest peer or, in a run without peers, the scaling."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from benches.peers import load
from benches.results import Projection, Results, Scaling, Timing

PANELS_ACROSS = 5


def write_plot(results: Results, path: Path) -> None:
    figure = load("matplotlib.figure").Figure(figsize=(9, 5), layout="constrained")
    if timings := [timing for timing in results.timings if timing.ratio]:
        _draw_ratios(figure, timings)
    elif results.scaling:
        _draw_scaling(figure, results.scaling)
    elif results.projections:
        _draw_ceilings(figure.subplots(), results.projections)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _draw_ratios(figure: Any, timings: list[Timing]) -> None:
    """For each row, a bar for each thread count. Bars start at 1x, and the scale is logarithmic."""
    rows = list(dict.fromkeys(timing.row for timing in timings))
    figure.set_figheight(1 + 0.45 * max(len(rows), 5))
    axes = figure.subplots()
    counts = sorted({timing.threads for timing in timings})
    height = 0.8 / len(counts)
    for index, threads in enumerate(counts):
        own = [timing for timing in timings if timing.threads == threads]
        places = [rows.index(timing.row) + (index + 0.5) * height - 0.4 for timing in own]
        ratios = np.array([timing.ratio for timing in own])
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, ratios - 1, height, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize="small")
    axes.set_xscale("log", base=2)
    axes.margins(x=0.1)  # room for the labels
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed-up")
    axes.set_yticks(range(len(rows)), [_name_with_peers(row, timings) for row in rows])
    axes.invert_yaxis()
    axes.legend(loc="lower right")


def _name_with_peers(row: str, timings: list[Timing]) -> str:
    """The fastest peer may differ between thread counts."""
    own = [timing for timing in timings if timing.row == row]
    peers = dict.fromkeys(str(timing.fastest_peer) for timing in own)
    return f"{own[0].about}\nagainst {' or '.join(peers)}"


def _draw_scaling(figure: Any, points: list[Scaling]) -> None:
    """A panel for each row."""
    rows = list(dict.fromkeys(point.row for point in points))
    lines = math.ceil(len(rows) / PANELS_ACROSS)
    columns = math.ceil(len(rows) / lines)
    figure.set_size_inches(max(2.3 * columns, 7), 1 + 2.3 * lines)
    legend: dict[str, Any] = {}
    for place, row in enumerate(rows, 1):
        axes = figure.add_subplot(lines, columns, place)
        _draw_speedups(axes, [point for point in points if point.row == row])
        legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("threads", fontsize="medium")
    figure.supylabel("speed-up over one thread", fontsize="medium")


def _draw_speedups(axes: Any, points: list[Scaling]) -> None:
    counts, speedups = [point.threads for point in points], [point.speedup for point in points]
    medians = [point.speedup / (1 + point.spread) for point in points]
    axes.plot(counts, speedups, "C0o-", label="fastattn")
    axes.fill_between(counts, medians, speedups, color="C0", alpha=0.2, lw=0, label="spread")
    axes.plot(counts, counts, "--", color="grey", label="ideal", zorder=1)
    if points[0].copy_speedup:
        axes.plot(counts, [point.copy_speedup for point in points], "C1.:", label="a copy")
    if busy := [(point.threads, point.speedup) for point in points if point.was_busy]:
        axes.plot(*zip(*busy, strict=True), "C3x", markersize=11, label="machine busy")
    axes.set_title(points[0].row, fontsize="medium")
    axes.set_ylim(0)
    axes.locator_params(axis="x", integer=True, nbins=4)


def _draw_ceilings(axes: Any, projections: list[Projection]) -> None:
    cores = projections[0].cores
    bars = axes.barh([own.row for own in projections], [own.ceiling for own in projections])
    axes.bar_label(bars, fmt="{:.1f}x", padding=2, fontsize="small")
    axes.set(xlim=(0, cores), xlabel=f"ceiling on the speed-up with {cores} cores (a projection)")
    axes.invert_yaxis()
