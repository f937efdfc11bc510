"""Sums down sequences, of rows that may be named and weighted."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._core.output import Output, narrowed
from fastattn.sequence._lists import Lists, stored


def sequence_sum(
    x: ArrayLike,
    *,
    rows: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    index: ArrayLike | None = None,
    count: int | None = None,
    out: Array | None = None,
) -> Array:
    """Add weights[e] * x[rows[e]] over the edges e of each sequence. An empty one gives zeros.

    Args:
        rows: The row of x for each edge, by default row e. Or a table with a line for each sum,
            where -1 is no edge, in place of `lengths`, `offsets` or `index`.
        weights: One for each edge, or also for x's next axes, as in (edges, heads). By default 1.
        count: How many sums there are with `index`, by default the largest index plus one.
    """
    if count is not None and index is None:
        raise ValueError(f"count needs index, since nothing else leaves it open, got {count}")
    x, weights, dtype = _operands(x, weights)
    lists = Lists(rows, len(x), lengths=lengths, offsets=offsets, index=index, count=count)
    shape, inputs = (lists.count, *x.shape[1:]), [x] if weights is None else [x, weights]
    _expect_weights(weights, lists, x)
    result = Output(out, shape, dtype, inputs, dense=len(shape) > 2)
    if result.buffer.size:
        _sum(lists, x, None if weights is None else lists.arrange(weights), result.buffer)
    return result.finish()


def sequence_sum_backward(
    grad: ArrayLike,
    x: ArrayLike,
    *,
    rows: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    fixed_weights: bool = False,
    **split: Any,
) -> tuple[Array, Array | None]:
    """The gradients for x and any weights that are not fixed, given that of a checked call."""
    x, weights, dtype = _operands(x, weights)
    lists, compute = Lists(rows, len(x), **split), checks.compute_type(dtype)
    grad, dx = np.ascontiguousarray(grad, compute), np.empty(x.shape, compute)
    arranged, by_row = None if weights is None else lists.arrange(weights), lists.transposed(len(x))
    _sum(by_row, grad, None if arranged is None else by_row.arrange(arranged), dx)
    if arranged is None or fixed_weights:
        return narrowed(dx, dtype), None
    heads, dim = _heads_and_dim(x, arranged)
    dots = lists.products(grad.reshape(len(grad), heads, dim), x.reshape(len(x), heads, dim), 1.0)
    return narrowed(dx, dtype), narrowed(lists.restore(dots.reshape(arranged.shape)), dtype)


def _operands(x: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array | None, DType]:
    """As the kernels can read them, and the result's type."""
    x = checks.floats("x", x)
    if not x.ndim:
        raise checks.wrong_shape("x", x, "(rows, ...)")
    weights = None if weights is None else checks.floats("weights", weights)
    dtype = checks.result_type(x, x if weights is None else weights)
    compute = checks.compute_type(dtype)
    if weights is not None and weights.ndim:
        weights = checks.readable(weights, compute)
    return stored(x, compute), weights, dtype


def _expect_weights(weights: Array | None, lists: Lists, x: Array) -> None:
    full = (*lists.shape, *x.shape[1:])
    if weights is not None:
        shape = full[: max(weights.ndim, len(lists.shape))]
        checks.expect_shape("weights", weights, shape, "the edges, and then x's leading axes")


def _heads_and_dim(x: Array, weights: Array | None) -> tuple[int, int]:
    """A row of x as heads, which each have one weight."""
    axes = 1 if weights is None else weights.ndim
    return math.prod(x.shape[1:axes]), math.prod(x.shape[axes:])


def _sum(lists: Lists, x: Array, weights: Array | None, out: Array) -> None:
    heads, dim = _heads_and_dim(x, weights)
    axes = 1 if weights is None else weights.ndim
    if not x[:1].flags.c_contiguous and (x.ndim, axes) != (3, 2):  # reshaping would copy x
        for i in range(x.shape[1]):
            own = weights if weights is None or axes == 1 else weights[:, i]
            _sum(lists, x[:, i], own, out[:, i])
        return
    if weights is not None:
        weights = weights.reshape(len(weights), heads)
    shape = (1, heads) if dim == 1 else (heads, dim)
    lists.sum(x.reshape(len(x), *shape), weights, out.reshape(len(out), *shape))
