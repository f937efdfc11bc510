"""fastattn's operators on CPU tensors, with autograd."""

from __future__ import annotations

import math
import sys

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastattn._core import checks
from fastattn.fused._visibility import Chunk, Window
from fastattn.integrations import _autograd, _tensors

__all__ = [
    "ragged_attention",
    "restricted_attention",
    "scaled_dot_product_attention",
    "sequence_softmax",
]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stand in for `torch.nn.functional.scaled_dot_product_attention` on the CPU.

    Dropout follows `torch.manual_seed`, though it drops other weights than PyTorch would.
    An `attn_mask` that requires a gradient is refused, and so is double backward.
    """
    for name, tensor in ("query", query), ("key", key), ("value", value):
        _tensors.expect_tensor(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be (..., length, dim), got shape {tuple(tensor.shape)}")
    query, key, value = _tensors.autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value must have one dtype, got {query.dtype}, {key.dtype} and "
            f"{value.dtype}"
        )
    dropout_p = checks.real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")

    has_heads = max(query.ndim, key.ndim, value.ndim) > 2
    query, key, value = _broadcast(query, key, value, enable_gqa)
    mask = bias = None
    q_offset = _causal_bias_offset(attn_mask, query, key)
    if q_offset is not None:
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias, got True")
        is_causal = True
    elif attn_mask is not None:
        _tensors.expect_tensor("attn_mask", attn_mask)
        _autograd.refuse_grad("attn_mask", attn_mask)
        attn_mask = _tensors.with_rank(attn_mask, query.ndim)
        if attn_mask.is_floating_point():
            (bias,) = _tensors.autocast(attn_mask)
        else:
            mask = attn_mask

    rate = 0.0 if dropout_p == 1 else dropout_p
    output = _autograd.attend(
        query,
        key,
        value,
        mask=mask,
        bias=bias,
        causal=is_causal,
        q_offset=q_offset or 0,
        scale=scale,
        dropout=rate,
        seed=_autograd.draw_seed(rate),
    )
    if dropout_p == 1:
        output = output * 0
    return output if has_heads else output[0]


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | ArrayLike | None = None,
    offsets: Tensor | ArrayLike | None = None,
    kv_lengths: Tensor | ArrayLike | None = None,
    kv_offsets: Tensor | ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    chunk: Chunk = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """`fastattn.ragged_attention` with autograd. By default PyTorch's generator draws `seed`."""
    for name, tensor in ("q", q), ("k", k), ("v", v):
        _tensors.expect_tensor(name, tensor)
    scores = {"alibi_slopes": alibi_slopes, "relative_bias": relative_bias, "sinks": sinks}
    for name, given in scores.items():
        _autograd.refuse_grad(name, given)
    return _autograd.attend(
        *_tensors.autocast(q, k, v),
        ragged=True,
        lengths=lengths,
        offsets=offsets,
        kv_lengths=kv_lengths,
        kv_offsets=kv_offsets,
        causal=causal,
        window=window,
        chunk=chunk,
        scale=scale,
        softcap=softcap,
        **_tensors.as_arrays(**scores),
        dropout=dropout,
        seed=_autograd.draw_seed(dropout) if seed is None else seed,
    )


def restricted_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float | None = None,
    output_context: bool = False,
) -> Tensor:
    """The output of `fastattn.restricted_attention`, with autograd.

    `output_context` appends the weights to it, and gradients flow through them too.
    """
    return _autograd.RestrictedAttention.apply(queries, keys, values, scale, output_context)


def sequence_softmax(
    x: Tensor,
    *,
    lengths: Tensor | ArrayLike | None = None,
    offsets: Tensor | ArrayLike | None = None,
    index: Tensor | ArrayLike | None = None,
) -> Tensor:
    """`fastattn.sequence_softmax` with autograd."""
    split = _autograd.snapshot(lengths=lengths, offsets=offsets, index=index)
    return _autograd.SequenceSoftmax.apply(x, split)


def _causal_bias_offset(mask: Tensor | None, q: Tensor, k: Tensor) -> int | None:
    """The first query's position if `mask` is a CausalBias, whose elements are uninitialised."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it would load the compiler
    if module is None or not isinstance(mask, module.CausalBias):
        return None
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    if queries == keys or mask.variant == module.CausalVariant.UPPER_LEFT:
        return 0
    if (queries, keys) != (q.shape[-2], k.shape[-2]):
        raise ValueError(
            f"attn_mask must be for {q.shape[-2]} queries and {k.shape[-2]} keys, "
            f"got {queries} and {keys}"
        )
    return int(keys - queries)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give the operands equal batch axes and a head axis. Autograd sums over what is expanded."""
    if q.ndim > 2 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
    rank = max(q.ndim, k.ndim, v.ndim, 3)
    q, k, v = (_tensors.with_rank(x, rank) for x in (q, k, v))
    axes = -3 if grouped else -2
    try:
        batch = np.broadcast_shapes(*(x.shape[:axes] for x in (q, k, v)))
    except ValueError:
        hint = "" if grouped else "; for fewer key heads than query heads, pass enable_gqa=True"
        raise ValueError(f"query, key and value must broadcast, got {shapes}{hint}") from None
    batch, heads = (batch, q.shape[-3]) if grouped else (batch[:-1], batch[-1])
    key_heads = math.lcm(k.shape[-3], v.shape[-3])

    def expanded(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = torch.repeat_interleave(x, count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, *x.shape[-2:])

    return expanded(q, heads), expanded(k, key_heads), expanded(v, key_heads)
