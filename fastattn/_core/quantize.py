"""The `quantize` argument. A call may use more exact arithmetic than this option asks for."""

from typing import Literal, TypeAlias

import numpy as np

from fastattn._core.checks import FLOAT32, DType
from fastattn._kernels import has_tiles

Quantize: TypeAlias = Literal["int16", "int8"] | None

INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)


def checked_quantize(value: Quantize) -> Quantize:
    if not isinstance(value, str | None) or value not in (None, "int16", "int8"):
        raise ValueError(f"quantize must be None, 'int16' or 'int8', got {value!r}")
    return value


def arithmetic_for(quantize: Quantize) -> DType:
    """The narrowest type that `quantize` permits, and in which this CPU beats float32."""
    if quantize == "int8" and has_tiles(INT8):
        return INT8
    return INT16 if quantize and has_tiles(INT16) else FLOAT32
