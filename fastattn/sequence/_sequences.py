"""Paddle's softmax over ragged sequences, whose rows lie along axis 0.

The sequences are given by exactly one of `lengths` and `offsets`, if they lie end to end, and
`index`, which names each row's sequence. A list of lists is a nested LoD, of which the last level
is used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels, cuda
from fastattn._core import checks, splits
from fastattn._core.checks import Array, DType
from fastattn._core.output import Output
from fastattn.sequence._grouping import Grouping, check_index, is_indexed


def sequence_softmax(
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    index: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Softmax down the rows of each sequence, apart for each trailing column.

    A sequence that is all -inf gives zeros. `out` may be `x`. With `index`, the input is copied in
    sorted order, and large index values cost no extra memory.

    On a GPU, reads are coalesced only if x has one column. Each call also groups its sequences by
    length on the host, which is slow for millions of them.
    """
    x = _rows("x", x, gpu=True)
    if cuda.holds_any(x):
        return cuda.operators.sequence("softmax", _gpu_split(x, lengths, offsets, index), out, x=x)
    return _row_for_row(_kernels.sequence_softmax, [x], lengths, offsets, index, out)


def sequence_softmax_backward(
    grad: ArrayLike,
    y: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    index: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """Return dx = y * (grad - sum(grad * y)) for each sequence, where y is the softmax."""
    grad, y = _rows("grad", grad, gpu=True), _rows("y", y, gpu=True)
    checks.expect_shape("grad", grad, y.shape, "that of y")
    if cuda.holds_any(grad, y):
        return cuda.operators.sequence(
            "gradient", _gpu_split(y, lengths, offsets, index), out, grad=grad, y=y
        )
    return _row_for_row(_kernels.sequence_softmax_backward, [grad, y], lengths, offsets, index, out)


def _gpu_split(x: Array, lengths: object, offsets: object, index: object) -> _kernels.Split:
    if index is not None:
        raise TypeError("index is for arrays on the host: on a GPU, sort the rows and give lengths")
    on_host = cuda.operators.on_host
    return splits.split_rows(len(x), on_host("lengths", lengths), on_host("offsets", offsets))


def _rows(name: str, value: ArrayLike, gpu: bool = False) -> Array:
    array = checks.floats(name, value, gpu)
    if not array.ndim:
        raise checks.wrong_shape(name, array, "(rows, ...)")
    return array


def _row_for_row(
    kernel: Callable[..., None],
    inputs: Sequence[Array],
    lengths: object,
    offsets: object,
    index: object,
    out: Array | None,
) -> Array:
    """Run an operator whose result has the shape of its inputs, and may be one of them."""
    shape, dtype = inputs[0].shape, checks.result_type(*inputs)
    inputs = [_readable(x, checks.compute_type(dtype)) for x in inputs]
    if is_indexed(lengths, offsets, index):
        grouping = Grouping(*check_index(shape[0], index, None), keeps_empty=False)
        result = Output(out, shape, dtype, dense=True)
        inputs = [grouping.sort(x) for x in inputs]
        _apply(kernel, grouping.split, *inputs, inputs[0])
        grouping.unsort(inputs[0], result.buffer)
    else:
        split = splits.split_rows(shape[0], lengths, offsets)
        result = Output(out, shape, dtype, inputs, in_place=True, dense=_is_narrow(shape))
        _apply(kernel, split, *inputs, result.buffer)
    return result.finish()


def _apply(kernel: Callable[..., None], split: _kernels.Split, *arrays: Array) -> None:
    shape = arrays[0].shape
    if len(shape) <= 2 or all(x[:1].flags.c_contiguous for x in arrays):
        kernel(split, *map(checks.as_matrix, arrays))
    else:
        for index in np.ndindex(shape[1:-1]):
            kernel(split, *[x[(slice(None), *index)] for x in arrays])


def _is_narrow(shape: tuple[int, ...]) -> bool:
    """A last axis of 1 is contiguous whatever its stride, so the others must be."""
    return shape[-1] == 1


def _readable(array: Array, dtype: DType) -> Array:
    array = checks.readable(array, dtype)
    return np.ascontiguousarray(array) if _is_narrow(array.shape) else array
