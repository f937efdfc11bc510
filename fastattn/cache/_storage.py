"""How caches store their rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._core.quantize import INT8

ALIGNMENT = 64  # bytes: a cache line, and the widest vector
_BYTE_GROUP, _BYTE_GROUP_SIZE = 32, 36  # as in csrc/core/rows.h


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


class Pages:
    """Room for keys or for values. The kernels take `rows`, (pages, heads, page size, dim).

    A row of int8 also has its scales, and so is longer in `memory` than `rows` shows.
    """

    def __init__(self, count: int, heads: int, size: int, dim: int, dtype: DType) -> None:
        width = -(-dim // _BYTE_GROUP) * _BYTE_GROUP_SIZE if dtype == INT8 else dim
        self.page_bytes = heads * size * width * dtype.itemsize
        block = np.zeros(count * self.page_bytes + ALIGNMENT, np.uint8)
        start = -block.ctypes.data % ALIGNMENT
        self.memory: Array = np.ndarray((count, heads, size, width), dtype, block.data, start)
        self.rows = self.memory[..., :dim]

    def grown(self, count: int) -> Pages:
        _, heads, size, dim = self.rows.shape
        pages = Pages(count, heads, size, dim, self.rows.dtype)
        pages.memory[: len(self.memory)] = self.memory
        return pages
