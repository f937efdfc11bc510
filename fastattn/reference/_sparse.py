"""Attention over lists of keys: for each query, dense attention on a copy of its own keys."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastattn.reference._attention import (
    _heads_first,
    _per_query_head,
    attention,
    attention_backward,
    attention_weights,
)
from fastattn.reference._sequence import _lists
from fastattn.reference._softmax import _Array, _softmax_backward


def _each_query(
    q: _Array, k: _Array, rows: Any, bias: Any = None, scale: float | None = None, **split: Any
) -> Iterator[tuple[Any, _Array, Any, dict[str, Any]]]:
    """Its row as a slice, its edges, the keys that they name, and the dense call's options."""
    named, lists = _lists(rows, len(k), count=len(q), **split)
    bias = np.zeros((), q.dtype) if bias is None else bias
    bias = np.broadcast_to(bias, (*np.shape(rows), q.shape[1])).reshape(len(named), q.shape[1])
    for i, edges in enumerate(lists):
        yield slice(i, i + 1), edges, named[edges], {"bias": bias[edges].T[:, None], "scale": scale}


def sparse_attention(
    q: _Array, k: _Array, v: _Array, rows: Any, *, return_lse: bool = False, **options: Any
) -> Any:
    """output[i] = softmax(scale * q[i] . k[rows[e]] + bias[e]) @ v[rows[e]], over i's edges e."""
    output = np.empty((*q.shape[:2], v.shape[2]), np.result_type(q, k, v))
    lse = np.empty(q.shape[:2], output.dtype)
    for query, _, keys, dense in _each_query(q, k, rows, **options):
        parts = attention(
            *_heads_first(query, q), *_heads_first(keys, k, v), return_lse=True, **dense
        )
        output[query], lse[query] = (part.swapaxes(0, 1) for part in parts)
    return (output, lse) if return_lse else output


def sparse_attention_backward(
    grad: _Array, q: _Array, k: _Array, v: _Array, rows: Any, **options: Any
) -> tuple[_Array, _Array, _Array, _Array | None]:
    """Gradients for q, k, v and the bias, if there is one."""
    dq, dk, dv = (np.zeros(x.shape, np.result_type(grad, q, k, v)) for x in (q, k, v))
    dlogits = np.zeros((np.size(rows), q.shape[1]), dq.dtype)
    for query, edges, keys, dense in _each_query(q, k, rows, **options):
        dy, *operands = _heads_first(query, grad, q) + _heads_first(keys, k, v)
        parts = [x.swapaxes(0, 1) for x in attention_backward(dy, *operands, **dense)]
        dq[query] = parts[0]
        np.add.at(dk, keys, parts[1])
        np.add.at(dv, keys, parts[2])
        weights, is_visible = attention_weights(*operands[:2], **dense), dense["bias"] != -np.inf
        dweights = np.where(is_visible, dy @ _per_query_head(operands[2], dy).swapaxes(1, 2), 0)
        dlogits[edges] = np.where(is_visible, _softmax_backward(dweights, weights, -1), 0)[:, 0].T
    if (bias := options.get("bias")) is None:
        return dq, dk, dv, None
    dbias = np.zeros(np.shape(bias), dq.dtype)
    places = np.arange(dbias.size).reshape(dbias.shape)
    np.add.at(
        dbias.reshape(-1),
        np.broadcast_to(places, (*np.shape(rows), q.shape[1])).ravel(),
        dlogits.ravel(),
    )
    return dq, dk, dv, dbias
