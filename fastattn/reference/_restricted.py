"""Kaldi's layer. A frame is its heads side by side, each as [key | value | query | bias]."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastattn.reference._band import restricted_attention, restricted_attention_backward
from fastattn.reference._softmax import _Array


@dataclass(frozen=True, match_args=False)  # so that the members are read-only
class _Layer(Protocol):
    """The settings of a `RestrictedAttention`."""

    num_heads: int
    key_dim: int
    value_dim: int
    left: int
    right: int
    dilation: int
    scale: float
    output_context: bool

    @property
    def output_dim(self) -> int: ...


def _margins(layer: _Layer, edges: str) -> tuple[int, int]:
    """How many frames the edge rule adds before and after the input."""
    step = 0 if edges == "valid" else layer.dilation
    return layer.left * step, layer.right * step


def _extend(layer: _Layer, x: _Array, edges: str) -> _Array:
    margins = [_margins(layer, edges)] + [(0, 0)] * (x.ndim - 1)
    return np.pad(x, margins, "edge") if edges == "repeat" else np.pad(x, margins)


def _output_rows(layer: _Layer, time: int, edges: str) -> int:
    span = (layer.left + layer.right) * layer.dilation
    return max(0, time - span) if edges == "valid" else time


def _split_heads(layer: _Layer, x: _Array) -> _Array:
    return x.reshape(*x.shape[:-1], layer.num_heads, x.shape[-1] // layer.num_heads)


def _unpack(layer: _Layer, frames: _Array) -> tuple[_Array, _Array, _Array]:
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


def _is_packed(x: _Array, lengths: Any) -> bool:
    return x.ndim == 2 and np.size(lengths) > 1


def _utterances(x: _Array, lengths: Any) -> list[_Array]:
    return np.split(x, np.cumsum(lengths, dtype=int)[:-1])


def restricted_attention_layer(
    layer: _Layer, x: _Array, *, edges: str = "repeat", lengths: ArrayLike | None = None
) -> _Array:
    """What `layer(x)` gives: extend each entry by the edge rule, then attend."""
    if _is_packed(x, lengths):
        alone = _utterances(x, lengths)
        return np.concatenate([restricted_attention_layer(layer, u, edges=edges) for u in alone])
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
    layer: _Layer,
    grad: _Array,
    x: _Array,
    *,
    edges: str = "repeat",
    lengths: ArrayLike | None = None,
) -> _Array:
    """What `layer.backward(grad, x)` gives. A repeated frame collects its copies' gradients."""
    if _is_packed(x, lengths):
        alone = _utterances(x, lengths)
        grads = _utterances(grad, [_output_rows(layer, len(u), edges) for u in alone])
        pairs = zip(grads, alone, strict=True)
        return np.concatenate(
            [restricted_attention_layer_backward(layer, *pair, edges=edges) for pair in pairs]
        )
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
