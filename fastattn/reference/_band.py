"""Kaldi's band operators and layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn.reference._softmax import _Array, _softmax, _softmax_backward

if TYPE_CHECKING:
    from fastattn import RestrictedAttention


# Band operators. Arrays are (rows, ..., dim), and tap j of row i is row i + j * shift.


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
    scale = key_dim**-0.5 if scale is None else scale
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
    scale = key_dim**-0.5 if scale is None else scale
    shift = _shift(len(queries), len(keys), taps)
    dweights = attention_dot_products(grad[..., :value_dim], values, taps)
    if grad.shape[-1] > value_dim:
        dweights = dweights + grad[..., value_dim:]
    dlogits = _softmax_backward(dweights, weights, -1)
    dq = np.concatenate([apply_scales_to_output(keys, dlogits, alpha=scale), dlogits], axis=-1)
    dk = apply_scales_to_input(queries[..., :key_dim], dlogits, shift, alpha=scale)
    dv = apply_scales_to_input(grad[..., :value_dim], weights, shift)
    return dq, dk, dv


# The layer. A frame is its heads side by side, each as [key | value | query | bias].


def _margins(layer: RestrictedAttention, edges: str) -> tuple[int, int]:
    """How many frames the edge rule adds before and after the input."""
    step = 0 if edges == "valid" else layer.dilation
    return layer.left * step, layer.right * step


def _extend(layer: RestrictedAttention, x: _Array, edges: str) -> _Array:
    margins = [_margins(layer, edges)] + [(0, 0)] * (x.ndim - 1)
    return np.pad(x, margins, "edge") if edges == "repeat" else np.pad(x, margins)


def _output_rows(layer: RestrictedAttention, time: int, edges: str) -> int:
    span = (layer.left + layer.right) * layer.dilation
    return max(0, time - span) if edges == "valid" else time


def _split_heads(layer: RestrictedAttention, x: _Array) -> _Array:
    return x.reshape(*x.shape[:-1], layer.num_heads, x.shape[-1] // layer.num_heads)


def _unpack(layer: RestrictedAttention, frames: _Array) -> tuple[_Array, _Array, _Array]:
    """Views of the queries, keys and values. Only frames with full context have a query."""
    cuts = [layer.key_dim, layer.key_dim + layer.value_dim]
    keys, values, queries = np.split(_split_heads(layer, frames), cuts, axis=-1)
    stop = len(frames) - layer.right * layer.dilation
    return queries[layer.left * layer.dilation : stop], keys, values


def _entries(x: _Array, lengths: ArrayLike | None) -> list[tuple[Any, int]]:
    """The batch index and the length of each part of `x` that has edges of its own."""
    if lengths is None:
        return [(..., len(x))]
    return [(b if x.ndim == 3 else ..., int(n)) for b, n in enumerate(np.ravel(lengths))]


def restricted_attention_layer(
    layer: RestrictedAttention,
    x: _Array,
    *,
    edges: str = "repeat",
    lengths: ArrayLike | None = None,
) -> _Array:
    """What `layer(x)` gives: extend each entry by the edge rule, then attend."""
    y = np.zeros((_output_rows(layer, len(x), edges), *x.shape[1:-1], layer.output_dim), x.dtype)
    for b, length in _entries(x, lengths):
        if rows := _output_rows(layer, length, edges):
            operands = _unpack(layer, _extend(layer, x[:length, b], edges))
            output, _ = restricted_attention(
                *operands, scale=layer.scale, output_context=layer.output_context
            )
            y[:rows, b] = output.reshape(y[:rows, b].shape)
    return y


def restricted_attention_layer_backward(
    layer: RestrictedAttention,
    grad: _Array,
    x: _Array,
    *,
    edges: str = "repeat",
    lengths: ArrayLike | None = None,
) -> _Array:
    """What `layer.backward(grad, x)` gives. A repeated frame collects its copies' gradients."""
    dx = np.zeros(x.shape, np.result_type(grad, x))
    before, _ = _margins(layer, edges)
    for b, length in _entries(x, lengths):
        if rows := _output_rows(layer, length, edges):
            frames = _extend(layer, x[:length, b], edges)
            operands = _unpack(layer, frames)
            _, weights = restricted_attention(*operands, scale=layer.scale)
            parts = restricted_attention_backward(
                _split_heads(layer, grad[:rows, b]), *operands, weights, scale=layer.scale
            )
            dframes = np.zeros(frames.shape, dx.dtype)
            for view, part in zip(_unpack(layer, dframes), parts, strict=True):
                view[...] = part
            dx[:length, b] = dframes[before : before + length]
            if edges == "repeat":
                dx[0, b] += dframes[:before].sum(0)
                dx[length - 1, b] += dframes[before + length :].sum(0)
    return dx
