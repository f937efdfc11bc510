"""Measured bounds on how fast a row could run."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benches.peers import load
from benches.spec import Array, Call, Limit, gaussian
from fastattn import _kernels

SOFTMAX_WIDTH = 1024  # rows long enough to hide the reductions, short enough to stay in L1
BURST_FLOPS = 2e8  # a thread: milliseconds, so that starting the team does not count


def copy_of(*arrays: Array) -> Limit:
    """A copy with the same traffic as reading or writing each of `arrays` once."""
    size = sum(array.nbytes for array in arrays) // 2

    def prepare(threads: int) -> tuple[Call, float]:
        sources, targets = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
        own, *others = (partial(np.copyto, *pair) for pair in zip(targets, sources, strict=True))
        pool = ThreadPoolExecutor(threads)

        def copy() -> None:
            pending = [pool.submit(part) for part in others]
            own()
            for part in pending:
                part.result()

        return copy, 1.0

    return Limit("copy", prepare)


def dense_softmax(elements: int) -> Limit:
    """Half the time of PyTorch's softmax over as many elements in equal rows."""

    def prepare(threads: int) -> tuple[Call, float]:
        torch = load("torch")
        x = torch.from_numpy(*gaussian((max(1, elements // SOFTMAX_WIDTH), SOFTMAX_WIDTH)))
        return partial(torch.softmax, x, -1, out=torch.empty_like(x)), elements / x.numel() / 2

    return Limit("dense softmax / 2", prepare, needs=["torch"])


def fma_peak(flops: float) -> Limit:
    """The time of `flops` at the rate of multiply-adds that never leave the registers."""

    def prepare(threads: int) -> tuple[Call, float]:
        rounds = max(1, int(BURST_FLOPS * threads / _kernels.fma_burst(1)))
        burst = partial(_kernels.fma_burst, rounds)
        return burst, flops / burst()

    return Limit("FMA peak", prepare)
