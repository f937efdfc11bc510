"""A cache whose entries each keep their rows side by side, padded to a common capacity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import INT64, Array, DType
from fastattn._core.guard import Guard, Result, changes, changing_all, reads
from fastattn._core.pickles import PICKLE_FORMAT, check_format
from fastattn.cache._storage import ALIGNMENT, aligned_zeros, refuse_overflow, stored_type

_Entry = tuple[Array, Array]  # its keys and values, each (kv_heads, length, dim)


class _Contents(NamedTuple):
    """A change writes only past `lengths`, and then takes effect in one assignment."""

    memory: Array
    keys: Array
    values: Array
    lengths: list[int]
    longest: int

    def entries(self) -> list[_Entry]:
        return [(self.keys[b, :, :n], self.values[b, :, :n]) for b, n in enumerate(self.lengths)]


class KVCache:
    """The keys and values of a batch, which grow in place and may differ in length by entry.

    One decoding step is::

        q_offset = cache.append(k, v)
        y = attention(
            q, cache.keys, cache.values, causal=True, q_offset=q_offset, kv_lengths=cache.lengths
        )

    `dtype` is the stored type: float16, bfloat16 (with ml_dtypes), float32 or float64. `capacity`
    reserves that many rows for each entry, and doubles when they run out.
    """

    __slots__ = ("_contents", "_guard")

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = "float32",
        capacity: int = 0,
    ) -> None:
        batch = checks.integer("batch", batch, 0)
        kv_heads = checks.integer("kv_heads", kv_heads, 1)
        dim = checks.integer("dim", dim, 0)
        value_dim = dim if value_dim is None else checks.integer("value_dim", value_dim, 0)
        capacity = checks.integer("capacity", capacity, 0)
        self._contents = _allocate((batch, kv_heads, dim, value_dim), stored_type(dtype), capacity)
        self._guard = Guard()

    @property
    @reads
    def keys(self) -> Array:
        """A (batch, kv_heads, longest length, dim) view, good until the next change.

        Rows past an entry's own length mean nothing: hide them with `kv_lengths=cache.lengths`.
        """
        return self._contents.keys[:, :, : self._contents.longest]

    @property
    @reads
    def values(self) -> Array:
        """A (batch, kv_heads, longest length, value_dim) view, like `keys`."""
        return self._contents.values[:, :, : self._contents.longest]

    @property
    @reads
    def lengths(self) -> Array:
        """How many rows each entry holds, as a new int64 vector."""
        return np.array(self._contents.lengths, INT64)

    @changes
    def append(self, k: ArrayLike, v: ArrayLike, *, lengths: ArrayLike | None = None) -> Array:
        """Add (batch, kv_heads, rows, dim) keys and their values, rounded to the stored type.

        Entry b adds its first `lengths[b]` rows, by default all. Returns the lengths before,
        which are the `q_offset` of the matching queries.
        """
        keys, values = checks.floats("k", k), checks.floats("v", v)
        memory, all_keys, all_values, before, end = self._contents
        batch, heads, capacity, dim = all_keys.shape
        if keys.ndim != 4:
            raise checks.wrong_shape("k", keys, "(batch, kv_heads, rows, dim)")
        rows = keys.shape[2]
        key_shape = (batch, heads, rows, dim)
        checks.expect_shape("k", keys, key_shape, "the cache's batch, heads and dim")
        value_shape = (batch, heads, rows, all_values.shape[3])
        checks.expect_shape("v", values, value_shape, "the rows of k, and the cache's value_dim")
        added = [rows] * batch if lengths is None else _counts(lengths, [rows] * batch, "given")
        after = [start + count for start, count in zip(before, added, strict=True)]
        longest = max(after, default=0)

        keys, values = self._rounded(keys, values, added)
        if longest > capacity:
            room, held = max(longest, 2 * capacity), self._contents.entries()
            memory, all_keys, all_values, _, _ = _allocate(self._sizes, all_keys.dtype, room, held)
        if lengths is None and before.count(end) == batch > 0:
            all_keys[:, :, end:longest] = keys
            all_values[:, :, end:longest] = values
        else:
            for b, (start, stop) in enumerate(zip(before, after, strict=True)):
                all_keys[b, :, start:stop] = keys[b, :, : stop - start]
                all_values[b, :, start:stop] = values[b, :, : stop - start]
        self._contents = _Contents(memory, all_keys, all_values, after, longest)
        return np.array(before, INT64)

    @changes
    def truncate(self, lengths: ArrayLike) -> None:
        """Keep the first `lengths[b]` rows of entry b, and the capacity. One int serves for all."""
        memory, keys, values, before, _ = self._contents
        kept = _counts(lengths, before, "held")
        self._contents = _Contents(memory, keys, values, kept, max(kept, default=0))

    def _rounded(self, k: Array, v: Array, counts: list[int]) -> tuple[Array, Array]:
        """The rows in the stored type, in memory that writing to the cache cannot change."""
        memory, dtype = self._contents.memory, self._contents.keys.dtype
        if k.dtype == dtype == v.dtype:
            is_shared = np.may_share_memory(k, memory) or np.may_share_memory(v, memory)
            return (k.copy(), v.copy()) if is_shared else (k, v)
        if min(k.itemsize, v.itemsize) > 2:  # a cast from bfloat16 does not report overflow
            with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
                return k.astype(dtype), v.astype(dtype)
        for name, rows in ("k", k), ("v", v):
            for b, count in enumerate(counts):  # the padding after these rows may hold anything
                refuse_overflow(name, rows[b, :, :count], dtype)
        with np.errstate(all="ignore"):
            return k.astype(dtype), v.astype(dtype)

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        batch, heads, _, dim = self._contents.keys.shape
        return batch, heads, dim, self._contents.values.shape[3]

    def __repr__(self) -> str:
        (batch, heads, dim, value_dim), (_, keys, _, lengths, _) = self._sizes, self._contents
        return (
            f"<KVCache batch={batch} kv_heads={heads} dim={dim} value_dim={value_dim} "
            f"dtype={keys.dtype.name} capacity={keys.shape[2]} lengths={lengths}>"
        )

    @reads
    def __getstate__(self) -> dict[str, Any]:
        """The rows are copied, since pickle reads them after the lock is released."""
        return {
            "format": PICKLE_FORMAT,
            "dims": self._sizes[1:],
            "dtype": self._contents.keys.dtype.name,
            "entries": [(k.copy(), v.copy()) for k, v in self._contents.entries()],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        entries, dtype = state["entries"], stored_type(state["dtype"])
        longest = max((keys.shape[1] for keys, _ in entries), default=0)
        self._contents = _allocate((len(entries), *state["dims"]), dtype, longest, entries)
        self._guard = Guard()


def as_one_step(caches: Sequence[Any], step: Callable[[Sequence[Any]], Result]) -> Result:
    """Call `step`, which appends to each cache, so that all of its appends count or none does.

    It is given stand-ins that share the caches' memory, and their contents are adopted once it
    returns. A list of Nones is given to it as it is.
    """
    if caches[0] is None:
        return step(caches)

    def run() -> Result:
        private, stand_ins = Guard(), [KVCache.__new__(KVCache) for _ in caches]
        for cache, stand_in in zip(caches, stand_ins, strict=True):
            stand_in._contents, stand_in._guard = cache._contents, private
        result = step(stand_ins)
        for cache in caches:
            cache._guard.is_half_changed = True
        for cache, stand_in in zip(caches, stand_ins, strict=True):
            cache._contents = stand_in._contents
        for cache in caches:
            cache._guard.is_half_changed = False
        return result

    return changing_all(caches, run)


def _allocate(
    sizes: tuple[int, ...], dtype: DType, capacity: int, entries: Sequence[_Entry] = ()
) -> _Contents:
    """Room for `capacity` rows of each entry, in one block, with a copy of any `entries`."""
    batch, heads, dim, value_dim = sizes
    column_bytes = batch * heads * capacity * dtype.itemsize
    key_bytes = -(-column_bytes * dim // ALIGNMENT) * ALIGNMENT
    memory, lengths = aligned_zeros(key_bytes + column_bytes * value_dim), [0] * batch
    keys: Array = np.ndarray((batch, heads, capacity, dim), dtype, memory.data)
    values: Array = np.ndarray((batch, heads, capacity, value_dim), dtype, memory.data, key_bytes)
    for b, (k, v) in enumerate(entries):
        lengths[b] = length = k.shape[1]
        keys[b, :, :length], values[b, :, :length] = k, v
    return _Contents(memory, keys, values, lengths, max(lengths, default=0))


def _counts(lengths: object, limits: list[int], source: str) -> list[int]:
    """A `lengths` argument as a row count for each entry, from 0 to that entry's limit."""
    array = checks.integers("lengths", lengths)
    if array.ndim:
        checks.expect_shape("lengths", array, (len(limits),), "one per batch entry")
    counts: list[int] = array.tolist() if array.ndim else [int(array)] * len(limits)
    for b, (count, limit) in enumerate(zip(counts, limits, strict=True)):
        if not 0 <= count <= limit:
            raise ValueError(
                f"lengths[{b}] must be from 0 to the {limit} rows {source}, got {count}"
            )
    return counts
