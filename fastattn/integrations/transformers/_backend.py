"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._operators import schemas, tensors
from fastattn.integrations.torch._operators.dispatch import call, draw_seed
from fastattn.integrations.transformers import _masks

# A model keeps the name of its attention in its config, so the name carries its arithmetic.
NAMES: dict[Quantize, str] = {
    None: "fastattn_float",
    "int16": "fastattn_int16",
    "int8": "fastattn_int8",
}
# Sparse attention, sinks of another form, and paged caches.
_UNSUPPORTED = "indices", "block_indices", "sinks", "read_index"


def attention(
    quantize: Quantize,
    /,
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
    output_attentions = output_attentions or records_weights(module, output_attentions)
    q, k, v = tensors.autocast(query=query, key=key, value=value)
    (batch, _, queries, dim), (kv_batch, _, keys, _) = q.shape, k.shape
    if batch != kv_batch:  # learned queries, shared by the batch
        q, k, v = (x.expand(max(batch, kv_batch), -1, -1, -1) for x in (q, k, v))

    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options = _masks.visibility(attention_mask, queries, keys, causal, sliding_window)
    if position_bias is not None:
        tensors.expect_constants(position_bias=position_bias)
        bias = tensors.with_rank(position_bias, 4)
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if s_aux is not None:
        tensors.expect_constants(s_aux=s_aux)
        options["sinks"] = s_aux.reshape(-1)
    options.update(scale=scaling, softcap=softcap, dropout=dropout)
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if needs_grad or dropout or q.dtype == torch.float64:
        quantize = None

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or len(q) != 1:
            needs = "both cu_seq_lens_q and cu_seq_lens_k, and a batch of one row"
            raise NotImplementedError(f"fastattn needs {needs}")
        if options.get("mask") is None and options.get("bias") is None and not output_attentions:
            options.pop("q_offset", None)
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            options.update(q=q, k=k, v=v, offsets=cu_seq_lens_q, kv_offsets=cu_seq_lens_k)
            return call(schemas.RAGGED_ATTENTION, {**options, "quantize": quantize})[None], None
        same = _sequence_ids(cu_seq_lens_q, q)[:, None] == _sequence_ids(cu_seq_lens_k, k)
        options["mask"] = same if options.get("mask") is None else same & options["mask"]

    options.update(q=q, k=k)
    weights = None
    if output_attentions:
        if needs_grad:
            raise NotImplementedError("fastattn supports output_attentions only under no_grad()")
        options["seed"] = draw_seed() if dropout else None
        weights = call(schemas.ATTENTION_WEIGHTS, options)
    options.update(v=v, quantize=quantize)
    # Models make q by transposing (batch, length, heads, dim), so a result like it needs no copy.
    like = None if q.is_contiguous() or dim != v.shape[3] else q
    return call(schemas.ATTENTION, options, like=like).transpose(1, 2).contiguous(), weights


def records_weights(module: torch.nn.Module, passed: bool | None) -> bool:
    """Whether the caller wants the weights. Some models, such as GPT-2, do not pass that on."""
    is_compiling = torch.compiler.is_compiling()
    recorded = _active_collector.global_var if is_compiling else _active_collector.get()
    if recorded is not None:
        return any(name.endswith("attentions") for name in recorded)
    return passed is None and getattr(getattr(module, "config", None), "output_attentions", False)


def _sequence_ids(offsets: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(x.shape[2]), right=True)
