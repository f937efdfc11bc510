"""Convolutions."""

from torch import nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.table import Rule


class Convolution(Rule, name="convolution"):
    types, kind = ("torch.nn.modules.conv._ConvNd",), "convolution"

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return "fastattn has no kernel for this convolution"
