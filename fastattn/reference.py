"""Each operator as a few lines of NumPy: the definition that the kernels are tested against.

The functions take the arguments of their namesakes in `fastattn`, less `out`, `accumulate`
and dropout. They compute in the type of their input, check nothing, and are slow.
"""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from fastattn import RestrictedAttention

__all__ = [
    "apply_scales_to_input",
    "apply_scales_to_output",
    "attention",
    "attention_backward",
    "attention_dot_products",
    "attention_padding_mask",
    "attention_weights",
    "multi_head_attention",
    "multi_head_attention_backward",
    "ragged_attention",
    "ragged_attention_backward",
    "restricted_attention",
    "restricted_attention_backward",
    "restricted_attention_layer",
    "restricted_attention_layer_backward",
    "sequence_mask",
    "sequence_pad",
    "sequence_softmax",
    "sequence_softmax_backward",
    "sequence_sum",
    "sequence_unpad",
]

_Array = NDArray[Any]


def _softmax(x: _Array, axis: int) -> _Array:
    """Softmax that gives zeros where every logit is -inf."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        terms = np.exp(x - np.where(peak == -np.inf, 0, peak))
        total = terms.sum(axis, keepdims=True)
        return np.asarray(terms / np.where(total == 0, 1, total))


def _softmax_backward(grad: _Array, y: _Array, axis: int) -> _Array:
    return np.asarray(y * (grad - (grad * y).sum(axis, keepdims=True)))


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


# Ragged batches: `lengths` or `offsets` cuts axis 0 into sequences.


def _sequences(lengths: Any, offsets: Any) -> list[slice]:
    """The rows of each sequence, from the last level of a nested LoD."""
    level = offsets if lengths is None else lengths
    if len(level) and np.ndim(level[-1]):
        level = level[-1]
    bounds = level if lengths is None else [0, *np.cumsum(level, dtype=np.int64)]
    return [slice(int(start), int(stop)) for start, stop in pairwise(bounds)]


def sequence_softmax(
    x: _Array, *, lengths: ArrayLike | None = None, offsets: ArrayLike | None = None
) -> _Array:
    """Softmax down each sequence, apart for each trailing column."""
    y = np.empty(x.shape, x.dtype)
    for rows in _sequences(lengths, offsets):
        y[rows] = _softmax(x[rows], 0)
    return y


def sequence_softmax_backward(
    grad: _Array, y: _Array, *, lengths: ArrayLike | None = None, offsets: ArrayLike | None = None
) -> _Array:
    """dx = y * (grad - sum(grad * y)), the sum running down each sequence."""
    dx = np.empty(y.shape, np.result_type(grad, y))
    for rows in _sequences(lengths, offsets):
        dx[rows] = _softmax_backward(grad[rows], y[rows], 0)
    return dx


def sequence_sum(
    x: _Array, *, lengths: ArrayLike | None = None, offsets: ArrayLike | None = None
) -> _Array:
    """The sum of each sequence's rows; zeros for an empty one."""
    sums = [x[rows].sum(0) for rows in _sequences(lengths, offsets)]
    return np.array(sums, x.dtype).reshape(len(sums), *x.shape[1:])


def sequence_pad(
    x: _Array,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    pad_value: ArrayLike = 0,
    max_length: int | None = None,
) -> _Array:
    """Stack the sequences as (sequences, max_length, ...), with `pad_value` after each."""
    parts = [x[rows] for rows in _sequences(lengths, offsets)]
    if max_length is None or max_length < 0:
        max_length = max(map(len, parts), default=0)
    padded = np.full((len(parts), max_length, *x.shape[1:]), pad_value, x.dtype)
    for entry, part in zip(padded, parts, strict=True):
        entry[: len(part)] = part
    return padded


def sequence_unpad(padded: _Array, lengths: ArrayLike) -> _Array:
    """Join the first `lengths[b]` steps of each entry b."""
    counts = [rows.stop - rows.start for rows in _sequences(lengths, None)]
    return np.asarray(padded[sequence_mask(counts, padded.shape[1])])


def sequence_mask(lengths: ArrayLike, max_length: int | None = None) -> NDArray[np.bool_]:
    """mask[..., j] = j < lengths[...]."""
    counts = np.asarray(lengths, np.int64)
    if max_length is None or max_length < 0:
        max_length = int(counts.max(initial=0))
    return np.arange(max_length) < counts[..., None]


def attention_padding_mask(
    scores: _Array,
    *,
    offsets: ArrayLike,
    source_offsets: ArrayLike,
    mask_value: float,
    source_ids: ArrayLike | None = None,
    pad_id: int | None = None,
) -> tuple[_Array, NDArray[np.int32]]:
    """Set the columns from pad_begin[g % sources] on to `mask_value`, in each group g of rows.

    A source's padding begins at its length or, given ids, after its last id other than `pad_id`.
    """
    sources = _sequences(None, source_offsets)
    if source_ids is None:
        begins = [min(rows.stop - rows.start, scores.shape[1]) for rows in sources]
    else:
        real = np.ravel(source_ids).astype(np.int64) != pad_id
        begins = [np.flatnonzero(real[rows]).max(initial=-1) + 1 for rows in sources]
    masked = scores.copy()
    for group, rows in enumerate(_sequences(None, offsets)):
        masked[rows, begins[group % len(sources)] :] = mask_value
    return masked, np.array(begins, np.int32)


# Fused attention. Dense arrays are (..., heads, length, dim), ragged ones (tokens, heads, dim).
# The options are those of `_logits`. The backward functions take no `output` or `lse`.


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
) -> tuple[_Array, _Array, _Array | float]:
    """The logits (-inf where hidden), which pairs are visible, and d logit / d dot(q, k)."""
    queries, keys = q.shape[-2], k.shape[-2]
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    logits = scale * (q @ _per_query_head(k, q).swapaxes(-1, -2))
    slope = scale
    if softcap is not None:
        squashed = np.tanh(logits / softcap)
        logits, slope = softcap * squashed, scale * (1 - squashed**2)

    valid = _per_entry(keys if kv_lengths is None else kv_lengths, q)
    q_offset = 0 if q_offset is None else q_offset
    offset = valid - queries if isinstance(q_offset, str) else _per_entry(q_offset, q)
    left, right = window or (None, None)
    visible = _in_window(queries, keys, offset, left, 0 if causal else right)
    visible = visible & (np.arange(keys) < valid)
    if mask is not None:
        visible = visible & mask
    if bias is not None:
        logits, visible = logits + bias, visible & ~np.equal(bias, -np.inf)
    visible = np.broadcast_to(visible, logits.shape)
    return np.where(visible, logits, -np.inf), visible, slope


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
        return np.where(visible, _softmax(logits, -1), 0)


def attention(q: _Array, k: _Array, v: _Array, *, return_lse: bool = False, **options: Any) -> Any:
    """weights @ v and, if asked for, log(sum(exp(logits))) of each row."""
    with np.errstate(all="ignore"):
        logits, visible, _ = _logits(q, k, **options)
        output = _visible_product(_softmax(logits, -1), visible, _per_query_head(v, q))
        if not return_lse:
            return output
        peak = logits.max(-1, initial=-np.inf)
        peak = np.where(peak == -np.inf, 0, peak)
        return output, peak + np.log(np.exp(logits - peak[..., None]).sum(-1))


def attention_backward(
    grad: _Array, q: _Array, k: _Array, v: _Array, **options: Any
) -> tuple[_Array, _Array, _Array]:
    """Gradients for q, k and v. A hidden pair adds nothing to any of them."""
    with np.errstate(all="ignore"):
        logits, visible, slope = _logits(q, k, **options)
        weights = np.where(visible, _softmax(logits, -1), 0)
        dweights = np.where(visible, grad @ _per_query_head(v, q).swapaxes(-1, -2), 0)
        ddots = np.where(visible, slope * _softmax_backward(dweights, weights, -1), 0)
        dq = _visible_product(ddots, visible, _per_query_head(k, q))
        dk = _visible_product(ddots.swapaxes(-1, -2), visible.swapaxes(-1, -2), q)
        dv = _visible_product(weights.swapaxes(-1, -2), visible.swapaxes(-1, -2), grad)
        return dq, _per_key_head(dk, k), _per_key_head(dv, v)


def _sequence_pairs(
    lengths: Any, offsets: Any, kv_lengths: Any, kv_offsets: Any
) -> list[tuple[slice, slice]]:
    """The query rows and the key rows of each sequence. Keys default to the queries' split."""
    rows = _sequences(lengths, offsets)
    keys = rows if kv_lengths is None and kv_offsets is None else _sequences(kv_lengths, kv_offsets)
    return list(zip(rows, keys, strict=True))


def _heads_first(rows: slice, *arrays: _Array) -> list[_Array]:
    return [x[rows].swapaxes(0, 1) for x in arrays]


def ragged_attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`attention` within each sequence, its last query level with its last key."""
    output = np.empty((*q.shape[:2], v.shape[2]), np.result_type(q, k, v))
    lse = np.empty(q.shape[:2], output.dtype)
    for rows, keys in _sequence_pairs(lengths, offsets, kv_lengths, kv_offsets):
        operands = _heads_first(rows, q) + _heads_first(keys, k, v)
        parts = attention(*operands, q_offset="end", return_lse=True, **options)
        output[rows], lse[rows] = (part.swapaxes(0, 1) for part in parts)
    return (output, lse) if return_lse else output


def ragged_attention_backward(
    grad: _Array,
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    **options: Any,
) -> tuple[_Array, _Array, _Array]:
    """`attention_backward` within each sequence."""
    dq, dk, dv = (np.empty(x.shape, np.result_type(grad, q, k, v)) for x in (q, k, v))
    for rows, keys in _sequence_pairs(lengths, offsets, kv_lengths, kv_offsets):
        operands = _heads_first(rows, grad, q) + _heads_first(keys, k, v)
        parts = attention_backward(*operands, q_offset="end", **options)
        dq[rows], dk[keys], dv[keys] = (part.swapaxes(0, 1) for part in parts)
    return dq, dk, dv


# Paddle's multi-head attention. Arrays are (batch, length, heads * dim).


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
