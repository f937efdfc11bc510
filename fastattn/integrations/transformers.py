"""fastattn as an attention implementation of Hugging Face transformers."""

import inspect
import re
from functools import cache, partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.integrations import _masks, _ops, _tensors
from fastattn.integrations._dispatch import call, draw_seed

__all__ = ["register"]

# Sparse attention, sinks of another form, and paged caches.
_UNSUPPORTED = "indices", "block_indices", "sinks", "read_index"

# A model keeps the name of its attention in its config, so the name carries its arithmetic.
_NAMES: dict[Quantize, str] = {
    None: "fastattn_float",
    "int16": "fastattn_int16",
    "int8": "fastattn_int8",
}
# int16 moves a logit by about |q| |k| scale / 80,000: by 0.001 for heads of 64 such features.
_LARGE_BIAS = 3
# Settings under which "sdpa" departs from "eager": it ignores the cap, and drops a causal mask.
_UNLIKE_SDPA = "attn_logit_softcapping", "use_bidirectional_attention"
# Attention code that passes what we refuse, and code that reads its mask as booleans.
_PASSES_UNSUPPORTED = re.compile(rf"\b({'|'.join(_UNSUPPORTED)})=")
_READS_BOOLEANS = re.compile(r"mask(\[.*\])?\.logical_not|logical_not\(\w*mask|~attention_mask\b")
_checked_name = PreTrainedModel.get_correct_attn_implementation


def register(*, quantize: Quantize = None) -> None:
    """Make `attn_implementation="fastattn"` available to `from_pretrained` and `from_config`.

    `quantize` permits integer arithmetic, in calls with no gradient, dropout or float64, to the
    models that ask for "fastattn" from here on. Those that have it already do not change.
    "fastattn_float", "fastattn_int16" and "fastattn_int8" choose for one model.
    """
    checked_quantize(quantize)
    _add_backend("fastattn", None)
    # A model passes the name that it asks for through this method, and keeps the answer.
    PreTrainedModel.get_correct_attn_implementation = (
        partialmethod(_name_with, quantize) if quantize else _checked_name
    )


def adopt(model: torch.nn.Module, quantize: Quantize) -> None:
    """Give our attention to each part of `model` that lets it be chosen, for `accelerate`."""
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    closed = {id(part.config) for part in parts if not _takes_backend(part)}
    for part in parts:
        if id(part.config) not in closed:
            # int8 attention would add more to a model's error than all its int8 linear maps do.
            name = _NAMES["int16" if quantize and not _has_large_keys(part) else None]
            part.config._attn_implementation_internal = name
            part._adopted_by = adopt  # so that unpickling imports this module, and its backends


def _takes_backend(model: PreTrainedModel) -> bool:
    """Whether the model's attention is a backend's, and computes what ours would."""
    name = model.config._attn_implementation
    if name == "sdpa" and _departs_from_eager(model):
        return False
    if any(map(_needs_its_own, {x.__class__ for x in model.modules()})):
        return False
    is_standard = model._supports_sdpa or model._supports_attention_backend
    is_known = name in ("eager", "sdpa", "fastattn", *_NAMES.values())
    return bool(is_known and is_standard and model._can_set_attn_implementation())


def _departs_from_eager(model: PreTrainedModel) -> bool:
    """Without padding, "sdpa" follows `is_causal` and not the mask, even if the two disagree."""
    if any(getattr(model.config, x, None) for x in _UNLIKE_SDPA):
        return True
    flags = {x.is_causal for x in model.modules() if hasattr(x, "is_causal")}
    source = (_source(model.__class__) or "") if flags == {False} else ""
    return "create_causal_mask" in source and not re.search("is_causal|is_decoder", source)


def _needs_its_own(cls: type) -> bool:
    source = _source(cls) if "Attention" in cls.__name__ else ""
    return source is None or bool(_PASSES_UNSUPPORTED.search(source)) or _reads_booleans(cls)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads_booleans(cls: type) -> bool:
    return "Attention" in cls.__name__ and bool(_READS_BOOLEANS.search(_source(cls) or ""))


@cache
def _source(cls: type[torch.nn.Module]) -> str | None:
    try:
        return inspect.getsource(cls.forward)
    except (AttributeError, OSError, TypeError):
        return None


def _has_large_keys(model: PreTrainedModel) -> bool:
    """Whether a bias or a gain makes queries or keys so long that int16 would blur the logits."""
    layers = (x for x in model.modules() if "Attention" in type(x).__name__)
    vectors = (x for layer in layers for x in layer.parameters() if x.ndim == 1)
    return any(x.float().square().mean().sqrt() > _LARGE_BIAS for x in vectors)


def _add_backend(name: str, quantize: Quantize) -> None:
    AttentionInterface.register(name, partial(_attention, quantize))
    AttentionMaskInterface.register(name, _masks.make_mask)


def _name_with(model: PreTrainedModel, quantize: Quantize, /, *args: Any, **kwargs: Any) -> str:
    name: str = _checked_name(model, *args, **kwargs)
    return _NAMES[quantize] if name == "fastattn" else name


def _attention(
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
    if _tensors.is_traced() and _reads_booleans(type(module)):  # a graph's mask cannot refuse
        raise NotImplementedError(_masks.READ_AS_BOOLEANS)
    output_attentions = output_attentions or _records_weights(module, output_attentions)
    q, k, v = _tensors.autocast(query=query, key=key, value=value)
    (batch, _, queries, dim), (kv_batch, _, keys, _) = q.shape, k.shape
    if batch != kv_batch:  # learned queries, shared by the batch
        q, k, v = (x.expand(max(batch, kv_batch), -1, -1, -1) for x in (q, k, v))

    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options = _masks.visibility(attention_mask, queries, keys, causal, sliding_window)
    if position_bias is not None:
        _tensors.expect_constants(position_bias=position_bias)
        bias = _tensors.with_rank(position_bias, 4)
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if s_aux is not None:
        _tensors.expect_constants(s_aux=s_aux)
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
            return call(_ops.RAGGED_ATTENTION, {**options, "quantize": quantize})[None], None
        same = _sequence_ids(cu_seq_lens_q, q)[:, None] == _sequence_ids(cu_seq_lens_k, k)
        options["mask"] = same if options.get("mask") is None else same & options["mask"]

    options.update(q=q, k=k)
    weights = None
    if output_attentions:
        if needs_grad:
            raise NotImplementedError("fastattn supports output_attentions only under no_grad()")
        options["seed"] = draw_seed() if dropout else None
        weights = call(_ops.ATTENTION_WEIGHTS, options)
    options.update(v=v, quantize=quantize)
    # Models make q by transposing (batch, length, heads, dim), so a result like it needs no copy.
    like = None if q.is_contiguous() or dim != v.shape[3] else q
    return call(_ops.ATTENTION, options, like=like).transpose(1, 2).contiguous(), weights


def _records_weights(module: torch.nn.Module, passed: bool | None) -> bool:
    """Whether the caller wants the weights. Some models, such as GPT-2, do not pass that on."""
    is_compiling = torch.compiler.is_compiling()
    recorded = _active_collector.global_var if is_compiling else _active_collector.get()
    if recorded is not None:
        return any(name.endswith("attentions") for name in recorded)
    return passed is None and getattr(getattr(module, "config", None), "output_attentions", False)


def _sequence_ids(offsets: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(x.shape[2]), right=True)


for _quantize, _name in _NAMES.items():
    _add_backend(_name, _quantize)
