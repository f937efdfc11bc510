"""fastattn's operators on CPU tensors, for autograd, compilers and transforms."""

from __future__ import annotations

import sys
from typing import Literal, TypedDict

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import Unpack

from fastattn._core import checks
from fastattn._core.quantize import Quantize
from fastattn.fused._visibility import Chunk, Window
from fastattn.integrations import _ops, _tensors
from fastattn.integrations._dispatch import call
from fastattn.integrations._operator import Arguments, Operator, no_gradient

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
    # Callers `view` the result, so it needs PyTorch's strides: the query's from its fused kernel,
    # and otherwise contiguous ones.
    like_query = not query.is_contiguous() and _pytorch_fuses(
        query, key, value, attn_mask if masks else None, dropout_p, enable_gqa
    )
    output = call(_ops.ATTENTION, arguments, like=q if like_query else None)
    if dropout_p == 1:
        output = output * 0
    return output[0] if q is not query and query.ndim == key.ndim == value.ndim == 2 else output


class PackedOptions(TypedDict, total=False):
    """The keywords that `ragged_attention` and `paged_attention` share, as in `fastattn`."""

    lengths: Tensor | ArrayLike | None
    offsets: Tensor | ArrayLike | None
    causal: bool
    window: Window
    chunk: Chunk
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    relative_bias: Tensor | None
    sinks: Tensor | None
    dropout: float
    seed: int | None
    quantize: Quantize


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lengths: Tensor | ArrayLike | None = None,
    kv_offsets: Tensor | ArrayLike | None = None,
    **options: Unpack[PackedOptions],
) -> Tensor:
    """`fastattn.ragged_attention` with autograd. By default PyTorch's generator draws `seed`."""
    _tensors.expect_tensors(q=q, k=k, v=v)
    q, k, v = _tensors.autocast(q, k, v)
    arguments = {"q": q, "k": k, "v": v, "kv_lengths": kv_lengths, "kv_offsets": kv_offsets}
    return _call_packed(_ops.RAGGED_ATTENTION, arguments, options)


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor | ArrayLike,
    kv_lengths: Tensor | ArrayLike,
    **options: Unpack[PackedOptions],
) -> Tensor:
    """`fastattn.paged_attention`, which has no gradient. Autocast leaves the pages as they are."""
    data = {"q": q, "key_pages": key_pages, "value_pages": value_pages}
    _tensors.expect_tensors(**data)
    if _tensors.needs_grad(q, key_pages, value_pages):
        raise no_gradient("an operand of paged_attention")
    arguments = {**data, "page_table": page_table, "kv_lengths": kv_lengths}
    return _call_packed(_ops.PAGED_ATTENTION, arguments, options)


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
    data = {"queries": queries, "keys": keys, "values": values}
    _tensors.expect_tensors(**data)
    options = {"scale": scale, "output_context": output_context}
    return call(_ops.RESTRICTED_ATTENTION, {**data, **options})


def sequence_softmax(
    x: Tensor,
    *,
    lengths: Tensor | ArrayLike | None = None,
    offsets: Tensor | ArrayLike | None = None,
    index: Tensor | ArrayLike | None = None,
) -> Tensor:
    """`fastattn.sequence_softmax` with autograd."""
    _tensors.expect_tensors(x=x)
    arguments = {"x": x, "lengths": lengths, "offsets": offsets, "index": index}
    return call(_ops.SEQUENCE_SOFTMAX, arguments)


def _call_packed(operator: Operator, arguments: Arguments, options: PackedOptions) -> Tensor:
    for name in options:
        if name not in operator.arguments:
            raise TypeError(f"{operator.name}() got an unexpected keyword argument {name!r}")
    return call(operator, {**arguments, **options})


def _pytorch_fuses(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, grouped: bool
) -> bool:
    """Whether PyTorch would give this call to its fused CPU kernel."""
    q_axes, k_axes, unbroadcast = [*q.shape], [*k.shape], 1 if grouped else 2
    return bool(
        len(q_axes) == len(k_axes) == 4
        and k_axes == [*v.shape]
        and (q_axes[:unbroadcast], q_axes[3]) == (k_axes[:unbroadcast], k_axes[3])
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (mask is None or mask.ndim != 3)
        and not dropout
    )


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
