"""Rows in any order, which an `index` assigns to sequences."""

import math

import numpy as np

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import INT64, Array, as_matrix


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
        if count > max(4 * rows, 1024) and not keeps_empty:
            used, index = np.unique(index, return_inverse=True)
            index, count = index.astype(INT64, copy=False), len(used)
        # More parts give a thread fewer rows (rows / parts) but more cursors (parts * count /
        # threads), each half as costly as a row. This number of parts minimises the total.
        threads = _kernels.get_num_threads()
        parts = max(min(math.isqrt(2 * rows * threads // (count + 1024)), threads), 1)
        self._places = _kernels.temporary((rows,), INT64)
        self.split = _kernels.sort_by_index(index, count, parts, self._places)

    def sort(self, x: Array) -> Array:
        """A contiguous copy of x, in sorted order."""
        out = _kernels.temporary(x.shape, x.dtype)
        rows = checks.readable(as_matrix(x), x.dtype)
        _kernels.move_rows(self._places, rows, as_matrix(out), True)
        return out

    def unsort(self, x: Array, out: Array) -> None:
        """The inverse, between contiguous arrays."""
        _kernels.move_rows(self._places, as_matrix(out), as_matrix(x), False)
