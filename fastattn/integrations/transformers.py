"""fastattn as an attention implementation of Hugging Face transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

import fastattn
from fastattn.integrations import _autograd, _masks, _tensors

__all__ = ["register"]

# Sparse attention, sinks of another form, and paged caches.
_UNSUPPORTED = "indices", "block_indices", "sinks", "read_index"


def register() -> None:
    """Make `attn_implementation="fastattn"` available to `from_pretrained` and `from_config`."""
    AttentionInterface.register("fastattn", _attention)
    AttentionMaskInterface.register("fastattn", _masks.make_mask)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take (batch, heads, length, dim); return (batch, length, heads, dim) and any weights."""
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"fastattn does not support {name}, which this model passes")
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    _autograd.refuse_grad("position_bias", position_bias)
    _autograd.refuse_grad("s_aux", s_aux)
    q, k, v = _tensors.autocast(query, key, value)
    if len(q) != len(k):  # learned queries, shared by the batch
        q, k, v = (x.expand(max(len(q), len(k)), -1, -1, -1) for x in (q, k, v))

    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options = _masks.visibility(attention_mask, q.shape[2], k.shape[2], causal, sliding_window)
    if position_bias is not None:
        bias = _tensors.with_rank(position_bias, 4)
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if s_aux is not None:
        options["sinks"] = _tensors.as_array("s_aux", s_aux.reshape(-1))
    options.update(
        scale=scaling, softcap=softcap, dropout=dropout, seed=_autograd.draw_seed(dropout)
    )

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or len(q) != 1:
            raise NotImplementedError(
                "fastattn needs both cu_seq_lens_q and cu_seq_lens_k, and a batch of one row"
            )
        extras = options.get("mask"), options.get("bias")
        if all(x is None for x in extras) and not output_attentions:
            return _packed(q, k, v, cu_seq_lens_q, cu_seq_lens_k, options), None
        same = _sequence_ids(cu_seq_lens_q, q)[:, None] == _sequence_ids(cu_seq_lens_k, k)
        options["mask"] = same if options.get("mask") is None else same & options["mask"]

    if not _autograd.needs_grad(q, k, v, options.get("bias")):
        return _infer(q, k, v, bool(output_attentions), options)
    if output_attentions:
        raise NotImplementedError("fastattn supports output_attentions only under torch.no_grad()")
    return _autograd.attend(q, k, v, **options).transpose(1, 2).contiguous(), None


def _sequence_ids(offsets: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(x.shape[2]), right=True)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, kv_offsets: Tensor, options: dict[str, Any]
) -> Tensor:
    options = {name: x for name, x in options.items() if name != "q_offset"}
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    output = _autograd.attend(
        q, k, v, ragged=True, offsets=offsets, kv_offsets=kv_offsets, **options
    )
    return output[None]


def _infer(
    q: Tensor, k: Tensor, v: Tensor, weigh: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Attend without autograd, straight into the layout that the model wants."""
    mask, bias = options.pop("mask", None), options.pop("bias", None)
    options.update(_tensors.as_arrays(q=q, k=k, mask=mask, bias=bias))
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    output = q.new_empty((len(q), q.shape[2], q.shape[1], v.shape[3]), dtype=dtype)
    fastattn.attention(**_tensors.as_arrays(v=v, out=output.transpose(1, 2)), **options)
    return output, _tensors.as_tensor(fastattn.attention_weights(**options)) if weigh else None
