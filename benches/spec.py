"""The terms in which a family describes its benchmarks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], Any]


@dataclass(frozen=True)
class Peer:
    """Another way to do a row's work.

    `prepare(threads)` does the untimed set-up and returns the call to time. `unpack` brings that
    call's result into our layout; None marks a yardstick, whose result is not comparable.
    """

    name: str
    prepare: Callable[[int], Call]
    needs: Sequence[str] = ()
    unpack: Callable[[Any], Any] | None = np.asarray


@dataclass(frozen=True)
class Limit:
    """A bound on speed: `prepare(threads)` returns a call, and the factor on its time."""

    name: str
    prepare: Callable[[int], tuple[Call, float]]


def wall_time(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


@dataclass(frozen=True)
class Device:
    """Where a row runs: how to time repeated calls there, and to bring our result into NumPy."""

    stopwatch: Callable[[Call, int], float] = wall_time
    fetch: Callable[[Any], Any] = lambda result: result


HOST = Device()


@dataclass(frozen=True)
class Case:
    """The contestants of a row, bound to their data. `expected` is an untimed oracle.

    With `exact`, contestants compute in precisions of their own. They need not agree, and each
    one's error against it is reported. `plain` is our call without the row's option.
    """

    ours: Call
    peers: Sequence[Peer] = ()
    limit: Limit | None = None
    expected: Call | None = None
    exact: Call | None = None
    plain: Call | None = None
    device: Device = HOST

    def result(self) -> Any:
        """Ours, in NumPy."""
        return self.device.fetch(self.ours())


@dataclass(frozen=True)
class Target:
    """Met when any of the given bounds holds."""

    ratio: float | None = None  # least: the fastest peer's time / ours
    share: float | None = None  # least: the limit's time / ours
    gain: float | None = None  # least: the plain call's time / ours
    seconds: float | None = None  # most: our time


@dataclass(frozen=True)
class Row:
    """A timed benchmark. `build` makes its data, so only one row is in memory at a time."""

    name: str
    about: str
    build: Callable[[], Case]
    target: Target
    threaded: bool = True


@dataclass(frozen=True)
class Gauge:
    """A quantity other than time: `read(threads)` must stay under `ceiling`."""

    name: str
    about: str
    read: Callable[[int], float]
    unit: str
    ceiling: float


Benchmark = Row | Gauge


def gaussian(*shapes: tuple[int, ...]) -> list[Array]:
    """One float32 array per shape, the same on every run."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def offsets_of(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])
