"""A cache does not turn a finite key or value into infinity."""

import numpy as np

from fastattn._core import checks
from fastattn._core.checks import Array, DType

_ROUNDS_TO_INFINITY = 65520.0  # in float16, whose largest number is 65,504


def refuse_overflow(name: str, rows: Array, stored: DType) -> None:
    """Only float16 has a range that activations can pass."""
    if stored.char != "e" or rows.dtype.char == "e":
        return
    sizes = np.abs(rows, dtype=checks.compute_type(rows.dtype))
    is_beyond = sizes >= _ROUNDS_TO_INFINITY
    if np.count_nonzero(is_beyond) and np.isfinite(sizes[is_beyond]).any():
        raise ValueError(
            f"{name} must be at most 65,504 in size for a float16 cache; store bfloat16 or float32"
        )
