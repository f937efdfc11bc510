"""q, k and v, checked and laid out as the kernels take them."""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, splits
from fastattn._core.checks import FLOAT32, INT64, Array
from fastattn._core.options import Options
from fastattn._kernels import Split


class Operands:
    """A dense batch: arrays are (..., heads, length, dim)."""

    head_axis = -3
    queries: Split | None = None
    keys: Split | None = None
    pages: tuple[Array, Array] | None = None

    def __init__(self, q: Array, k: Array, v: Array, *other_data: Array) -> None:
        q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
        if k_shape[-1] != q_shape[-1] or k_shape[:-1] != v_shape[:-1]:
            checks.expect_shape("k", k, (*k_shape[:-1], q_shape[-1]), "the dim of q")
            checks.expect_shape("v", v, (*k_shape[:-1], v_shape[-1]), "one per key")
        checks.expect_groups(heads := q_shape[self.head_axis], k_shape[self.head_axis])
        if (
            q.dtype is k.dtype is v.dtype is FLOAT32
            and q.flags.carray
            and k.flags.carray
            and v.flags.carray
            and not other_data
        ):
            self.dtype = self.compute = FLOAT32  # nothing to convert, which saves a microsecond
            self.q, self.k, self.v = q, k, v
        else:
            self.dtype = checks.result_type(q, k, v, *other_data)
            self.compute = checks.compute_type(self.dtype)
            self.q, self.k, self.v = self.readable(q), self.readable(k), self.readable(v)
        self.views = self.q, self.k, self.v  # as (..., head, position, dim)
        self.output_shape = (*q_shape[:-1], v_shape[-1])
        self.heads: int = heads

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape of an array that has an element for each entry."""
        return (self.q.shape[:-3] or (1,)) if self.queries is None else (self.queries.count,)

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.k.shape[-2])

    def readable(self, array: Array) -> Array:
        """The array as the kernels can read it: in the compute type or, for float32, in 16 bits."""
        is_bytes = array.dtype.char == "b"  # int8, which only a cache supplies
        return array if is_bytes else checks.stored(array, self.compute)

    def by_head(self, array: Array) -> Array:
        """View an array with the axes of q as the kernels' (..., head, position, dim)."""
        return array

    def per_score(self, name: str, array: Array) -> Array:
        """A mask or bias with the axes of the scores, every broadcast one cut to size 1."""
        full = self.scores_shape
        if array.ndim not in (2, len(full)):
            form = f"(queries, keys) or have the {len(full)} axes of q"
            raise checks.wrong_shape(name, array, form, _axes_hint(name, array.shape, full))
        shape = (1,) * (len(full) - array.ndim) + array.shape
        if any(size not in (1, needed) for size, needed in zip(shape, full, strict=True)):
            raise ValueError(f"{name} must have axes of size 1 or as in {full}, got {array.shape}")
        return checks.without_repeats(array)[(None,) * (len(full) - array.ndim)]

    def per_entry(self, name: str, value: ArrayLike) -> Array:
        """An integer for each batch entry, as a vector."""
        array, batch = checks.integers(name, value), self.q.shape[:-3]
        if array.shape != self.batch:
            checks.expect_shape(name, array, batch, "one per batch entry")
        return array.flatten()  # a copy, so that it stays as it was checked


class PackedOperands(Operands):
    """Arrays are (tokens, heads, dim), and two splits divide the tokens of q and of k.

    With `pages`, keys and values are (pages, heads, page size, dim). They are the two arguments of
    `AttentionProblem.set_pages`, and must be copies that no other thread can change.
    """

    head_axis = 1

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *other_data: Array,
        queries: Split,
        keys: Split,
        pages: tuple[Array, Array] | None = None,
    ) -> None:
        super().__init__(q, k, v, *other_data)
        self.queries, self.keys, self.pages = queries, keys, pages
        k, v = (self.k, self.v) if pages else (self.by_head(self.k), self.by_head(self.v))
        self.views = self.by_head(self.q), k, v

    def by_head(self, array: Array) -> Array:
        return array.swapaxes(0, 1)


def _axes_hint(name: str, shape: tuple[int, ...], full: tuple[int, ...]) -> str:
    """How to give an array the axes of the scores, if its last is the keys' and its sizes fit."""
    for kept in combinations(range(len(full) - 1), max(len(shape) - 1, 0)):
        axes = (*kept, len(full) - 1)[: len(shape)]
        if all(size in (1, full[axis]) for size, axis in zip(shape, axes, strict=True)):
            subscript = ", ".join(":" if axis in axes else "None" for axis in range(len(full)))
            return f"insert the axes of {full} that it lacks, as in {name}[{subscript}]"
    return f"the scores are {full}"


def dense_operands(q: ArrayLike, k: ArrayLike, v: ArrayLike, *other_data: Array) -> Operands:
    q, k, v = dense_operand("q", q), dense_operand("k", k), dense_operand("v", v)
    if k.shape[:-3] != q.shape[:-3]:
        checks.expect_shape("k", k, (*q.shape[:-3], *k.shape[-3:]), "the leading axes of q")
    return Operands(q, k, v, *other_data)


def ragged_operands(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, options: Options, *other_data: Array
) -> PackedOperands:
    kv_lengths, kv_offsets = options.get("kv_lengths"), options.get("kv_offsets")
    q, k, v = checks.packed("q", q), checks.packed("k", k), checks.packed("v", v)
    queries = keys = splits.split_rows(len(q), options.get("lengths"), options.get("offsets"))
    if kv_lengths is not None or kv_offsets is not None:
        keys = splits.split_rows(len(k), kv_lengths, kv_offsets, "kv_")
    elif len(k) != len(q):
        raise ValueError(
            f"k must have the {len(q)} tokens of q, unless kv_lengths or kv_offsets divides "
            f"it, got {len(k)}"
        )
    if keys.count != queries.count:
        name = "kv_offsets" if kv_lengths is None else "kv_lengths"
        raise ValueError(
            f"{name} must make the {queries.count} sequences that the queries have, "
            f"got {keys.count}"
        )
    return PackedOperands(q, k, v, *other_data, queries=queries, keys=keys)


def paged_operands(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    options: Options,
) -> PackedOperands:
    q = checks.packed("q", q)
    k, v = checks.floats("key_pages", key_pages), checks.floats("value_pages", value_pages)
    if k.ndim != 4 or k.shape[3] != q.shape[2]:
        raise checks.wrong_shape("key_pages", k, f"(pages, kv_heads, page_size, {q.shape[2]})")
    if v.shape[:-1] != k.shape[:-1]:
        raise checks.wrong_shape("value_pages", v, f"{k.shape[:-1]}, as the keys, and then a dim")
    table = checks.as_array("page_table", page_table)
    if table.dtype.kind not in "iu" and table.size:
        raise TypeError(f"page_table must hold integers, got {table.dtype.name}")
    queries = splits.split_steps(len(q), options.get("lengths"), options.get("offsets"))
    if table.ndim != 2 or len(table) != queries.count:
        form = f"({queries.count}, most pages), with a row for each sequence of q"
        raise checks.wrong_shape("page_table", table, form)
    counts = checks.integers("kv_lengths", kv_lengths)
    checks.expect_shape("kv_lengths", counts, (len(table),), "one for each row of page_table")
    keys = splits.split_by("kv_lengths", counts, are_lengths=True)
    if keys.longest > table.shape[1] * k.shape[2]:
        raise ValueError(
            f"kv_lengths must fit page_table's {table.shape[1]} pages of {k.shape[2]} keys, "
            f"got {keys.longest}"
        )
    # The table is copied below, and may be far wider than the longest sequence needs.
    table = table[:, : -(-keys.longest // max(k.shape[2], 1))]
    places = np.arange(len(table))[:, None] * np.array([table.shape[1], 0], INT64)
    pages = table.astype(INT64, order="C").ravel(), places
    return PackedOperands(q, k, v, queries=queries, keys=keys, pages=pages)


def dense_operand(name: str, value: ArrayLike) -> Array:
    array = checks.floats(name, value)
    if array.ndim < 3:
        hint = f"for a single head, pass {name}[None]"
        raise checks.wrong_shape(name, array, "(..., heads, length, dim)", hint)
    return array
