"""Kaldi's band operators. Arrays are (rows, ..., dim), and tap j of row i is row i + j * shift."""

import numpy as np

from fastattn.reference._softmax import _Array, _key_scale, _softmax, _softmax_backward


def _shift(rows: int, tap_rows: int, taps: int) -> int:
    return (tap_rows - rows) // (taps - 1)


def _taps(b: _Array, rows: int, taps: int) -> list[_Array]:
    """For each tap, the view of `b` that lines up with the `rows` query rows."""
    shift = _shift(rows, len(b), taps)
    return [b[j * shift : j * shift + rows] for j in range(taps)]


def attention_dot_products(a: _Array, b: _Array, context_dim: int, *, alpha: float = 1.0) -> _Array:
    """c[i, j] = alpha * dot(a[i], b[i + j * shift])."""
    dots = [np.einsum("...d,...d->...", a, tap) for tap in _taps(b, len(a), context_dim)]
    return np.asarray(alpha * np.stack(dots, axis=-1))


def apply_scales_to_output(b: _Array, c: _Array, *, alpha: float = 1.0) -> _Array:
    """a[i] = alpha * sum over j of c[i, j] * b[i + j * shift]."""
    terms = (c[..., j, None] * tap for j, tap in enumerate(_taps(b, len(c), c.shape[-1])))
    return np.asarray(alpha * sum(terms))


def apply_scales_to_input(a: _Array, c: _Array, row_shift: int, *, alpha: float = 1.0) -> _Array:
    """b[i + j * row_shift] += alpha * c[i, j] * a[i], starting from zeros."""
    rows, taps = len(a), c.shape[-1]
    b = np.zeros((rows + (taps - 1) * row_shift, *a.shape[1:]), np.result_type(a, c))
    for j, tap in enumerate(_taps(b, rows, taps)):
        tap[...] += alpha * c[..., j, None] * a
    return b


def restricted_attention(
    queries: _Array,
    keys: _Array,
    values: _Array,
    *,
    scale: float | None = None,
    output_context: bool = False,
) -> tuple[_Array, _Array]:
    """Softmax attention over a band of taps. Each query ends with one bias per tap."""
    key_dim = keys.shape[-1]
    scale = _key_scale(scale, key_dim)
    q, bias = queries[..., :key_dim], queries[..., key_dim:]
    weights = _softmax(attention_dot_products(q, keys, bias.shape[-1], alpha=scale) + bias, -1)
    output = apply_scales_to_output(values, weights)
    return np.concatenate([output, weights], axis=-1) if output_context else output, weights


def restricted_attention_backward(
    grad: _Array,
    queries: _Array,
    keys: _Array,
    values: _Array,
    weights: _Array,
    *,
    scale: float | None = None,
) -> tuple[_Array, _Array, _Array]:
    """Gradients for queries, keys and values. A `grad` wider than the values has context."""
    key_dim, value_dim, taps = keys.shape[-1], values.shape[-1], weights.shape[-1]
    scale = _key_scale(scale, key_dim)
    shift = _shift(len(queries), len(keys), taps)
    dweights = attention_dot_products(grad[..., :value_dim], values, taps)
    if grad.shape[-1] > value_dim:
        dweights = dweights + grad[..., value_dim:]
    dlogits = _softmax_backward(dweights, weights, -1)
    dq = np.concatenate([apply_scales_to_output(keys, dlogits, alpha=scale), dlogits], axis=-1)
    dk = apply_scales_to_input(queries[..., :key_dim], dlogits, shift, alpha=scale)
    dv = apply_scales_to_input(grad[..., :value_dim], weights, shift)
    return dq, dk, dv
