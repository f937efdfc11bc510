"""Attention that takes its function from transformers' registry, and is set to "sdpa".

Our function stands in for that one exactly. It gets the same masks, follows the same flags, and
hands over every call that it cannot take, so nothing need be known about the model around it.
"""

import inspect
import sys
from collections.abc import Iterable
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.rules.attention import Attention, AttentionRule
from fastattn.integrations.torch._accelerate.table import Status, arithmetic_status
from fastattn.integrations.torch._operators import tensors
from fastattn.integrations.transformers import _backend, _masks

NAME = "fastattn_sdpa"
_CHOSEN = {"fastattn": None} | {name: quantize for quantize, name in _backend.NAMES.items()}
# Arguments that "sdpa" reads, in this or a later release of transformers, and that we do not.
_LEFT_TO_SDPA = {"softcap", "s_aux", *inspect.signature(sdpa_attention_forward).parameters}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if kwargs.get("indices") is not None and attention_mask is not None:
        # Sparse attention makes a mask of its indices, and a boolean one only for the name "sdpa".
        is_additive = attention_mask.is_floating_point()
        attention_mask = attention_mask == 0 if is_additive else attention_mask
    operands = query, key, value, attention_mask
    if (
        not (isinstance(module, Attention) and query.is_cpu)
        or dropout
        or query.dtype is torch.float64
        or any(map(tensors.needs_grad, (*operands, position_bias)))
        or any(kwargs[name] is not None for name in kwargs if name in _LEFT_TO_SDPA)
    ):
        mask = attention_mask.filled() if type(attention_mask) is _masks.LazyMask else operands[3]
        kwargs.update(dropout=dropout, scaling=scaling, is_causal=is_causal)
        return sdpa_attention_forward(
            module, query, key, value, mask, position_bias=position_bias, **kwargs
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = {"position_bias": position_bias, "output_attentions": kwargs.get("output_attentions")}
    key, quantize = module._keys_to_round(query, key)
    operands = query, key, value, attention_mask
    return _backend.attention(quantize, module, *operands, 0, scaling, causal, **options)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _masks.make_sdpa_mask)


class Sdpa(AttentionRule, name="sdpa"):
    rank = 1
    subtracts_key_bias = True

    def matches(self, cls: type) -> bool:
        """Whether `forward` looks up the registry. A mistake here would cost only speed."""
        forwards = _code_of(vars(x).get("forward") for x in cls.__mro__)
        return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in forwards)

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        name = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if name in ("sdpa", NAME) and _asks_for_sdpa(type(module).__module__):
            return 'its model acts on the name "sdpa", which therefore cannot be changed'
        is_known = name in ("sdpa", NAME, *_CHOSEN)
        return "" if is_known else f'its attention is set to "{name}", and only "sdpa" is replaced'

    def prepare(self, module: nn.Module) -> None:
        super().prepare(module)
        if (name := module.config._attn_implementation) == "fastattn":
            module.config._attn_implementation_internal = _backend.NAMES[module._attends_in]
        elif name not in _CHOSEN:
            module.config._attn_implementation_internal = NAME

    def status(self, module: nn.Module) -> Status:
        if (name := module.config._attn_implementation) in _CHOSEN:
            chosen, _ = arithmetic_status(_CHOSEN[name])
            return chosen, "" if _CHOSEN[name] == module._quantize else f'it is set to "{name}"'
        if name == NAME:
            return super().status(module)
        return None, f'its attention has since been set to "{name}"'


@cache
def _asks_for_sdpa(family: str) -> bool:
    """Whether a method in this Python module has the constant "sdpa", to compare the name with."""
    classes = (x for x in vars(sys.modules[family]).values() if inspect.isclass(x))
    methods = _code_of(y for x in classes if x.__module__ == family for y in vars(x).values())
    constants = (x for code in methods if code.co_name != "__init__" for x in code.co_consts)
    return any(x == "sdpa" or (isinstance(x, tuple | frozenset) and "sdpa" in x) for x in constants)


def _code_of(members: Iterable[Any]) -> list[CodeType]:
    return [inspect.unwrap(x).__code__ for x in members if inspect.isfunction(x)]
