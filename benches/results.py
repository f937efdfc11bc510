"""What a run measures, and whether that meets the targets. Times are in seconds."""

from dataclasses import dataclass, field

from benches.spec import Target


@dataclass(frozen=True)
class Timing:
    row: str
    threads: int
    ours: float
    peers: dict[str, float]
    target: Target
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
        if target.ratio is None:
            return False
        return None if self.ratio is None else self.ratio >= target.ratio


@dataclass(frozen=True)
class Scaling:
    row: str
    threads: int
    ours: float
    speedup: float

    @property
    def efficiency(self) -> float:
        return self.speedup / self.threads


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
    skipped: dict[str, str] = field(default_factory=dict)  # contestant -> reason
