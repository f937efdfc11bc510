"""Padding: moving between ragged and padded batches, and Paddle-Lite's attention padding mask."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels, cuda
from fastattn._core import checks, splits
from fastattn._core.checks import Array
from fastattn._core.output import Output

_WIDEST = 2**31 - 1  # pad_begin is int32


def sequence_pad(
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    pad_value: ArrayLike = 0,
    max_length: int | None = None,
) -> Array:
    """Pad each sequence at its end, giving (sequences, max_length, ...) of x's type.

    `pad_value` is a scalar or one step. `max_length` defaults to the longest length, as does -1.
    """
    x = _numbers("x", x)
    if not x.ndim:
        raise checks.wrong_shape("x", x, "(rows, ...)")
    split = splits.split_rows(len(x), lengths, offsets)
    longest = split.longest
    width = -1 if max_length is None else checks.integer("max_length", max_length)
    if width == -1:
        width = longest
    if width < longest:
        raise ValueError(f"max_length must be at least the longest, {longest}, got {width}")
    padding = _pad_step(pad_value, x)
    padded = np.empty((split.count, width, *x.shape[1:]), padding.dtype)
    padded[...] = padding
    padded[sequence_mask(splits.lengths_of(split), width)] = x
    return padded


def sequence_unpad(padded: ArrayLike, lengths: ArrayLike) -> Array:
    """Join padded[b, :lengths[b]] over all b: the inverse of `sequence_pad`, and its gradient."""
    padded = _numbers("padded", padded)
    if padded.ndim < 2:
        raise checks.wrong_shape("padded", padded, "(sequences, length, ...)")
    split = splits.entry_lengths("lengths", lengths, len(padded), padded.shape[1])
    x: Array = padded[sequence_mask(splits.lengths_of(split), padded.shape[1])]
    return x.astype(checks.result_type(x), copy=False)


def sequence_mask(lengths: ArrayLike, max_length: int | None = None) -> Array:
    """Return mask[..., j] = j < lengths[...], for j < max_length.

    None or a negative `max_length` means the longest length; a smaller one truncates.
    """
    lengths = checks.integers("lengths", lengths)
    width = -1 if max_length is None else checks.integer("max_length", max_length)
    if width < 0:
        width = int(lengths.max(initial=0))
    mask = np.empty((*lengths.shape, width), bool)
    if mask.size:
        np.less(np.arange(width), lengths[..., None], out=mask)
    return mask


def attention_padding_mask(
    scores: ArrayLike,
    *,
    offsets: ArrayLike,
    source_offsets: ArrayLike,
    mask_value: float,
    source_ids: ArrayLike | None = None,
    pad_id: int | None = None,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Set the scores of padded keys to `mask_value`, and return (masked, pad_begin).

    `offsets` cuts the rows of `scores` into equal groups. Group g belongs to source g % sources,
    and its columns from that source's `pad_begin` on are masked. That is the source's length, or,
    given `source_ids` and `pad_id`, where its trailing pad ids start. `out` may be `scores`.
    """
    scores = checks.floats("scores", scores, gpu=True)
    gpu = cuda.holds_any(scores)
    if gpu:
        offsets = cuda.operators.on_host("offsets", offsets)
        source_offsets = cuda.operators.on_host("source_offsets", source_offsets)
    if scores.ndim != 2 or scores.shape[1] > _WIDEST:
        raise checks.wrong_shape("scores", scores, "(rows, keys), with keys < 2**31")
    rows, width = scores.shape
    groups = splits.split_rows(rows, None, offsets)
    sources = splits.split_by("source_offsets", source_offsets, are_lengths=False)
    group_rows = groups.longest
    if groups.shortest != group_rows:
        raise ValueError(
            f"offsets must make equal groups, got from {groups.shortest} to {group_rows} rows"
        )
    if groups.count and (not sources.count or groups.count % sources.count):
        raise ValueError(
            f"offsets must make a multiple of the {sources.count} sources in source_offsets, "
            f"got {groups.count} groups"
        )
    mask_value = checks.real("mask_value", mask_value)
    ids = None
    if source_ids is not None or pad_id is not None:
        ids, pad_id = _ids_and_pad(source_ids, pad_id, sources, width, gpu)
    if gpu:
        return cuda.operators.padding_mask(
            scores, group_rows, sources, ids, pad_id, mask_value, out
        )
    if ids is None or pad_id is None:
        pad_begin = np.empty(sources.count, np.int32)
        _kernels.clipped_lengths(sources, width, pad_begin)
    else:
        pad_begin = _trailing_pads_begin(ids.reshape(sources.count, width), pad_id)

    dtype = checks.result_type(scores)
    scores = checks.readable(scores, checks.compute_type(dtype))
    masked = Output(out, scores.shape, dtype, (scores,), in_place=True)
    _kernels.attention_padding_mask(scores, group_rows, pad_begin, mask_value, masked.buffer)
    return masked.finish(), pad_begin


def _numbers(name: str, value: ArrayLike, gpu: bool = False) -> Array:
    """View an operand that is only moved or compared, and so need not be floating."""
    array = checks.as_array(name, value, gpu)
    if array.dtype.kind not in "biuf" and not checks.is_float(array.dtype):
        raise TypeError(f"{name} must hold booleans, integers or floats, got {array.dtype.name}")
    return array


def _pad_step(pad_value: ArrayLike, x: Array) -> Array:
    """One step of padding in x's type. Floats may round, but integers must be exact."""
    given = _numbers("pad_value", pad_value)
    with np.errstate(all="ignore"):
        value = given.astype(checks.result_type(x))
    if x.dtype.kind in "biu" and not np.array_equal(value, given):
        raise ValueError(f"pad_value must be exact in x's type, {x.dtype.name}, got {pad_value!r}")
    try:
        return np.broadcast_to(value.reshape(()) if value.size == 1 else value, x.shape[1:])
    except ValueError:
        form = f"a scalar or one step, {x.shape[1:]}"
        raise checks.wrong_shape("pad_value", value, form) from None


def _ids_and_pad(
    source_ids: ArrayLike | None, pad_id: int | None, sources: _kernels.Split, width: int, gpu: bool
) -> tuple[Array, int]:
    if source_ids is None or pad_id is None:
        missing = "source_ids" if source_ids is None else "pad_id"
        raise ValueError(f"source_ids and pad_id must be given together, got no {missing}")
    pad_id = checks.integer("pad_id", pad_id)
    if sources.count and not sources.shortest == sources.longest == width:
        raise ValueError(
            f"source_offsets must make every source as long as scores are wide, {width}, to mask "
            f"by pad_id, got lengths from {sources.shortest} to {sources.longest}"
        )
    ids = _numbers("source_ids", source_ids, gpu)
    if ids.shape != (sources.rows, 1):
        checks.expect_shape("source_ids", ids, (sources.rows,), "where source_offsets ends")
    return ids, pad_id


def _trailing_pads_begin(ids: Array, pad_id: int) -> Array:
    if ids.dtype.kind not in "biu":
        ids = np.trunc(ids, dtype=np.float64)  # which, unlike float32, holds pad_id exactly
    is_real = ids != pad_id
    positions = np.arange(1, ids.shape[1] + 1, dtype=np.int32)
    pad_begin: Array = np.maximum.reduce(is_real * positions, axis=1, initial=0)
    return pad_begin
