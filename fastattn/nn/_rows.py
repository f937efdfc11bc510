"""Activations as the kernels take them: float32 matrices with a row per token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.output import Output, narrowed


def is_plain(value: object) -> TypeGuard[Array]:
    """Whether this is a dense, aligned, writeable float32 array, which kernels take as it is."""
    return type(value) is np.ndarray and value.dtype is FLOAT32 and value.flags.carray


def activations(name: str, value: ArrayLike, width: int) -> Array:
    """An argument of shape (..., width), in float32."""
    array = checks.floats(name, value)
    if array.shape[-1:] != (width,):
        raise ValueError(f"{name} must have a last axis of {width}, got shape {array.shape}")
    return checks.readable(narrowed(array, FLOAT32) if array.itemsize > 4 else array, FLOAT32)


def as_rows(array: Array) -> Array:
    """Merge the leading axes."""
    return array.reshape(-1, array.shape[-1])


def write_rows(
    kernel: Callable[[Array], object],
    out: Array | None,
    shape: tuple[int, ...],
    inputs: Sequence[Array],
    *,
    in_place: bool = False,
) -> Array:
    """Have `kernel` fill the rows of a result of any rank."""
    result = Output(out, shape, FLOAT32, inputs, in_place=in_place, dense=len(shape) > 2)
    kernel(as_rows(result.buffer))
    return result.finish()
