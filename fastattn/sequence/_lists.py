"""Lists of edges, each of which names a row: their checks, and the kernels that go through them."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from fastattn import _kernels
from fastattn._core import checks, splits
from fastattn._core.checks import INT64, Array, DType
from fastattn.sequence._grouping import Grouping, check_index, is_indexed

_MOST = 2**48  # lists; more than any address space holds


class Lists:
    """The edges in list order: `split` divides them, and edge e names row `rows[e]`, or else row e.

    The caller may give the edges in another order, or as a table with gaps; `shape` is their shape.
    `arrange` puts a per-edge array from the caller into list order, and `restore` undoes that.
    """

    shape: tuple[int, ...]
    count: int
    _index: Array | None = None
    _filled: Array | None = None  # the places of a table that have an edge, if some have none

    def __init__(
        self,
        rows: object,
        available: int,
        *,
        lengths: object = None,
        offsets: object = None,
        index: object = None,
        count: int | None = None,
        queries: int | None = None,
    ) -> None:
        """`rows` must be below `available`. With `index` there are `queries` or `count` lists."""
        self._named = named = None if rows is None else _checked_rows(rows, available)
        self.shape = (available,) if named is None else named.shape
        if named is not None and named.ndim == 2:
            if not (lengths is None and offsets is None and index is None):
                raise ValueError("lengths, offsets and index must be None when rows is a table")
            lengths = np.full(len(named), named.shape[1])
            if not (is_filled := named >= 0).all():
                lengths, self._filled = is_filled.sum(axis=1), np.flatnonzero(is_filled)
            self.split = splits.split_by("rows", lengths, are_lengths=True)
        elif is_indexed(lengths, offsets, index):
            self._index, count = check_index(self.shape[0], index, count)
            if queries is not None:
                if count > queries:
                    problem = f"got {count - 1} at edge {self._index.argmax()}"
                    raise ValueError(f"index must name the {queries} queries in q, {problem}")
                count = queries
            if count > _MOST:
                default = "by default it is the largest index plus one"
                raise ValueError(f"count must be at most {_MOST}, got {count}; {default}")
            self.count = count
            return
        else:
            self.split = splits.split_rows(self.shape[0], lengths, offsets)
        self.count = self.split.count

    @cached_property
    def _grouping(self) -> Grouping | None:
        """Sorts on first use, so that invalid arguments are refused before that work."""
        return None if self._index is None else Grouping(self._index, self.count, keeps_empty=True)

    @cached_property
    def split(self) -> _kernels.Split:
        assert self._grouping is not None
        return self._grouping.split

    @cached_property
    def rows(self) -> Array | None:
        if self._named is not None:
            return self.arrange(self._named)
        return None if self._index is None else self.arrange(np.arange(self.shape[0], dtype=INT64))

    def arrange(self, x: Array) -> Array:
        """x, whose first axes are `shape`, as a contiguous array with one axis for the edges."""
        x = x.reshape(math.prod(self.shape), *x.shape[len(self.shape) :])
        if self._grouping is not None:
            return self._grouping.sort(x)
        return np.ascontiguousarray(x) if self._filled is None else x.take(self._filled, axis=0)

    def restore(self, x: Array) -> Array:
        """The inverse, with zeros in a table's gaps."""
        restored = x
        if self._grouping is not None:
            self._grouping.unsort(x, restored := np.empty_like(x))
        elif self._filled is not None:
            restored = np.zeros((math.prod(self.shape), *x.shape[1:]), x.dtype)
            restored[self._filled] = x
        return restored.reshape(*self.shape, *x.shape[1:])

    def transposed(self, available: int) -> Lists:
        """Swap lists and rows: list r of the result names the lists here that contain row r.

        The result's `arrange` takes per-edge arrays in the order that this object's gives them.
        """
        owners = np.arange(self.count).repeat(splits.lengths_of(self.split))
        rows = np.arange(available) if self.rows is None else self.rows
        return Lists(owners, self.count, index=rows, count=available)

    def products(self, q: Array, k: Array, scale: float, bias: Array | None = None) -> Array:
        """scale * q[list] . k[row] + bias, as (edges, heads). Both are (rows, heads, dim)."""
        out = _kernels.temporary((self.split.rows, q.shape[1]), q.dtype)
        _kernels.list_products(self.split, q, k, self.rows, scale, bias, out)
        return out

    def sum(self, x: Array, weights: Array | None, out: Array, hidden: Array | None = None) -> None:
        """Fill `out` with each list's sum of weights * x[row], less any `hidden` terms.

        x and `out` are (rows, heads, dim), and the other two (edges, heads). Or x has one head, and
        there is a weight for each of its columns.
        """
        count, heads, dim = out.shape
        by_column = weights is not None and weights.shape[1] != heads
        columns = out.reshape(count, heads * dim)
        _kernels.sequence_sum(self.split, x, self.rows, weights, by_column, hidden, columns)


def stored(x: Array, compute: DType) -> Array:
    """Rows as the kernels can read them. A lone column must be contiguous."""
    x = checks.stored(x, compute)
    return np.ascontiguousarray(x) if x.shape[-1] == 1 else x


def _checked_rows(value: object, available: int) -> Array:
    rows = checks.integers("rows", value).copy()  # so that they stay as they were checked
    if rows.ndim not in (1, 2):
        raise checks.wrong_shape("rows", rows, "(edges,), or a table of (lists, width)")
    lowest = 1 - rows.ndim
    if rows.size and not lowest <= rows.min() <= rows.max() < available:
        place = np.argwhere((rows < lowest) | (rows >= available))[0].tolist()
        raise ValueError(
            f"rows must name the {available} rows that there are{', or be -1' * -lowest}, "
            f"got {rows[tuple(place)]} at {place}"
        )
    return rows
