"""Results as a figure: the ratios to the fastest peer, and the thread scaling."""

from pathlib import Path
from typing import Any

from benches.peers import load
from benches.results import Results, Scaling, Timing


def write_plot(results: Results, path: Path) -> None:
    timings = [timing for timing in results.timings if timing.ratio]
    size = (13, max(5, 0.22 * len(timings)))
    figure = load("matplotlib.figure").Figure(figsize=size, layout="constrained")
    if timings and results.scaling:
        left, right = figure.subplots(1, 2)
        _draw_ratios(left, timings)
        _draw_scaling(right, results.scaling)
    elif timings:
        _draw_ratios(figure.subplots(), timings)
    elif results.scaling:
        _draw_scaling(figure.subplots(), results.scaling)
    figure.savefig(path, dpi=120)


def _draw_ratios(axes: Any, timings: list[Timing]) -> None:
    labels = [f"{timing.row} ({timing.threads})" for timing in timings]
    colours = ["tab:blue" if timing.met else "tab:orange" for timing in timings]
    axes.barh(labels, [timing.ratio for timing in timings], color=colours)
    axes.plot([timing.target.ratio for timing in timings], labels, "k|", label="target")
    axes.set(xscale="log", xlabel="fastest peer's time / fastattn's", ylabel="row (threads)")
    axes.invert_yaxis()
    axes.legend()


def _draw_scaling(axes: Any, points: list[Scaling]) -> None:
    counts = sorted({point.threads for point in points})
    axes.plot(counts, counts, "k--", label="ideal")
    for index, row in enumerate(dict.fromkeys(point.row for point in points)):
        speedups = [point.speedup for point in points if point.row == row]
        marker = "os^v"[index // 10 % 4]  # the colours repeat after ten lines
        axes.plot(counts, speedups, marker=marker, label=row)
    axes.set(xlabel="threads", ylabel="speed-up over one thread", xticks=counts)
    axes.legend(fontsize="small", ncols=2)
