"""Rows in any order, which an `index` assigns to sequences."""

import math

import numpy as np

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import INT64, Array

_DIGIT_BITS = 10  # of a radix sort, whose cursors then stay in cache


def is_indexed(lengths: object, offsets: object, index: object) -> bool:
    if index is None and lengths is None and offsets is None:
        raise ValueError(
            "exactly one of lengths and offsets, or else index, is needed, got neither"
        )
    if index is not None and not (lengths is None and offsets is None):
        raise ValueError("index must not be given with lengths or offsets, which it replaces")
    return index is not None


def check_index(rows: int, index: object, count: object) -> tuple[Array, int]:
    """The index, and the number of sequences: `count`, or by default the largest index plus one."""
    array = checks.integers("index", index)
    checks.expect_shape("index", array, (rows,), "one for each row")
    needed = _kernels.largest_unsigned(array) + 1 if rows else 0
    if needed > 2**63:
        raise ValueError(f"index must not be negative, got {array.min()} at row {array.argmin()}")
    sequences = needed if count is None else checks.integer("count", count, 0)
    if needed > sequences:
        raise ValueError(
            f"index must be below count, {count}, got {needed - 1} at row {array.argmax()}"
        )
    return array, sequences


class Grouping:
    """The stable order that lays the sequences end to end, and their `split` in that order.

    Without `keeps_empty` it may leave out empty sequences, so that its size follows the rows.
    """

    def __init__(self, index: Array, count: int, keeps_empty: bool) -> None:
        rows = len(index)
        if count > max(4 * rows, 1 << _DIGIT_BITS) and not keeps_empty:
            index, count = _without_gaps(index, count)
        # A thread passes over rows / parts rows, and parts * count / threads cursors at half the
        # cost each. This many parts make the sum least.
        threads = _kernels.get_num_threads()
        parts = max(min(math.isqrt(2 * rows * threads // (count + 1024)), threads), 1)
        self._places = _kernels.temporary((rows,), INT64)
        self.split = _kernels.sort_by_index(index, count, parts, self._places)

    def sort(self, x: Array) -> Array:
        """A contiguous copy of x, in sorted order."""
        out = _kernels.temporary(x.shape, x.dtype)
        _kernels.move_rows(self._places, checks.readable(_matrix(x), x.dtype), _matrix(out), True)
        return out

    def unsort(self, x: Array, out: Array) -> None:
        """The inverse, between contiguous arrays."""
        _kernels.move_rows(self._places, _matrix(out), _matrix(x), False)


def _without_gaps(index: Array, count: int) -> tuple[Array, int]:
    """Renumber the sequences that have rows, by a radix sort: Ctrl-C could not stop `np.unique`."""
    base, passes = 1 << _DIGIT_BITS, []
    for shift in range(0, (count - 1).bit_length(), _DIGIT_BITS):
        passes.append(Grouping(index >> shift & base - 1, base, keeps_empty=True))
        index = passes[-1].sort(index)
    ranks = np.zeros(len(index), INT64)
    np.not_equal(index[1:], index[:-1], out=ranks[1:])
    count = int(ranks.cumsum(out=ranks).max(initial=0)) + 1
    for grouping in reversed(passes):
        grouping.unsort(ranks, index)
        ranks, index = index, ranks
    return ranks, count


def _matrix(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))
