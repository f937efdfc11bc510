"""How caches store their rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._core.quantize import INT8

ALIGNMENT = 64  # bytes: a cache line, and the widest vector
_BYTE_GROUP, _BYTE_GROUP_SIZE, _LINK_SIZE = 32, 36, 4  # as in csrc/fused/stored.h
# By type code. float16 rounds its limit to infinity. int8 subtracts keys, which must not overflow.
_TOO_LARGE = {"e": 65520.0, "b": 1e38}


def stored_type(dtype: Any, *, or_int8: bool = False) -> DType:
    """The `dtype` argument, in native byte order."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        try:
            from ml_dtypes import bfloat16
        except ImportError as error:
            raise TypeError("dtype bfloat16 needs ml_dtypes: pip install ml_dtypes") from error
        dtype = bfloat16
    message = (
        f"dtype must be {'int8, ' * or_int8}float16, bfloat16, float32 or float64, got {dtype!r}"
    )
    try:
        stored: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(message) from None
    # NumPy reads None as float64.
    if dtype is None or not (checks.is_float(stored) or (or_int8 and stored == INT8)):
        raise TypeError(message)
    return stored if stored.isnative else stored.newbyteorder()


def refuse_overflow(name: str, rows: Array, stored: DType) -> None:
    """A cache must not turn a finite key or value into infinity."""
    if stored.char not in _TOO_LARGE or rows.dtype.char == "e" or not rows.size:
        return
    sizes, limit = np.abs(rows, dtype=checks.compute_type(rows.dtype)), _TOO_LARGE[stored.char]
    largest = sizes.item(sizes.argmax())  # or any NaN; on a few rows, far quicker than `max`
    if not largest < limit and np.isfinite(sizes[sizes >= limit]).any():
        raise ValueError(
            f"{name} must be under {limit:g} in size for a cache of {stored.name}; "
            "store bfloat16 or float32"
        )


def aligned_zeros(size: int) -> Array:
    """That many bytes, which start at a multiple of ALIGNMENT."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


class Pages:
    """Room for keys or for values. The kernels take `rows`, (pages, heads, page size, dim).

    In int8, `memory` has more than `rows` shows: each row has its scales. A page of keys also
    starts with a row for its centre, and each key ends with a link to that.
    """

    def __init__(
        self, count: int, heads: int, size: int, dim: int, dtype: DType, *, are_keys: bool
    ) -> None:
        self._are_keys, centres = are_keys, int(are_keys and dtype == INT8)
        width = -(-dim // _BYTE_GROUP) * _BYTE_GROUP_SIZE if dtype == INT8 else dim
        page = heads, centres + size, width + centres * _LINK_SIZE
        self.page_bytes = math.prod(page) * dtype.itemsize
        self.memory = aligned_zeros(count * self.page_bytes).view(dtype).reshape(count, *page)
        self.rows = self.memory[:, :, centres:, :dim]

    def grown(self, count: int) -> Pages:
        _, heads, size, dim = self.rows.shape
        pages = Pages(count, heads, size, dim, self.rows.dtype, are_keys=self._are_keys)
        pages.memory[: len(self.memory)] = self.memory
        return pages

    def saved(self, pages: Array, filled: Array) -> Array:
        """A copy of those pages, with zeros after the `filled` slots of each."""
        copy, size = self.memory[pages], self.rows.shape[2]
        copy[:, :, -size:].swapaxes(1, 2)[np.arange(size) >= filled[:, None]] = 0
        return copy

    def restore(self, pages: Array, saved: Array) -> None:
        """Fill pages that are still zero. Format 1 has no centres or links, so those stay zero."""
        self.memory[pages, :, -saved.shape[2] :, : saved.shape[3]] = saved
