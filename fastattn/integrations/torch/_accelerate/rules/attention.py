"""What the rules for attention share, and the reason for leaving attention that has no rule."""

from torch import nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.table import Converted, Rule, Status, arithmetic_status

# int16 moves a logit by about |q| |k| scale / 80,000: by 0.001 for heads of 64 such features.
_LARGE_BIAS = 3


class Attention(Converted):
    _attends_in: Quantize = None


class AttentionRule(Rule):
    kind, mixin = "attention", Attention

    def prepare(self, module: nn.Module) -> None:
        vectors = (x.float() for x in module.parameters() if x.ndim == 1)
        is_safe = all(x.square().mean().sqrt() <= _LARGE_BIAS for x in vectors)
        module._attends_in = "int16" if module._quantize and is_safe else None

    def status(self, module: nn.Module) -> Status:
        if module._quantize and not module._attends_in:
            return "float32", "its biases or gains are so large that integers would blur its keys"
        arithmetic, reason = arithmetic_status(module._attends_in)
        if module._quantize == "int8" and not reason:
            reason = "int8 attention would add more error than all the linear layers do"
        return arithmetic, reason


class OwnAttention(Rule, name="own attention"):
    kind, rank = "attention", 0

    def matches(self, cls: type) -> bool:
        return cls.__name__.endswith(("Attention", "Attention2d", "Attn"))

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return "its class computes attention in a way for which there is no rule"
