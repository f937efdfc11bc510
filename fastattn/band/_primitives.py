"""Kaldi's row-shifted attention: three primitives, and the fused forward and backward passes.

Arrays are (rows, dim), or (rows, heads, dim) for all heads in one pass. Tap j of output row i is
input row i + j * shift, so the input has (taps - 1) * shift more rows than the output.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fastattn import cuda
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.output import Output, gradient_outputs, narrowed
from fastattn._kernels import BandLayout


def attention_dot_products(
    a: ArrayLike, b: ArrayLike, context_dim: int, *, alpha: float = 1.0, out: Array | None = None
) -> Array:
    """Return c, where c[i, j] = alpha * dot(a[i], b[i + j * shift]) for j < context_dim."""
    a, b = _operand("a", a), _operand("b", b)
    taps = checks.integer("context_dim", context_dim, 2)
    checks.expect_shape("b", b, (len(b), *a.shape[1:]), "the heads and dim of a")
    layout = _layout(taps, "a", a, "b", b)
    alpha, shape = checks.real("alpha", alpha), (*a.shape[:-1], taps)
    if cuda.holds_any(a, b):
        return cuda.operators.primitive("dot_products", alpha, shape, out, a=a, b=b)
    dtype, (a, b) = checks.computable(a, b)
    c = Output(out, shape, dtype, (a, b))
    layout.dot_products(alpha, a, b, c.buffer)
    return c.finish()


def apply_scales_to_output(
    b: ArrayLike,
    c: ArrayLike,
    *,
    alpha: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Return a, where a[i] = alpha * sum over j of c[i, j] * b[i + j * shift].

    With `accumulate`, that is added to `out`.
    """
    b, c = _operand("b", b), _operand("c", c)
    checks.expect_shape("b", b, (len(b), *c.shape[1:-1], b.shape[-1]), "the heads of c")
    layout = _layout(_taps_of(c), "c", c, "b", b)
    alpha, shape = checks.real("alpha", alpha), (len(c), *b.shape[1:])
    accumulate = checks.flag("accumulate", accumulate)
    if cuda.holds_any(b, c):
        return cuda.operators.primitive("scales_to_output", alpha, shape, out, accumulate, b=b, c=c)
    dtype, (b, c) = checks.computable(b, c)
    a = Output(out, shape, dtype, (b, c), accumulate=accumulate)
    layout.scales_to_output(alpha, b, c, a.buffer, accumulate)
    return a.finish()


def apply_scales_to_input(
    a: ArrayLike,
    c: ArrayLike,
    row_shift: int,
    *,
    alpha: float = 1.0,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Return b, where b[i + j * row_shift] sums alpha * c[i, j] * a[i] over all i and j.

    With `accumulate`, that is added to `out`.
    """
    a, c = _operand("a", a), _operand("c", c)
    checks.expect_shape("c", c, (*a.shape[:-1], c.shape[-1]), "the rows and heads of a")
    taps, shift = _taps_of(c), checks.integer("row_shift", row_shift, 1)
    alpha = checks.real("alpha", alpha)
    accumulate = checks.flag("accumulate", accumulate)
    shape = (len(a) + (taps - 1) * shift, *a.shape[1:])
    if shape[0] >= 2**62:
        raise ValueError(f"row_shift must give fewer than 2**62 rows, got {shift} for {taps} taps")
    if cuda.holds_any(a, c):
        return cuda.operators.primitive("scales_to_input", alpha, shape, out, accumulate, a=a, c=c)
    dtype, (a, c) = checks.computable(a, c)
    b = Output(out, shape, dtype, (a, c), accumulate=accumulate)
    BandLayout(taps, shift).scales_to_input(alpha, a, c, b.buffer, accumulate)
    return b.finish()


def restricted_attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    *,
    scale: float | None = None,
    output_context: bool = False,
    out: Array | None = None,
    accumulate: bool = False,
) -> tuple[Array, Array]:
    """Attend to a band of keys, and return (output, weights).

    Each query is [q | bias], with one bias per tap:

        weights[i] = softmax over j of (scale * dot(q[i], keys[i + j * shift]) + bias[i, j])
        output[i] = sum over j of weights[i, j] * values[i + j * shift]

    `output_context` appends the weights to the output. `accumulate` adds to the value columns of
    `out`, and still overwrites those appended ones.
    """
    (queries, keys, values), layout, taps = _attention_operands(queries, keys, values)
    scale = checks.key_scale(scale, keys.shape[-1])
    output_context = checks.flag("output_context", output_context)
    accumulate = checks.flag("accumulate", accumulate)
    shape = (*queries.shape[:-1], values.shape[-1] + (taps if output_context else 0))
    if cuda.holds_any(queries, keys, values):
        return cuda.operators.band_forward(queries, keys, values, scale, shape, out, accumulate)
    dtype, inputs = checks.computable(queries, keys, values)
    output = Output(out, shape, dtype, inputs, accumulate=accumulate)
    weights = np.empty((*shape[:-1], taps), inputs[0].dtype)
    layout.forward(scale, inputs[0], inputs[1], inputs[2], output.buffer, weights, accumulate)
    return output.finish(), narrowed(weights, dtype)


def restricted_attention_backward(
    grad: ArrayLike,
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    weights: ArrayLike,
    *,
    scale: float | None = None,
    out: tuple[Array, Array, Array] | None = None,
    accumulate: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the gradients of `restricted_attention` for (queries, keys, values).

    `grad` is the gradient of the output, with or without the context columns, and `weights` is
    what the forward call returned. `accumulate` adds to all three arrays of `out`.
    """
    grad, weights = _operand("grad", grad), _operand("weights", weights)
    (queries, keys, values), layout, taps = _attention_operands(queries, keys, values)
    rows, value_dim = queries.shape[:-1], values.shape[-1]
    checks.expect_shape("weights", weights, (*rows, taps), "one per query and tap")
    if grad.shape != (*rows, value_dim + taps):
        reason = f"the output's, which is {taps} wider with output_context"
        checks.expect_shape("grad", grad, (*rows, value_dim), reason)
    scale = checks.key_scale(scale, keys.shape[-1])
    accumulate = checks.flag("accumulate", accumulate)
    operands = grad, queries, keys, values, weights
    if cuda.holds_any(*operands):
        return cuda.operators.band_backward(operands, scale, out, accumulate)
    dtype, inputs = checks.computable(*operands)
    dq, dk, dv = gradient_outputs(out, inputs[1:4], dtype, inputs, accumulate=accumulate)
    logit_grad = np.empty(weights.shape, inputs[0].dtype) if accumulate else dq.buffer[..., -taps:]
    layout.backward(scale, inputs, logit_grad, (dq.buffer, dk.buffer, dv.buffer), accumulate)
    return dq.finish(), dk.finish(), dv.finish()


def _operand(name: str, value: ArrayLike) -> Array:
    array = checks.floats(name, value, gpu=True)
    if array.ndim not in (2, 3):
        raise checks.wrong_shape(name, array, "(rows, dim) or (rows, heads, dim)")
    return array


def _taps_of(c: Array) -> int:
    if c.shape[-1] < 2:
        raise ValueError(f"c must have a column for each of at least 2 taps, got shape {c.shape}")
    return int(c.shape[-1])


def _layout(taps: int, short_name: str, short: Array, long_name: str, long: Array) -> BandLayout:
    """Infer the shift from how many more rows the input has than the output."""
    shift, remainder = divmod(len(long) - len(short), taps - 1)
    if shift < 1 or remainder:
        raise ValueError(
            f"{long_name} must have the {len(short)} rows of {short_name} plus a positive multiple "
            f"of {taps - 1} (the shift, for each of {taps} taps but the first), got {len(long)}"
        )
    return BandLayout(taps, shift)


def _attention_operands(
    queries: ArrayLike, keys: ArrayLike, values: ArrayLike
) -> tuple[tuple[Array, Array, Array], BandLayout, int]:
    """The three as arrays, the band that their shapes imply, and its number of taps."""
    queries, keys = _operand("queries", queries), _operand("keys", keys)
    values, key_dim = _operand("values", values), keys.shape[-1]
    checks.expect_shape("keys", keys, (len(keys), *queries.shape[1:-1], key_dim), "queries' heads")
    checks.expect_shape("values", values, (*keys.shape[:-1], values.shape[-1]), "one per key")
    taps = queries.shape[-1] - key_dim
    if taps < 2:
        raise ValueError(
            f"queries must have the {key_dim} columns of keys and a bias for each of at least "
            f"2 taps, got {queries.shape[-1]} columns"
        )
    return (queries, keys, values), _layout(taps, "queries", queries, "keys", keys), taps
