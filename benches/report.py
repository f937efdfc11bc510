"""Results as Markdown tables and as JSON."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fastattn
from benches.peers import versions
from benches.results import Reading, Results, Scaling, Timing
from benches.spec import Target

ABSENT = "-"
VERDICTS = {True: "met", False: "MISSED", None: ABSENT}


def render(results: Results) -> str:
    sections = [
        ", ".join(f"{key}: {value}" for key, value in _setting().items()),
        _table([_timing_cells(timing) for timing in results.timings]),
        _table([cells for timing in results.timings for cells in _error_cells(timing)]),
        _table([_reading_cells(reading) for reading in results.readings]),
        _table([_scaling_cells(point) for point in results.scaling if point.threads > 1]),
        "\n".join(f"skipped {name}: {reason}" for name, reason in results.skipped.items()),
    ]
    return "\n\n".join(section for section in sections if section)


def write_json(results: Results, path: Path) -> None:
    def records(items: Sequence[Any], *derived: str) -> list[dict[str, Any]]:
        return [asdict(item) | {name: getattr(item, name) for name in derived} for item in items]

    document = {
        "setting": _setting(),
        "timings": records(results.timings, "fastest_peer", "ratio", "share", "met"),
        "readings": records(results.readings, "met"),
        "scaling": records(results.scaling, "efficiency"),
        "skipped": results.skipped,
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def _setting() -> dict[str, str]:
    return {"cpu": _cpu_name(), "isa": str(fastattn.info()["isa"]), **versions()}


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _timing_cells(timing: Timing) -> dict[str, str]:
    peer = timing.fastest_peer
    return {
        "row": timing.row,
        "threads": str(timing.threads),
        "fastattn": _time(timing.ours),
        "fastest peer": f"{peer} {_time(timing.peers[peer])}" if peer else ABSENT,
        "ratio": f"{timing.ratio:.2f}x" if timing.ratio else ABSENT,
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
        f"< {_time(target.seconds)}" if target.seconds else "",
    ]
    return " or ".join(bound for bound in bounds if bound)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e3:.2f} ms"


def _table(rows: Sequence[dict[str, str]]) -> str:
    """The first column is aligned left and the others right."""
    if not rows:
        return ""
    header = list(rows[0])
    body = [list(row.values()) for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]

    def line(cells: list[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *body]))
