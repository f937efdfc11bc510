"""A ceiling on the speed-up with more cores than the machine has.

One thread does a call's tasks, cut as they would be for the larger team, and times each of them and
the gaps between runs. The tasks are then dealt to imaginary workers, which never wait for memory,
to be woken, or at a barrier.
"""

import heapq
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benches.peers import use_threads
from benches.results import Projection, Results
from benches.spec import Array, Call, Row
from benches.timing import TURN
from fastattn import _kernels

FEWEST_TURNS = 3


@dataclass
class Run:
    """One use of the scheduler. Times are in seconds, and the best of all recordings."""

    threads: int
    times: Array  # the gap since the previous run, and then each task


def record(call: Call, threads: int, earlier: Sequence[Run] = ()) -> list[Run]:
    """Take a turn of calls, back to back so that the caches are as a busy program has them."""
    use_threads(threads)
    deadline = time.perf_counter() + TURN
    logs = [_kernels.time_tasks(call)]
    while time.perf_counter() < deadline:
        logs.append(_kernels.time_tasks(call))
    for log in logs:
        ends = [0, *(marks[-1] for _, marks in log)]
        runs = [Run(n, np.diff(marks, prepend=ends[i]) / 1e9) for i, (n, marks) in enumerate(log)]
        # A call that builds something on first use has other runs from then on.
        if [len(run.times) for run in runs] == [len(run.times) for run in earlier]:
            for run, before in zip(runs, earlier, strict=True):
                run.threads = max(run.threads, before.threads)
                run.times = np.minimum(run.times, before.times)
        earlier = runs
    return runs


def team_time(tasks: Sequence[float], threads: int) -> float:
    """As in _loops/core/team.pxd: a worker does its own range, then helps with those after it."""
    starts = [owner * len(tasks) // threads for owner in range(threads + 1)]
    ranges = [deque(tasks[starts[owner] : starts[owner + 1]]) for owner in range(threads)]
    workers = [(0.0, owner) for owner in range(threads)]  # when each is free, and where it looks
    for _ in tasks:
        free, owner = workers[0]
        while not ranges[owner]:
            owner = (owner + 1) % threads
        heapq.heapreplace(workers, (free + ranges[owner].popleft(), owner))
    return max(workers)[0]


def project(row: Row, cores: int, seconds: float, target: float | None, results: Results) -> None:
    call, deadline = row.build().ours, time.perf_counter() + seconds
    whole: list[Run] = []
    cut: list[Run] = []
    turns = 0
    while turns < FEWEST_TURNS or time.perf_counter() < deadline:
        whole, cut = record(call, 1, whole), record(call, cores, cut)
        turns += 1
    alone, total = (sum(float(run.times.sum()) for run in runs) for runs in (whole, cut))
    shared = [run for run in cut if run.threads > 1]
    serial = total - sum(float(run.times[1:].sum()) for run in shared)
    together = serial + sum(team_time(run.times[1:].tolist(), cores) for run in shared)
    # Finer cuts may add work, which must not count as a gain.
    alone = min(alone, total)
    ceiling, runs = alone / together, len(cut) - 1
    results.projections.append(
        Projection(row.name, cores, alone, ceiling, serial / total, len(shared), runs, target)
    )
