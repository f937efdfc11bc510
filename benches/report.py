"""Results as Markdown tables."""

from collections.abc import Iterator, Sequence

from benches.results import Reading, Results, Scaling, Timing
from benches.spec import Target

NOISE = 0.05  # by how much a figure may pass its bound before it is called suspect
ABSENT = "-"
VERDICTS = {True: "met", False: "MISSED", None: ABSENT}


def render(results: Results) -> str:
    sections = [
        ", ".join(f"{key}: {value}" for key, value in results.setting.items()),
        _table([_timing_cells(timing) for timing in results.timings]),
        _table([cells for timing in results.timings for cells in _error_cells(timing)]),
        _table([_reading_cells(reading) for reading in results.readings]),
        _table([_scaling_cells(point) for point in results.scaling if point.threads > 1]),
        "\n".join(f"suspect: {reason}" for reason in _suspects(results)),
        "\n".join(f"skipped {name}: {reason}" for name, reason in results.skipped.items()),
    ]
    return "\n\n".join(section for section in sections if section)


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
        "fastattn": _time(point.ours),
        "speed-up": f"{point.speedup:.2f}x",
        "efficiency": f"{point.efficiency:.0%}",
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
