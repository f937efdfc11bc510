"""PyTorch's transformer encoder, whose short cuts would treat a frozen model differently."""

import torch
from torch import nn

from fastattn.integrations.torch._accelerate.table import Converted, Rule


class EncoderLayer(Rule, name="encoder layer"):
    types = ("torch.nn.modules.transformer.TransformerEncoderLayer",)

    def prepare(self, module: nn.Module) -> None:
        module.activation_relu_or_gelu = 0  # turns off a fused path that never calls its layers


class NestsWithoutGradients(Converted):
    """Nesting drops every key whose float mask is not zero. PyTorch nests only if no gradient is
    needed, and a frozen model never needs one.
    """

    @property
    def use_nested_tensor(self) -> bool:
        return bool(vars(self).get("use_nested_tensor")) and not torch.is_grad_enabled()

    @use_nested_tensor.setter
    def use_nested_tensor(self, value: bool) -> None:
        self.__dict__["use_nested_tensor"] = value


class Encoder(Rule, name="encoder"):
    types, mixin = ("torch.nn.modules.transformer.TransformerEncoder",), NestsWithoutGradients

    def refusal(self, module: nn.Module, quantize: object) -> str:
        return ""  # `forward` is not replaced, so a subclass may have its own
