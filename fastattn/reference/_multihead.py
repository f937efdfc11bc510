"""Paddle's multi-head attention. Arrays are (batch, length, heads * dim)."""

from typing import Any

import numpy as np

from fastattn.reference._attention import attention, attention_backward
from fastattn.reference._softmax import _Array


def _projected_heads(inputs: list[_Array], num_heads: int, projections: Any) -> list[_Array]:
    if projections is not None:
        inputs = [x @ weight + bias for x, (weight, bias) in zip(inputs, projections, strict=True)]
    return [np.stack(np.split(x, num_heads, axis=2), axis=1) for x in inputs]


def _joined_heads(x: _Array) -> _Array:
    return np.concatenate(list(x.swapaxes(0, 1)), axis=2)


def multi_head_attention(
    queries: _Array, keys: _Array, values: _Array, num_heads: int = 1, *, projections: Any = None
) -> _Array:
    """Project each input, cut its columns into heads, attend, and join the heads."""
    heads = _projected_heads([queries, keys, values], num_heads, projections)
    return _joined_heads(attention(*heads))


def multi_head_attention_backward(
    grad: _Array,
    queries: _Array,
    keys: _Array,
    values: _Array,
    num_heads: int = 1,
    *,
    projections: Any = None,
) -> tuple[Any, ...]:
    """Gradients for the three inputs, then for the (weight, bias) pairs if there are any."""
    inputs = [queries, keys, values]
    (grad,) = _projected_heads([grad], num_heads, None)
    heads = _projected_heads(inputs, num_heads, projections)
    dys = [_joined_heads(dy) for dy in attention_backward(grad, *heads)]
    if projections is None:
        return *dys, None
    dinputs = [dy @ weight.T for dy, (weight, _) in zip(dys, projections, strict=True)]
    dweights = [np.einsum("bli,blo->io", x, dy) for x, dy in zip(inputs, dys, strict=True)]
    return *dinputs, tuple(zip(dweights, (dy.sum((0, 1)) for dy in dys), strict=True))
