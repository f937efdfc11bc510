"""Paddle's sequence operators and padding mask. `lengths`, `offsets` or `index` divides axis 0."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastattn.reference._softmax import _Array, _softmax, _softmax_backward


def _sequences(lengths: Any = None, offsets: Any = None) -> list[slice]:
    """The rows of each sequence, from the last level of a nested LoD."""
    level = offsets if lengths is None else lengths
    if len(level) and np.ndim(level[-1]):
        level = level[-1]
    bounds = level if lengths is None else [0, *np.cumsum(level, dtype=np.int64)]
    return [slice(int(start), int(stop)) for start, stop in pairwise(bounds)]


def _groups(lengths: Any = None, offsets: Any = None, index: Any = None) -> list[Any]:
    """The same, or the rows that share each value of `index`."""
    if index is None:
        return _sequences(lengths, offsets)
    return [np.asarray(index) == value for value in np.unique(index)]


def sequence_softmax(x: _Array, **split: Any) -> _Array:
    """Softmax down each sequence, apart for each trailing column."""
    y = np.empty(x.shape, x.dtype)
    for rows in _groups(**split):
        y[rows] = _softmax(x[rows], 0)
    return y


def sequence_softmax_backward(grad: _Array, y: _Array, **split: Any) -> _Array:
    """dx = y * (grad - sum(grad * y)), the sum running down each sequence."""
    dx = np.empty(y.shape, np.result_type(grad, y))
    for rows in _groups(**split):
        dx[rows] = _softmax_backward(grad[rows], y[rows], 0)
    return dx


def _lists(
    rows: Any, available: int, index: Any = None, count: int | None = None, **split: Any
) -> tuple[_Array, list[_Array]]:
    """The row that each edge names, and the edges of each list, numbered as in a flat table."""
    rows = np.arange(available) if rows is None else np.asarray(rows).astype(np.int64)
    edges = np.arange(rows.size).reshape(rows.shape)
    if rows.ndim == 2:
        return rows.ravel(), [own[named >= 0] for own, named in zip(edges, rows, strict=True)]
    if index is None:
        return rows, [edges[own] for own in _sequences(**split)]
    count = int(np.asarray(index, np.int64).max(initial=-1)) + 1 if count is None else count
    return rows, [edges[np.asarray(index) == owner] for owner in range(count)]


def sequence_sum(
    x: _Array, *, rows: Any = None, weights: _Array | None = None, **split: Any
) -> _Array:
    """The sum of weights[e] * x[rows[e]] over each sequence's edges; zeros for an empty one."""
    named, lists = _lists(rows, len(x), **split)
    if weights is None:
        weights = np.ones(len(named), x.dtype)
    elif np.ndim(rows) == 2:
        weights = weights.reshape(len(named), *weights.shape[2:])
    weights = weights[(..., *[None] * (x.ndim - weights.ndim))]
    sums = [(weights[edges] * x[named[edges]]).sum(0) for edges in lists]
    return np.array(sums, np.result_type(x, weights)).reshape(len(sums), *x.shape[1:])


def sequence_pad(
    x: _Array, *, pad_value: ArrayLike = 0, max_length: int | None = None, **split: Any
) -> _Array:
    """Stack the sequences as (sequences, max_length, ...), with `pad_value` after each."""
    parts = [x[rows] for rows in _sequences(**split)]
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
