"""Paddle's operators over ragged sequences, whose rows lie end to end along axis 0.

The sequences are given by exactly one of `lengths` and `offsets`. A list of lists is a nested LoD,
of which the last level is used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _gpu, _kernels
from fastattn._core import checks, splits
from fastattn._core.checks import Array, DType
from fastattn._core.output import Output

__all__ = ["sequence_softmax", "sequence_softmax_backward", "sequence_sum"]


def sequence_softmax(
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Softmax down the rows of each sequence, apart for each trailing column.

    A sequence that is all -inf gives zeros. `out` may be `x`.
    """
    x = _rows("x", x, gpu=True)
    if _gpu.holds_any(x):
        return _gpu.operators.sequence("softmax", _gpu_split(x, lengths, offsets), out, x=x)
    split = splits.split_rows(len(x), lengths, offsets)
    return _apply(_kernels.sequence_softmax, split, [x], x.shape, out, in_place=True)


def sequence_softmax_backward(
    grad: ArrayLike,
    y: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Return dx = y * (grad - sum(grad * y)) for each sequence, where y is the softmax."""
    grad, y = _rows("grad", grad, gpu=True), _rows("y", y, gpu=True)
    checks.expect_shape("grad", grad, y.shape, "that of y")
    if _gpu.holds_any(grad, y):
        return _gpu.operators.sequence(
            "gradient", _gpu_split(y, lengths, offsets), out, grad=grad, y=y
        )
    split = splits.split_rows(len(y), lengths, offsets)
    return _apply(_kernels.sequence_softmax_backward, split, [grad, y], y.shape, out, in_place=True)


def sequence_sum(
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Sum the rows of each sequence. An empty one gives zeros."""
    x = _rows("x", x)
    split = splits.split_rows(len(x), lengths, offsets)
    shape = (split.count, *x.shape[1:])
    return _apply(_kernels.sequence_sum, split, [x], shape, out, in_place=False)


def _gpu_split(x: Array, lengths: object, offsets: object) -> _kernels.Split:
    on_host = _gpu.operators.on_host
    return splits.split_rows(len(x), on_host("lengths", lengths), on_host("offsets", offsets))


def _rows(name: str, value: ArrayLike, gpu: bool = False) -> Array:
    array = checks.floats(name, value, gpu)
    if not array.ndim:
        raise checks.wrong_shape(name, array, "(rows, ...)")
    return array


def _apply(
    kernel: Callable[..., None],
    split: _kernels.Split,
    inputs: Sequence[Array],
    shape: tuple[int, ...],
    out: Array | None,
    *,
    in_place: bool,
) -> Array:
    dtype = checks.result_type(*inputs)
    compute = checks.compute_type(dtype)
    inputs = [_readable(x, compute) for x in inputs]
    result = Output(out, shape, dtype, inputs, in_place=in_place, dense=_is_narrow(shape))
    arrays = [*inputs, result.buffer]
    columns = math.prod(shape[1:])
    if len(shape) <= 2 or all(x[:1].flags.c_contiguous for x in arrays):
        kernel(split, *[x.reshape(len(x), columns) for x in arrays])
    else:
        for index in np.ndindex(shape[1:-1]):
            kernel(split, *[x[(slice(None), *index)] for x in arrays])
    return result.finish()


def _is_narrow(shape: tuple[int, ...]) -> bool:
    """A last axis of 1 is contiguous whatever its stride, so the others must be."""
    return shape[-1] == 1


def _readable(array: Array, dtype: DType) -> Array:
    array = checks.readable(array, dtype)
    return np.ascontiguousarray(array) if _is_narrow(array.shape) else array
