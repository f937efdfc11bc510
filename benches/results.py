"""What a run measures, and whether that meets the targets. Times are in seconds."""

import json
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from benches.spec import Target

CPU_SLACK = 0.25  # of a CPU, which other programs may take from our threads on a quiet machine


@dataclass(frozen=True)
class Timing:
    row: str
    about: str
    threads: int
    ours: float
    peers: dict[str, float]
    target: Target
    plain: float | None
    limit_name: str | None
    limit: float | None
    errors: dict[str, float]  # of each contestant, if their precisions differ

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None

    @property
    def gain(self) -> float | None:
        return self.plain / self.ours if self.plain else None

    @property
    def share(self) -> float | None:
        return self.limit / self.ours if self.limit else None

    @property
    def met(self) -> bool | None:
        """None when the verdict depends on a contestant that did not run."""
        target = self.target
        if target.seconds is not None and self.ours < target.seconds:
            return True
        if target.share is not None and self.share is not None and self.share >= target.share:
            return True
        if target.gain is not None and self.gain is not None and self.gain >= target.gain:
            return True
        if target.ratio is None:
            return False
        return None if self.ratio is None else self.ratio >= target.ratio


@dataclass(frozen=True)
class Scaling:
    row: str
    about: str
    threads: int
    ours: float
    speedup: float
    spread: float  # the median turn over the best, less one
    copy_speedup: float | None  # if the row is bound by memory
    free_cpus: float | None  # those that other programs left us, on average

    @property
    def efficiency(self) -> float:
        return self.speedup / self.threads

    @property
    def was_busy(self) -> bool:
        return self.free_cpus is not None and self.free_cpus < self.threads - CPU_SLACK


@dataclass(frozen=True)
class Projection:
    row: str
    cores: int
    alone: float
    ceiling: float  # on the speed-up
    serial: float  # the share of the time that stays on one thread
    shared_runs: int
    runs: int
    target: float | None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ceiling >= self.target


@dataclass(frozen=True)
class Reading:
    row: str
    threads: int
    value: float
    unit: str
    ceiling: float

    @property
    def met(self) -> bool:
        return self.value < self.ceiling


@dataclass
class Results:
    timings: list[Timing] = field(default_factory=list)
    scaling: list[Scaling] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # row or contestant -> reason
    setting: dict[str, str] = field(default_factory=dict)  # the machine, and the libraries


def save(results: Results, path: Path) -> None:
    def records(items: Sequence[Any], *derived: str) -> list[dict[str, Any]]:
        return [asdict(item) | {name: getattr(item, name) for name in derived} for item in items]

    document = {
        "setting": results.setting,
        "timings": records(results.timings, "fastest_peer", "ratio", "gain", "share", "met"),
        "readings": records(results.readings, "met"),
        "scaling": records(results.scaling, "efficiency", "was_busy"),
        "projections": records(results.projections, "met"),
        "skipped": results.skipped,
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def restore(path: Path, rows: Container[str] | None) -> Results:
    """Those rows of a saved run, or all of them, even any that cannot run here."""
    document = json.loads(path.read_text())
    for timing in document["timings"]:
        timing["target"] = Target(**timing["target"])

    def items(kind: Any, key: str) -> list[Any]:
        chosen = (record for record in document[key] if rows is None or record["row"] in rows)
        return [kind(*(record[own.name] for own in fields(kind))) for record in chosen]

    measured = items(Timing, "timings"), items(Scaling, "scaling"), items(Reading, "readings")
    return Results(
        *measured, items(Projection, "projections"), document["skipped"], document["setting"]
    )
