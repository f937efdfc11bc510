"""Best times on a machine whose speed drifts: contestants alternate in many short turns."""

import math
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benches.peers import use_threads
from benches.spec import HOST, Call, Device

TURN = 0.015  # seconds that a contestant keeps the machine
NAP = 0.01  # seconds between looks at whether its workers still spin; above a scheduler tick
MAX_NAPS = 30  # some pools can be told never to sleep
SAMPLE = 1e-4  # shorter calls are timed in batches, so that the clock's cost vanishes
HEATS = 2  # rounds that every contestant runs, outside the time budget
OUTCLASSED = 2.0  # a peer this many times slower than another stops after the heats
CPU_TIMES = Path("/proc/stat")


@dataclass
class Runner:
    """One call at one thread count, and its best time in each turn."""

    call: Call
    threads: int
    device: Device = HOST
    is_peer: bool = False
    turns: list[float] = field(default_factory=list)

    @property
    def best(self) -> float:
        return min(self.turns, default=math.inf)

    @property
    def spread(self) -> float:
        return statistics.median(self.turns) / self.best - 1

    def take_turn(self) -> None:
        use_threads(self.threads)
        deadline = time.perf_counter() + TURN
        # The first call wakes the pool and warms the cache, so it never has a turn to itself.
        samples, best = 0, math.inf
        while samples < 2 or time.perf_counter() < deadline:
            repeats = max(1, int(SAMPLE / best))
            best = min(best, self.device.stopwatch(self.call, repeats) / repeats)
            samples += 1
        self.turns.append(best)
        if self.threads > 1:
            _let_pools_sleep()


def _let_pools_sleep() -> None:
    """Idle workers spin for a while, on the cores that the next contestant needs."""
    for _ in range(MAX_NAPS):
        before = time.process_time()
        time.sleep(NAP)
        if time.process_time() - before < NAP / 10:
            return


def _free_time() -> float:
    """A clock of the CPU seconds that other programs have left us: idle ones, and our own."""
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = map(str.split, CPU_TIMES.read_text().splitlines())
    ticks = sum(int(line[4]) + int(line[5]) for line in lines if line[0] in ours)  # idle, iowait
    return ticks / os.sysconf("SC_CLK_TCK") + time.process_time()


def race(runners: Sequence[Runner], seconds: float) -> float | None:
    """Time the runners, and return how many CPUs were free meanwhile, if the system tells."""
    if not CPU_TIMES.exists():
        _run_rounds(runners, seconds)
        return None
    start, free = time.perf_counter(), _free_time()
    _run_rounds(runners, seconds)
    return (_free_time() - free) / (time.perf_counter() - start)


def _run_rounds(runners: Sequence[Runner], seconds: float) -> None:
    """The heats, then whole rounds of those still in contention for about `seconds`."""
    for runner in [*runners] * HEATS:
        runner.take_turn()
    finalists = [runner for runner in runners if not _outclassed(runner, runners)]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for runner in finalists:
            runner.take_turn()


def _outclassed(runner: Runner, runners: Sequence[Runner]) -> bool:
    return runner.is_peer and any(
        other.is_peer and other.threads == runner.threads and OUTCLASSED * other.best < runner.best
        for other in runners
    )
