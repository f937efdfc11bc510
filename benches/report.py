"""Results as Markdown tables."""

import textwrap
from collections.abc import Iterator, Sequence

from benches.results import Projection, Reading, Results, Scaling, Timing
from benches.spec import Target

NOISE = 0.05  # by how much a figure may pass its bound before it is called suspect
ABSENT = "-"
VERDICTS = {True: "met", False: "MISSED", None: ABSENT}
UNSTEADY = 0.1  # a spread above this is pointed out

SCALING_TERMS = {
    "time": "of one call, in the best of many short turns. The thread counts take turns.",
    "speed-up": "the time on one thread over this one. Two threads on one core (hyper-threading) "
    "gain far less than two cores.",
    "efficiency": "the speed-up over the number of threads.",
    "spread": "how much slower the median turn was than the best.",
    "copy": "the speed-up of a plain copy of as many bytes, for rows that are bound by memory. "
    "Where it levels off, memory has no more to give.",
    "note": "busy if fewer CPUs were free than there were threads, and otherwise unsteady if the "
    f"spread is over {UNSTEADY:.0%}.",
}
PROJECTION_TERMS = {
    "ceiling": "a projection, NOT a measurement. One thread timed each task and the gaps between "
    "them, and the tasks were then dealt to imaginary cores that never wait for memory or for "
    "each other. Expect less from real ones.",
    "serial": "the share of the time that stays on one thread: Python, and steps too small to "
    "share. A busy machine raises it.",
    "shared steps": "how many of the call's kernels would use all the threads.",
}


def render(results: Results) -> str:
    sections = [
        ", ".join(f"{key}: {value}" for key, value in results.setting.items()),
        _table([_timing_cells(timing) for timing in results.timings]),
        _table([cells for timing in results.timings for cells in _error_cells(timing)]),
        _table([_reading_cells(reading) for reading in results.readings]),
        _table([_scaling_cells(point) for point in results.scaling]),
        _definitions(SCALING_TERMS) if results.scaling else "",
        _definitions({point.row: point.about for point in results.scaling}),
        _table([_projection_cells(projection) for projection in results.projections]),
        _definitions(PROJECTION_TERMS) if results.projections else "",
        _busy_warning(results.scaling),
        "\n".join(f"suspect: {reason}" for reason in _suspects(results)),
        "\n".join(f"skipped {name}: {reason}" for name, reason in results.skipped.items()),
    ]
    return "\n\n".join(section for section in sections if section)


def _definitions(terms: dict[str, str]) -> str:
    lines = (f"- {term}: {meaning}" for term, meaning in terms.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _busy_warning(points: Sequence[Scaling]) -> str:
    free = {point.row: point.free_cpus or 0 for point in points if point.was_busy}
    if not free:
        return ""
    return textwrap.fill(
        f"THE MACHINE WAS BUSY, or has too few CPUs: as few as {min(free.values()):.1f} were free "
        f"during {', '.join(free)}. Figures marked busy say little about fastattn: stop other "
        "work and run those rows again.",
        100,
    )


def _suspects(results: Results) -> Iterator[str]:
    for timing in results.timings:
        if timing.share and timing.share > 1 + NOISE:
            yield f"{timing.row} reaches {timing.share:.0%} of its limit"
    for point in results.scaling:
        if point.efficiency > 1 + NOISE:
            yield f"{point.row} scales by {point.efficiency:.0%} to {point.threads} threads"


def _timing_cells(timing: Timing) -> dict[str, str]:
    peer = timing.fastest_peer
    return {
        "row": timing.row,
        "threads": str(timing.threads),
        "fastattn": _time(timing.ours),
        "fastest peer": f"{peer} {_time(timing.peers[peer])}" if peer else ABSENT,
        "ratio": f"{timing.ratio:.2f}x" if timing.ratio else ABSENT,
        "over plain": f"{timing.gain:.2f}x" if timing.gain else ABSENT,
        "target": _target(timing.target),
        "verdict": VERDICTS[timing.met],
        "limit": f"{timing.limit_name} {_time(timing.limit)}" if timing.limit else ABSENT,
        "share": f"{timing.share:.0%}" if timing.share else ABSENT,
    }


def _error_cells(timing: Timing) -> list[dict[str, str]]:
    times = {"fastattn": timing.ours, **timing.peers}
    row = {"row": timing.row, "threads": str(timing.threads)}
    return [
        row | {"contestant": name, "time": _time(times[name]), "error": f"{error:.2g}"}
        for name, error in timing.errors.items()
    ]


def _reading_cells(reading: Reading) -> dict[str, str]:
    return {
        "row": reading.row,
        "threads": str(reading.threads),
        "fastattn": f"{reading.value:.2f} {reading.unit}",
        "target": f"< {reading.ceiling:g} {reading.unit}",
        "verdict": VERDICTS[reading.met],
    }


def _scaling_cells(point: Scaling) -> dict[str, str]:
    return {
        "row": point.row,
        "threads": str(point.threads),
        "time": _time(point.ours),
        "speed-up": f"{point.speedup:.2f}x",
        "efficiency": f"{point.efficiency:.0%}",
        "spread": f"{point.spread:.0%}",
        "copy": f"{point.copy_speedup:.2f}x" if point.copy_speedup else ABSENT,
        "note": "busy" if point.was_busy else "unsteady" if point.spread > UNSTEADY else ABSENT,
    }


def _projection_cells(projection: Projection) -> dict[str, str]:
    return {
        "row": projection.row,
        "one thread": _time(projection.alone),
        f"ceiling on {projection.cores} cores": f"{projection.ceiling:.1f}x",
        "target": f"{projection.target:g}x" if projection.target else ABSENT,
        "verdict": VERDICTS[projection.met],
        "serial": f"{projection.serial:.1%}",
        "shared steps": f"{projection.shared_runs} of {projection.runs}",
    }


def _target(target: Target) -> str:
    bounds = [
        f"{target.ratio:g}x" if target.ratio else "",
        f"{target.share:.0%}" if target.share else "",
        f"{target.gain:g}x plain" if target.gain else "",
        f"< {_time(target.seconds)}" if target.seconds else "",
    ]
    return " or ".join(bound for bound in bounds if bound)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e3:.2f} ms"


def _table(rows: Sequence[dict[str, str]]) -> str:
    """The first column is aligned left and the others right. Empty ones are left out."""
    if not rows:
        return ""
    header = [name for name in rows[0] if any(row[name] != ABSENT for row in rows)]
    body = [[row[name] for name in header] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]

    def line(cells: list[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *body]))
