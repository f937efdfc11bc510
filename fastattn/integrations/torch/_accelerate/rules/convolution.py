"""`nn.Conv1d` and `nn.Conv2d`, as a packed linear layer over windows."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import layouts, table, weights
from fastattn.integrations.torch._accelerate.rules.linear import Packed
from fastattn.integrations.torch._operators import tensors
from fastattn.layers.convolution import Axis

_FEWEST_OUTPUTS = 48  # in a group. Fewer leave too many lanes of the widest strip idle


class PackedConvolution(Packed):
    def forward(self, input: Tensor) -> Tensor:  # noqa: A002  # PyTorch's name
        if torch.jit.is_tracing() and type(self.weight) is weights.PackedWeight:
            return self._conv_forward(input, self.weight.clone(), self.bias)
        y = self._convolved(input)
        return super().forward(input) if y is None else layouts.as_pytorch_would(y, input)

    def _weight(self) -> Any:
        return self._parameters.get("weight")

    def _convolved(
        self,
        x: Tensor,
        gains: Tensor | None = None,
        shifts: Tensor | None = None,
        activation: str = "identity",
        residual: Tensor | None = None,
        join: str = "add",
    ) -> Tensor | None:
        """activation(gains * self(x) + shifts) and the residual, with channels last in memory.

        None means that PyTorch must compute it, as in `weights.product`.
        """
        self._expect_inference()
        if not tensors.is_plain(x, bias := self.bias, gains, shifts, residual):
            return None
        if not (dtype := weights.result_type(x, weight := self._weight())):
            return None
        if weight.matrix.settings[-2:] != (self.kernel_size, self.groups) or not self._is_plain():
            return None
        ends = self._reversed_padding_repeated_twice[::-1]
        steps = zip(
            self.kernel_size, self.stride, self.dilation, ends[1::2], ends[::2], strict=True
        )
        axes, layer = [Axis(*step) for step in steps], weight.matrix.linear
        shape = (len(x), layer.shape[0], *map(Axis.windows, axes, x.shape[2:]))
        if x.ndim != weight.ndim or x.shape[1] != layer.inputs or min(*shape, x.numel()) < 1:
            return None
        if not (bias is None or bias.shape == shape[1:2]):
            return None
        if residual is not None and (residual.shape, residual.dtype) != (shape, dtype):
            return None
        if gains is not None:
            bias = shifts if bias is None else torch.addcmul(shifts, bias, gains)
        bias, gains = (
            y if y is None else tensors.as_array("bias", y.float().contiguous())
            for y in (bias, gains)
        )
        added = residual if residual is None else layouts.channels_last(residual)
        y = layer.convolve(layouts.channels_last(x), axes, bias, gains, activation, added, join)
        return layouts.channels_first(y).to(dtype)

    def _is_plain(self) -> bool:
        """Whether its settings have the form that its constructor gives them, and still agree."""
        steps = self.stride, self.dilation
        if not all(type(x) is tuple and len(x) == len(self.kernel_size) for x in steps):
            return False
        ends = self._reversed_padding_repeated_twice[::-1]
        totals = [after + before for after, before in zip(ends[::2], ends[1::2], strict=True)]
        reaches = [(n - 1) * d for n, d in zip(self.kernel_size, self.dilation, strict=True)]
        agrees = {"same": totals == reaches, "valid": not any(totals), tuple(ends[::2]): True}
        return self.padding_mode == "zeros" and any(self.padding == x for x in agrees if agrees[x])


class Convolution(table.Rule, name="convolution"):
    types = "torch.nn.modules.conv.Conv1d", "torch.nn.modules.conv.Conv2d"
    kind, mixin = "convolution", PackedConvolution
    weight: ClassVar[str | None] = "weight"

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        if module.padding_mode != "zeros":
            return f'it pads by "{module.padding_mode}"'
        if type(module)._conv_forward not in (nn.Conv1d._conv_forward, nn.Conv2d._conv_forward):
            return "its class has a forward of its own"
        is_depthwise = 1 < module.groups == module.in_channels == module.out_channels
        if is_depthwise and len(module.kernel_size) > 1:
            return "PyTorch is faster on a depthwise convolution of an image"
        if not is_depthwise and module.out_channels < _FEWEST_OUTPUTS * module.groups:
            return f"PyTorch is faster with under {_FEWEST_OUTPUTS} outputs in a group"
        return super().refusal(module, quantize)

    def settings(self, module: nn.Module, quantize: Quantize, *rest: Any) -> weights.Settings:
        settings = super().settings(module, "int16" if quantize else None, *rest)
        return settings._replace(taps=module.kernel_size, groups=module.groups)

    def status(self, module: nn.Module) -> table.Status:
        arithmetic, reason = super().status(module)
        if (arithmetic, module._quantize) == ("int16", "int8"):
            reason = "int8 convolutions would add more error than all the linear layers do"
        return arithmetic, reason

    def packed(self, module: nn.Module) -> Any:
        return module._weight()


class NormedConvolution(PackedConvolution):
    """Its parameters stay as they are, and the weight that they make is packed beside them."""

    def _weight(self) -> Any:
        if not _is_weight_normed(self) or not tensors.is_plain(*self.parameters()):
            return None
        sources, memo = [*self.parametrizations.weight.parameters()], table.memo(self)
        known, weight = memo.get("weight", ([], None))
        if not known or not all(map(_is_same, sources, known)):
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                settings = self._rule.settings(self, self._quantize, False, "a convolution")
                weights.pack(weight := nn.Parameter(), self.weight, settings)
                memo["weight"] = [x.clone() for x in sources], weight
        return weight


class WeightNormed(Convolution, name="weight-normed convolution"):
    mixin, weight, rank = NormedConvolution, None, 1

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return super().refusal(module, quantize) if _is_weight_normed(module) else "no weight norm"


class OtherConvolution(table.Rule, name="other convolution"):
    types, kind, rank = ("torch.nn.modules.conv._ConvNd",), "convolution", 0

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return "there is no kernel for a transposed or three-dimensional convolution"


def _is_weight_normed(module: nn.Module) -> bool:
    steps = module.parametrizations.weight if parametrize.is_parametrized(module, "weight") else []
    return [*map(type, steps)] == [parametrizations._WeightNorm]


def _is_same(x: Tensor, y: Tensor) -> bool:
    return bool(x.dtype == y.dtype and torch.equal(x, y))
