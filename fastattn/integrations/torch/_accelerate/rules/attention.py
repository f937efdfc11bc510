"""What the rules for attention share, and the reason for leaving attention that has no rule."""

import inspect
import re

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.table import Converted, Rule, Status, arithmetic_status

# int16 moves a logit by about |q| |k| scale / 80,000: by 0.001 for heads of 64 such features.
_LARGE_BIAS = 3
_KEY_LAYERS = "k_proj", "key"
_ROTATION = re.compile(r"(?i)rotary|rotat|rope|freq|(\b|_)(cos|sin)(\b|_)|^position_embeddings")


class Attention(Converted):
    _attends_in: Quantize = None
    _biased_keys: str | None = None  # the layer whose bias alone keeps attention out of int16

    def _keys_to_round(self, query: Tensor, key: Tensor) -> tuple[Tensor, Quantize]:
        """Keys, as (batch, heads, length, dim), that give the same weights, and their arithmetic.

        q . (k - b) differs from q . k by the same amount for every key, which a softmax with no cap
        or sink ignores. b is a constant, and not one of the keys, so what is hidden stays hidden.
        """
        # A decoding step is too short for integers, and would copy its whole cache.
        if not self._biased_keys or query.shape[2] == 1 or key.dtype is not torch.float32:
            return key, self._attends_in
        bias, (_, heads, _, dim) = getattr(self, self._biased_keys).bias, key.shape
        if bias is None or bias.shape != (heads * dim,):
            return key, self._attends_in
        return key - bias.detach().view(heads, 1, dim), "int16"


class AttentionRule(Rule):
    kind, mixin = "attention", Attention
    subtracts_key_bias = False  # whether its keys go through `_keys_to_round`

    def prepare(self, module: nn.Module) -> None:
        vectors = ((name, x.float()) for name, x in module.named_parameters() if x.ndim == 1)
        large = [name for name, x in vectors if not x.square().mean().sqrt() <= _LARGE_BIAS]
        module._attends_in = "int16" if module._quantize and not large else None
        layer = next((x for x in _KEY_LAYERS if large == [f"{x}.bias"]), None)
        is_curable = (
            self.subtracts_key_bias and module._quantize and layer and _keeps_key_bias(module)
        )
        module._biased_keys = layer if is_curable else None

    def status(self, module: nn.Module) -> Status:
        if any(x.dtype is torch.float64 for x in module.parameters()):
            return None, "it computes in float64"
        attends_in: Quantize = "int16" if module._biased_keys else module._attends_in
        if module._quantize and not attends_in:
            return "float32", "its biases or gains are so large that integers would blur its keys"
        arithmetic, reason = arithmetic_status(attends_in)
        if module._quantize == "int8" and not reason:
            reason = "int8 attention would add more error than all the linear layers do"
        return arithmetic, reason


def _keeps_key_bias(module: nn.Module) -> bool:
    """Whether the keys seem to reach attention as they were projected, with no norm or rope.

    Rope turns the bias by another angle for each key, so no one vector cancels it. A wrong yes
    leaves the weights' definition as it is, but lets integers blur the keys.
    """
    if not all(isinstance(x, nn.Linear | nn.Dropout) for x in module.children()):
        return False
    classes = (x for x in type(module).__mro__ if x not in Attention.__mro__)
    methods = (y for x in classes for y in vars(x).values() if inspect.isfunction(y))
    codes = (inspect.unwrap(x).__code__ for x in methods)
    names = [name for code in codes for name in code.co_names + code.co_varnames]
    settings = getattr(getattr(module, "config", None), "__dict__", {})
    return not any(map(_ROTATION.search, [*names, *(x for x in settings if settings[x])]))


class OwnAttention(Rule, name="own attention"):
    kind, rank = "attention", 0

    def matches(self, cls: type) -> bool:
        return cls.__name__.endswith(("Attention", "Attention2d", "Attn"))

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return "its class computes attention in a way for which there is no rule"
