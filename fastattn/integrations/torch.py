"""fastattn's operators on CPU tensors, for autograd, compilers and transforms."""

from __future__ import annotations

import sys
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastattn._core import checks
from fastattn._core.quantize import Quantize
from fastattn.fused._visibility import Chunk, Window
from fastattn.integrations import _ops, _tensors
from fastattn.integrations._dispatch import call
from fastattn.integrations._operator import no_gradient

__all__ = [
    "paged_attention",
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
    window: Window = None,
    chunk: Chunk = None,
    q_offset: Tensor | int | Literal["end"] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    quantize: Quantize = None,
) -> Tensor:
    """Stand in for `torch.nn.functional.scaled_dot_product_attention` on the CPU.

    The keywords after `enable_gqa` are those of `fastattn.attention`. With `is_causal`, `q_offset`
    is 0 by default. Dropout follows `torch.manual_seed`, though it drops other weights than PyTorch
    would. Only `query`, `key` and `value` may require a gradient.
    """
    _tensors.expect_tensors(query=query, key=key, value=value)
    query, key, value = _tensors.autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value must have one dtype, got {query.dtype}, {key.dtype} and "
            f"{value.dtype}"
        )
    if not 0 <= checks.real("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")

    q, k, v = _broadcast(query, key, value, enable_gqa)
    masks = {}
    if attn_mask is not None:
        if (offset := _causal_bias_offset(attn_mask, q, k)) is None:
            masks = _mask_or_bias(attn_mask, q.ndim)
        elif is_causal or q_offset is not None:
            raise ValueError("is_causal must be False, and q_offset None, with a CausalBias")
        else:
            is_causal, q_offset = True, offset
    if q_offset is None:
        q_offset = 0 if is_causal else None
    elif isinstance(q_offset, str) and q_offset == "end":
        q_offset = k.shape[-2] - q.shape[-2]
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "causal": is_causal,
        "window": window,
        "chunk": chunk,
        "q_offset": q_offset,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "relative_bias": relative_bias,
        "sinks": sinks,
        "dropout": dropout_p if 0 < dropout_p < 1 else None,
        "quantize": quantize,
        **masks,
    }
    output = call(_ops.ATTENTION, arguments)
    if dropout_p == 1:
        output = output * 0
    return output[0] if q is not query and query.ndim == key.ndim == value.ndim == 2 else output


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
    quantize: Quantize = None,
) -> Tensor:
    """`fastattn.ragged_attention` with autograd. By default PyTorch's generator draws `seed`."""
    _tensors.expect_tensors(q=q, k=k, v=v)
    q, k, v = _tensors.autocast(q, k, v)
    return call(_ops.RAGGED_ATTENTION, locals())


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor | ArrayLike,
    kv_lengths: Tensor | ArrayLike,
    *,
    lengths: Tensor | ArrayLike | None = None,
    offsets: Tensor | ArrayLike | None = None,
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
    quantize: Quantize = None,
) -> Tensor:
    """`fastattn.paged_attention`, which has no gradient. Autocast leaves the pages as they are."""
    _tensors.expect_tensors(q=q, key_pages=key_pages, value_pages=value_pages)
    if _tensors.needs_grad(q, key_pages, value_pages):
        raise no_gradient("an operand of paged_attention")
    return call(_ops.PAGED_ATTENTION, locals())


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
    _tensors.expect_tensors(queries=queries, keys=keys, values=values)
    return call(_ops.RESTRICTED_ATTENTION, locals())


def sequence_softmax(
    x: Tensor,
    *,
    lengths: Tensor | ArrayLike | None = None,
    offsets: Tensor | ArrayLike | None = None,
    index: Tensor | ArrayLike | None = None,
) -> Tensor:
    """`fastattn.sequence_softmax` with autograd."""
    _tensors.expect_tensors(x=x)
    return call(_ops.SEQUENCE_SOFTMAX, locals())


def _mask_or_bias(attn_mask: Tensor, rank: int) -> dict[str, Tensor]:
    _tensors.expect_tensors(attn_mask=attn_mask)
    if _tensors.needs_grad(attn_mask):
        raise no_gradient("attn_mask")
    (attn_mask,) = _tensors.autocast(_tensors.with_rank(attn_mask, rank))
    return {"bias" if attn_mask.is_floating_point() else "mask": attn_mask}


def _causal_bias_offset(mask: Tensor, q: Tensor, k: Tensor) -> int | None:
    """The first query's position if `mask` is a CausalBias, whose elements are uninitialised."""
    if type(mask) is Tensor:
        return None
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
    # Slicing a torch.Size is slow, and a decoding step notices.
    q_axes, k_axes, v_axes = [*q.shape], [*k.shape], [*v.shape]
    if len(q_axes) == len(k_axes) > 2 and k_axes[:-2] == v_axes[:-2]:
        axes = -3 if grouped else -2
        if q_axes[:axes] == k_axes[:axes]:
            return q, k, v
    for name, x in ("query", q), ("key", k), ("value", v):
        if x.ndim < 2:
            raise ValueError(f"{name} must be (..., length, dim), got shape {tuple(x.shape)}")
    rank = max(q.ndim, k.ndim, v.ndim, 3)
    q, k, v = (_tensors.with_rank(x, rank) for x in (q, k, v))
    try:
        batch = torch.broadcast_shapes(*(x.shape[: -3 if grouped else -2] for x in (q, k, v)))
    except RuntimeError:
        shapes = ", ".join(str(tuple(axes)) for axes in (q_axes, k_axes, v_axes))
        hint = "" if grouped else "; for fewer key heads than query heads, pass enable_gqa=True"
        raise ValueError(f"query, key and value must broadcast, got {shapes}{hint}") from None
    batch, heads = (batch, q.shape[-3]) if grouped else (batch[:-1], batch[-1])
    fewer, more = min(k.shape[-3], v.shape[-3]), max(k.shape[-3], v.shape[-3])
    key_heads = heads if fewer and more % fewer else more

    def expanded(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = torch.repeat_interleave(x, count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, *x.shape[-2:])

    return expanded(q, heads), expanded(k, key_heads), expanded(v, key_heads)
