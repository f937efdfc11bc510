"""A cache whose entries each keep their rows side by side, padded to a common capacity."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import INT64, Array, DType
from fastattn._core.output import narrowed
from fastattn._core.pickles import PICKLE_FORMAT, check_format
from fastattn.cache._storage import ALIGNMENT, stored_type


class KVCache:
    """The keys and values of a batch, which grow in place and may differ in length by entry.

    One decoding step is::

        q_offset = cache.append(k, v)
        y = attention(
            q, cache.keys, cache.values, causal=True, q_offset=q_offset, kv_lengths=cache.lengths
        )

    `dtype` is the stored type: float16, bfloat16 (with ml_dtypes), float32 or float64. `capacity`
    reserves that many rows for each entry, and doubles when they run out. A cache serves one
    thread at a time.
    """

    __slots__ = ("_keys", "_lengths", "_longest", "_memory", "_values")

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
        rows = (batch, kv_heads, checks.integer("capacity", capacity, 0))
        self._memory, self._keys, self._values = _allocate(rows, dim, value_dim, stored_type(dtype))
        self._lengths = [0] * batch
        self._longest = 0

    @property
    def keys(self) -> Array:
        """A (batch, kv_heads, longest length, dim) view, good until the next change.

        Rows past an entry's own length mean nothing: hide them with `kv_lengths=cache.lengths`.
        """
        return self._keys[:, :, : self._longest]

    @property
    def values(self) -> Array:
        """A (batch, kv_heads, longest length, value_dim) view, like `keys`."""
        return self._values[:, :, : self._longest]

    @property
    def lengths(self) -> Array:
        """How many rows each entry holds, as a new int64 vector."""
        return np.array(self._lengths, INT64)

    def append(self, k: ArrayLike, v: ArrayLike, *, lengths: ArrayLike | None = None) -> Array:
        """Add (batch, kv_heads, rows, dim) keys and their values, rounded to the stored type.

        Entry b adds its first `lengths[b]` rows, by default all. Returns the lengths before,
        which are the `q_offset` of the matching queries.
        """
        keys, values = checks.floats("k", k), checks.floats("v", v)
        batch, heads, capacity, dim = self._keys.shape
        if keys.ndim != 4:
            raise checks.wrong_shape("k", keys, "(batch, kv_heads, rows, dim)")
        rows = keys.shape[2]
        key_shape = (batch, heads, rows, dim)
        checks.expect_shape("k", keys, key_shape, "the cache's batch, heads and dim")
        value_shape = (batch, heads, rows, self._values.shape[3])
        checks.expect_shape("v", values, value_shape, "the rows of k, and the cache's value_dim")
        before = self._lengths
        added = [rows] * batch if lengths is None else _counts(lengths, [rows] * batch, "given")
        after = [start + count for start, count in zip(before, added, strict=True)]
        longest = max(after, default=0)

        keys, values = self._detached(keys), self._detached(values)
        if longest > capacity:
            self._grow(max(longest, 2 * capacity))
        if lengths is None and before.count(self._longest) == batch > 0:
            self._keys[:, :, self._longest : longest] = keys
            self._values[:, :, self._longest : longest] = values
        else:
            for b, (start, stop) in enumerate(zip(before, after, strict=True)):
                self._keys[b, :, start:stop] = keys[b, :, : stop - start]
                self._values[b, :, start:stop] = values[b, :, : stop - start]
        self._lengths, self._longest = after, longest
        return np.array(before, INT64)

    def truncate(self, lengths: ArrayLike) -> None:
        """Keep the first `lengths[b]` rows of entry b, and the capacity. One int serves for all."""
        self._lengths = _counts(lengths, self._lengths, "held")
        self._longest = max(self._lengths, default=0)

    def _detached(self, rows: Array) -> Array:
        """The rows in the stored type, in memory that writing to the cache cannot change."""
        rows = narrowed(rows, self._keys.dtype)
        return rows.copy() if np.may_share_memory(rows, self._memory) else rows

    def _grow(self, capacity: int) -> None:
        batch, heads, _, dim = self._keys.shape
        memory, keys, values = _allocate(
            (batch, heads, capacity), dim, self._values.shape[3], self._keys.dtype
        )
        for b, length in enumerate(self._lengths):
            keys[b, :, :length] = self._keys[b, :, :length]
            values[b, :, :length] = self._values[b, :, :length]
        self._memory, self._keys, self._values = memory, keys, values

    def __repr__(self) -> str:
        batch, heads, capacity, dim = self._keys.shape
        return (
            f"<KVCache batch={batch} kv_heads={heads} dim={dim} value_dim={self._values.shape[3]} "
            f"dtype={self._keys.dtype.name} capacity={capacity} lengths={self._lengths}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": PICKLE_FORMAT,
            "dims": (self._keys.shape[1], self._keys.shape[3], self._values.shape[3]),
            "dtype": self._keys.dtype.name,
            "entries": [
                (self._keys[b, :, :length], self._values[b, :, :length])
                for b, length in enumerate(self._lengths)
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        heads, dim, value_dim = state["dims"]
        self._lengths = [keys.shape[1] for keys, _ in state["entries"]]
        self._longest = max(self._lengths, default=0)
        self._memory, self._keys, self._values = _allocate(
            (len(self._lengths), heads, self._longest), dim, value_dim, stored_type(state["dtype"])
        )
        for b, (keys, values) in enumerate(state["entries"]):
            self._keys[b, :, : self._lengths[b]] = keys
            self._values[b, :, : self._lengths[b]] = values


def _allocate(
    rows: tuple[int, int, int], dim: int, value_dim: int, dtype: DType
) -> tuple[Array, Array, Array]:
    """One block of zeros, and the aligned key and value arrays within it."""
    column_bytes = rows[0] * rows[1] * rows[2] * dtype.itemsize
    key_bytes = -(-column_bytes * dim // ALIGNMENT) * ALIGNMENT
    memory = np.zeros(ALIGNMENT + key_bytes + column_bytes * value_dim, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    keys: Array = np.ndarray((*rows, dim), dtype, memory.data, start)
    values: Array = np.ndarray((*rows, value_dim), dtype, memory.data, start + key_bytes)
    return memory, keys, values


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
