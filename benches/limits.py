"""Measured bounds on how fast a row could run."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benches.spec import Array, Call, Limit
from fastattn import _kernels

# A thread's work lasts milliseconds, so that starting the team does not count.
BURST_BYTES, BURST_FLOPS = 2e8, 2e8
COPY = "copy"


def copy_of(*arrays: Array) -> Limit:
    """A copy with the same traffic as reading or writing each of `arrays` once."""
    size = sum(array.nbytes for array in arrays) // 2

    def prepare(threads: int) -> tuple[Call, float]:
        sources, targets = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
        repeats, pool = math.ceil(BURST_BYTES * threads / size), ThreadPoolExecutor(threads)

        def burst(target: Array, source: Array) -> None:
            for _ in range(repeats):
                np.copyto(target, source)

        return lambda: list(pool.map(burst, targets, sources)), 1 / repeats

    return Limit(COPY, prepare)


def fma_peak(flops: float) -> Limit:
    """The time of `flops` at the rate of multiply-adds that never leave the registers."""

    def prepare(threads: int) -> tuple[Call, float]:
        rounds = max(1, int(BURST_FLOPS * threads / _kernels.fma_burst(1)))
        burst = partial(_kernels.fma_burst, rounds)
        return burst, flops / burst()

    return Limit("FMA peak", prepare)
