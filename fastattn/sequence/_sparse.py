"""Attention in which each query has a list of keys: dot products, a sequence softmax, and a sum."""

from __future__ import annotations

from typing import Annotated, Literal, TypedDict, overload

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.options import Option, Options, Unpack, checked, documents
from fastattn._core.output import Output, gradient_outputs, narrowed, narrowed_but_finite
from fastattn.sequence._lists import Lists, stored


class SparseOptions(TypedDict, total=False):
    lengths: Annotated[ArrayLike | None, Option("How many edges each query has.")]
    offsets: Annotated[ArrayLike | None, Option("Or where each one's start, and the last's end.")]
    index: Annotated[ArrayLike | None, Option("Or the query of each edge, in any order.")]
    bias: Annotated[
        ArrayLike | None,
        Option("(edges, heads), or broadcast to (*table, heads). -inf hides a key.", checks.floats),
    ]
    scale: Annotated[float | None, Option("By default 1 / sqrt(dim).", checks.finite)]


@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rows: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    out: Array | None = None,
    **options: Unpack[SparseOptions],
) -> Array: ...
@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rows: ArrayLike,
    *,
    return_lse: Literal[True],
    out: Array | None = None,
    **options: Unpack[SparseOptions],
) -> tuple[Array, Array]: ...
@overload
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rows: ArrayLike,
    *,
    return_lse: bool,
    out: Array | None = None,
    **options: Unpack[SparseOptions],
) -> Array | tuple[Array, Array]: ...
@documents(SparseOptions)
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rows: ArrayLike,
    *,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[SparseOptions],
) -> Array | tuple[Array, Array]:
    """Attend from each query to its own list of keys. Arrays are (tokens, heads, dim).

    `rows` names the row of k and v for each edge. With two axes it is a table with a line for each
    query, where -1 is no key. A row that is listed twice counts twice, and an empty list gives 0.
    """
    p = _Problem(q, k, v, rows, checked(options, SparseOptions))
    has_lse = checks.flag("return_lse", return_lse)
    result = Output(out, p.output_shape, p.dtype, p.inputs, dense=True)
    lse = np.empty(p.q.shape[:2], p.compute) if has_lse else None
    p.lists.sum(p.v, p.weights(lse), result.buffer, p.hidden)
    return result.finish() if lse is None else (result.finish(), lse)


@documents(SparseOptions)
def sparse_attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    rows: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    out: tuple[Array, Array, Array] | None = None,
    **options: Unpack[SparseOptions],
) -> tuple[Array, Array, Array, Array | None]:
    """Return (dq, dk, dv, dbias), given the gradient of the output of `sparse_attention`.

    The other arguments are that call's, and its results. `out` takes the first three gradients.
    dbias has the shape of the bias, or is None without one.
    """
    grad, given = checks.floats("grad", grad), checked(options, SparseOptions)
    p = _Problem(q, k, v, rows, given, grad)
    checks.expect_shape("grad", grad, p.output_shape, "the output's")
    checks.expect_shape("output", checks.floats("output", output), grad.shape, "as it was returned")
    checks.expect_shape("lse", checks.floats("lse", lse), grad.shape[:2], "one per query and head")
    grad = stored(checks.readable(grad, p.compute), p.compute)
    dq, dk, dv = gradient_outputs(out, (p.q, p.k, p.v), p.dtype, [grad, *p.inputs], dense=True)

    # The softmax is done again. exp(logit - lse) would be no cheaper, and wrong under a huge bias.
    weights, dlogits = p.weights(None), p.lists.products(grad, p.v, 1.0)
    if p.hidden is not None:
        dlogits[p.hidden] = 0
    _kernels.sequence_softmax_backward(p.lists.split, dlogits, weights, dlogits)
    if p.hidden is not None:
        dlogits[p.hidden] = 0  # which a visible NaN in the same list has reached
    with np.errstate(all="ignore"):
        ddots = dlogits * p.compute.type(p.scale)
        p.lists.sum(p.k, ddots, dq.buffer, p.hidden)
        by_key = p.lists.transposed(len(p.k))
        hidden = None if p.hidden is None else by_key.arrange(p.hidden)
        _sum_over_groups(by_key, p.q, by_key.arrange(ddots), hidden, dk.buffer)
        _sum_over_groups(by_key, grad, by_key.arrange(weights), hidden, dv.buffer)
        dbias = None
        if "bias" in given:
            bias = given["bias"]  # whose sum over every query could overflow 16 bits
            dtype = p.dtype if checks.result_type(bias) == p.dtype else p.compute
            dbias = narrowed(_unbroadcast(p.lists.restore(dlogits), bias.shape), dtype)
    return dq.finish(), dk.finish(), dv.finish(), dbias


class _Problem:
    """Checked operands. `bias` and `hidden` are None, or (edges, heads) in list order."""

    def __init__(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, rows: object, options: Options, *grad: Array
    ) -> None:
        q, k, v = checks.packed("q", q), checks.packed("k", k), checks.packed("v", v)
        checks.expect_shape("k", k, (*k.shape[:2], q.shape[2]), "the dim of q")
        checks.expect_shape("v", v, (*k.shape[:2], v.shape[2]), "one per key")
        checks.expect_groups(q.shape[1], k.shape[1])
        self.dtype = checks.result_type(q, k, v, *grad)
        self.compute = compute = checks.compute_type(self.dtype)
        self.scale = checks.key_scale(options.get("scale"), q.shape[2])
        checks.expect_scale_to_fit(self.scale, compute)
        split = {name: options.get(name) for name in ("lengths", "offsets", "index")}
        self.lists = Lists(checks.as_array("rows", rows), len(k), **split, queries=len(q))
        if self.lists.count != len(q):
            name = next((name for name, x in split.items() if x is not None), "rows")
            raise ValueError(
                f"{name} must make a list for each of the {len(q)} queries, got {self.lists.count}"
            )
        self.q, self.k, self.v = (stored(x, compute) for x in (checks.readable(q, compute), k, v))
        self.inputs = [self.q, self.k, self.v]
        self.output_shape = (*q.shape[:2], v.shape[2])
        self.bias = self.hidden = None
        if "bias" in options:
            self.bias = self._arranged(options["bias"])
            self.hidden = hidden if (hidden := self.bias == -np.inf).any() else None

    def _arranged(self, bias: Array) -> Array:
        full = (*self.lists.shape, self.q.shape[1])
        sizes = zip(bias.shape[::-1], full[::-1], strict=False)
        has_axes = bias.ndim == len(full) or bias.ndim < len(full) == 3
        if not has_axes or any(size not in (1, needed) for size, needed in sizes):
            raise checks.wrong_shape("bias", bias, f"{full}, with any axis of size 1")
        bias = narrowed_but_finite(np.atleast_1d(bias), self.compute)
        return self.lists.arrange(np.broadcast_to(checks.readable(bias, self.compute), full))

    def weights(self, lse: Array | None) -> Array:
        """The softmax of the logits, as (edges, heads)."""
        logits = self.lists.products(self.q, self.k, self.scale, self.bias)
        _kernels.sequence_softmax(self.lists.split, logits, logits, lse)
        return logits


def _sum_over_groups(
    lists: Lists, x: Array, weights: Array, hidden: Array | None, out: Array
) -> None:
    """`Lists.sum` into key heads, each of which serves a group of x's heads."""
    (keys, key_heads, dim), heads = out.shape, x.shape[1]
    sums = out if heads == key_heads else np.empty((keys, heads, dim), out.dtype)
    lists.sum(x, weights, sums, hidden)
    if sums is not out:
        sums.reshape(keys, key_heads, heads // key_heads, dim).sum(axis=2, out=out)


def _unbroadcast(grad: Array, shape: tuple[int, ...]) -> Array:
    """A new array: the sums, in float64, over the axes along which `shape` was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != grad.shape[axis])
    sums: Array = grad.sum(axes, np.float64, keepdims=True) if axes else grad.copy()
    return sums.reshape(shape)
