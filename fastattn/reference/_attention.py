"""Fused attention. Dense arrays are (..., heads, length, dim), ragged ones (tokens, heads, dim).

The options are those of `_logits`. The backward functions take no `output` or `lse`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn.reference._sequence import _sequences
from fastattn.reference._softmax import _Array, _key_scale, _softmax, _softmax_backward


def _per_query_head(x: _Array, q: _Array) -> _Array:
    """Keys or values, with head h // group at head h."""
    return np.repeat(x, q.shape[-3] // max(x.shape[-3], 1), axis=-3)


def _per_key_head(dx: _Array, x: _Array) -> _Array:
    """The gradient of `_per_query_head`: a sum over each group."""
    group = dx.shape[-3] // max(x.shape[-3], 1)
    return np.asarray(dx.reshape(*x.shape[:-2], group, *x.shape[-2:]).sum(-3))


def _per_entry(value: Any, q: _Array) -> _Array:
    """One number per batch entry, lined up with the scores."""
    numbers = np.asarray(value, np.int64)
    return numbers.reshape(*numbers.shape[: q.ndim - 3], 1, 1, 1)


def _in_window(queries: int, keys: int, offset: _Array, left: Any, right: Any) -> _Array:
    """i + offset - left <= j <= i + offset + right, where None leaves a side open."""
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    exact, far = offset.astype(object), queries + keys  # The bounds may not fit 64 bits.
    first = -far if left is None else np.clip(exact - int(left), -far, far).astype(np.int64)
    last = far if right is None else np.clip(exact + int(right), -far, far).astype(np.int64)
    return np.asarray((first <= ahead) & (ahead <= last))


def _in_chunks(positions: _Array, keys: int, chunk: Any) -> _Array:
    """p // size - left <= j // size <= p // size, where a `left` of None sets no limit."""
    size, left = chunk if isinstance(chunk, (tuple, list)) else (chunk, 0)
    behind = positions // int(size) - np.arange(keys) // int(size)
    return np.asarray((behind >= 0) & (left is None or behind <= left))


def _relative(tables: _Array, distances: _Array, shape: tuple[int, ...]) -> _Array:
    """table[clip(distance, -R, R) + R], with a table for each head or for each query."""
    radius, tables = tables.shape[-1] // 2, tables[:, None] if tables.ndim == 2 else tables
    columns = np.broadcast_to(np.clip(distances, -radius, radius) + radius, shape)
    return np.take_along_axis(np.broadcast_to(tables, (*shape[:-1], 2 * radius + 1)), columns, -1)


def _dots(
    q: _Array, k: _Array, positions: _Array, keys: ArrayLike | None, queries: ArrayLike | None
) -> _Array:
    """q . k + q . keys[d] + k . queries[d], where d = clip(j - p, -R, R) + R."""

    def term(x: _Array, table: ArrayLike, distances: _Array) -> _Array:
        products = x @ np.asarray(table, x.dtype).swapaxes(-1, -2)
        return _relative(products, distances, (*x.shape[:-1], distances.shape[-1]))

    dots: _Array = q @ k.swapaxes(-1, -2)
    if keys is not None:
        dots = dots + term(q, keys, np.arange(k.shape[-2]) - positions)
    if queries is not None:
        distances = np.arange(k.shape[-2])[:, None] - positions.swapaxes(-1, -2)
        dots = dots + term(k, queries, distances).swapaxes(-1, -2)
    return dots


def _with_sink(logits: _Array, sinks: ArrayLike | None) -> _Array:
    """A last column for the sink, which is -inf if there is none."""
    column = np.full((*logits.shape[:-1], 1), -np.inf, logits.dtype)
    if sinks is not None:
        column[...] = np.asarray(sinks)[:, None, None]
    return np.concatenate([logits, column], -1)


def _logits(
    q: _Array,
    k: _Array,
    *,
    mask: _Array | None = None,
    bias: _Array | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    chunk: int | tuple[int, int | None] | None = None,
    alibi_slopes: ArrayLike | None = None,
    relative_bias: ArrayLike | None = None,
    relative_keys: ArrayLike | None = None,
    relative_queries: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
) -> tuple[_Array, _Array, _Array | float]:
    """The logits (-inf where hidden) and the sink's, the visible pairs, and d logit / d (q . k)."""
    queries, keys = q.shape[-2], k.shape[-2]
    valid = _per_entry(keys if kv_lengths is None else kv_lengths, q)
    q_offset = 0 if q_offset is None else q_offset
    offset = valid - queries if isinstance(q_offset, str) else _per_entry(q_offset, q)
    positions = offset + np.arange(queries)[:, None]

    scale = _key_scale(scale, q.shape[-1])
    logits = scale * _dots(q, _per_query_head(k, q), positions, relative_keys, relative_queries)
    slope = scale
    if softcap is not None:
        squashed = np.tanh(logits / softcap)
        logits, slope = softcap * squashed, scale * (1 - squashed**2)

    left, right = window or (None, None)
    visible = _in_window(queries, keys, offset, left, 0 if causal else right)
    visible = visible & (np.arange(keys) < valid)
    if mask is not None:
        visible = visible & mask
    if chunk is not None:
        visible = visible & _in_chunks(positions, keys, chunk)
    if alibi_slopes is not None:
        distances = np.abs(np.arange(keys) - positions).astype(logits.dtype)
        logits = logits - np.asarray(alibi_slopes, logits.dtype)[..., None, None] * distances
    if relative_bias is not None:
        relative_bias = _relative(
            np.asarray(relative_bias), np.arange(keys) - positions, logits.shape
        )
    for term in (relative_bias, bias):
        if term is not None:
            logits, visible = logits + term, visible & ~np.equal(term, -np.inf)
    visible = np.broadcast_to(visible, logits.shape)
    return _with_sink(np.where(visible, logits, -np.inf), sinks), visible, slope


def _weights(logits: _Array) -> _Array:
    """Those of the keys. The sink takes its share, and has no value."""
    return _softmax(logits, -1)[..., :-1]


def _visible_product(weights: _Array, visible: _Array, x: _Array) -> _Array:
    """weights @ x over visible pairs only. Hidden weights are 0, but 0 * NaN is not."""
    finite = np.isfinite(x)
    product: _Array = weights @ np.where(finite, x, 0)
    for j in np.unique(np.nonzero(visible.any(-2) & ~finite.all(-1))[-1]):
        terms = weights[..., j, None] * x[..., j, None, :]
        product += np.where(visible[..., j, None] & ~finite[..., j, None, :], terms, 0)
    return product


def attention_weights(q: _Array, k: _Array, **options: Any) -> _Array:
    """softmax(softcap(scale * q @ k.T) + bias) over the visible keys, and 0 for the others."""
    with np.errstate(all="ignore"):
        logits, visible, _ = _logits(q, k, **options)
        return np.where(visible, _weights(logits), 0)


def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    return_lse: bool = False,
    quantize: str | None = None,
    **options: Any,
) -> Any:
    """weights @ v and, if asked for, log(sum(exp(logits))) of each row.

    `quantize` permits an error and does not define one, so it changes nothing here.
    """
    with np.errstate(all="ignore"):
        logits, visible, _ = _logits(q, k, **options)
        output = _visible_product(_weights(logits), visible, _per_query_head(v, q))
        if not return_lse:
            return output
        peak = logits.max(-1, initial=-np.inf)
        peak = np.where(peak == -np.inf, 0, peak)
        return output, peak + np.log(np.exp(logits - peak[..., None]).sum(-1))


def attention_backward(
    grad: _Array, q: _Array, k: _Array, v: _Array, **options: Any
) -> tuple[_Array, _Array, _Array]:
    """Gradients for q, k and v. A hidden pair adds nothing to any of them."""
    for name in "relative_keys", "relative_queries":
        if options.get(name) is not None:
            raise ValueError(f"{name} must be None, since it has no backward pass")
    with np.errstate(all="ignore"):
        logits, visible, slope = _logits(q, k, **options)
        weights = np.where(visible, _weights(logits), 0)
        dweights = np.where(visible, grad @ _per_query_head(v, q).swapaxes(-1, -2), 0)
        ddots = np.where(visible, slope * _softmax_backward(dweights, weights, -1), 0)
        dq = _visible_product(ddots, visible, _per_query_head(k, q))
        dk = _visible_product(ddots.swapaxes(-1, -2), visible.swapaxes(-1, -2), q)
        dv = _visible_product(weights.swapaxes(-1, -2), visible.swapaxes(-1, -2), grad)
        return dq, _per_key_head(dk, k), _per_key_head(dv, v)


def merge_attention(outputs: Sequence[_Array], lses: Sequence[_Array]) -> tuple[_Array, _Array]:
    """The outputs' mean, weighted by softmax(lses), and log(sum(exp(lses)))."""
    logs, parts = np.stack(lses), np.stack(outputs)
    with np.errstate(all="ignore"):
        terms = np.where(logs[..., None] == -np.inf, 0, _softmax(logs, 0)[..., None] * parts)
        return terms.sum(0), np.logaddexp.reduce(logs, 0)


def _heads_first(rows: slice, *arrays: _Array) -> list[_Array]:
    return [x[rows].swapaxes(0, 1) for x in arrays]


def _each_sequence(
    lengths: Any = None,
    offsets: Any = None,
    kv_lengths: Any = None,
    kv_offsets: Any = None,
    **options: Any,
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Its query rows, its key rows, and the options of the dense call on it."""
    queries = keys = _sequences(lengths, offsets)
    if kv_lengths is not None or kv_offsets is not None:
        keys = _sequences(kv_lengths, kv_offsets)
    for number, rows in enumerate(queries):
        own = {**options, "q_offset": "end"}
        if np.ndim(options.get("alibi_slopes", 0)) == 2:
            own["alibi_slopes"] = options["alibi_slopes"][number]
        if np.ndim(options.get("relative_bias", 0)) == 3:
            (own["relative_bias"],) = _heads_first(rows, np.asarray(options["relative_bias"]))
        yield rows, keys[number], own


def ragged_attention(
    q: _Array, k: _Array, v: _Array, *, return_lse: bool = False, **options: Any
) -> Any:
    """`attention` within each sequence, its last query level with its last key."""
    output = np.empty((*q.shape[:2], v.shape[2]), np.result_type(q, k, v))
    lse = np.empty(q.shape[:2], output.dtype)
    for rows, keys, own in _each_sequence(**options):
        operands = _heads_first(rows, q) + _heads_first(keys, k, v)
        parts = attention(*operands, return_lse=True, **own)
        output[rows], lse[rows] = (part.swapaxes(0, 1) for part in parts)
    return (output, lse) if return_lse else output


def paged_attention(
    q: _Array,
    key_pages: _Array,
    value_pages: _Array,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    **options: Any,
) -> Any:
    """`ragged_attention`, with key j of sequence b at page_table[b, j // size], slot j % size."""
    counts, size = np.asarray(kv_lengths, np.int64), key_pages.shape[2]
    sequences = np.repeat(np.arange(len(counts)), counts)
    keys = np.arange(len(sequences)) - (np.cumsum(counts) - counts)[sequences]
    pages = np.asarray(page_table).astype(np.int64)[sequences, keys // size]
    pages = np.clip(pages, 0, len(key_pages) - 1)  # those that no query sees may hold anything
    k, v = (x[pages, :, keys % size] for x in (key_pages, value_pages))
    if options.get("lengths") is None and options.get("offsets") is None:
        options["lengths"] = np.ones_like(counts)
    return ragged_attention(q, k, v, kv_lengths=counts, **options)


def ragged_attention_backward(
    grad: _Array, q: _Array, k: _Array, v: _Array, **options: Any
) -> tuple[_Array, _Array, _Array]:
    """`attention_backward` within each sequence."""
    dq, dk, dv = (np.empty(x.shape, np.result_type(grad, q, k, v)) for x in (q, k, v))
    for rows, keys, own in _each_sequence(**options):
        operands = _heads_first(rows, grad, q) + _heads_first(keys, k, v)
        parts = attention_backward(*operands, **own)
        dq[rows], dk[keys], dv[keys] = (part.swapaxes(0, 1) for part in parts)
    return dq, dk, dv
