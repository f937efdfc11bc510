"""Layer norms and RMS norms over the last axis, each as one call of the kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _kernels
from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import layouts, table
from fastattn.integrations.torch._operators import tensors


class KernelNorm(table.Converted):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        y = self._normed(*args) if len(args) == 1 and not kwargs else None
        return super().forward(*args, **kwargs) if y is None else y

    def _normed(self, x: Tensor) -> Tensor | None:
        weight, bias, eps = self._parameters.get("weight"), self._parameters.get("bias"), _eps(self)
        if weight is None or eps is None or not tensors.is_plain(x, weight, bias):
            return None
        if hasattr(type(self), "bias") or x.shape[-1:] != weight.shape:
            return None
        if not (_is_dense(x) and _is_dense(weight)):
            return None
        if bias is not None and not (_is_dense(bias) and bias.shape == weight.shape):
            return None
        out, size = layouts.new_floats([*x.shape]), len(weight)
        biases = 0 if bias is None else bias.data_ptr()
        operands = x.data_ptr(), x.numel() // size, size, weight.data_ptr(), biases
        _kernels.layer_norm_at(*operands, eps, isinstance(self, nn.LayerNorm), out.data_ptr())
        return out


class Norm(table.Rule, name="norm"):
    """transformers has a class of RMS norm for each family. The trial finds those that differ."""

    types = "torch.nn.modules.normalization.LayerNorm", "torch.nn.modules.normalization.RMSNorm"
    mixin, takes_root = KernelNorm, False

    def matches(self, cls: type) -> bool:
        is_known = cls.__module__.startswith("transformers.") and cls.__name__.endswith("RMSNorm")
        return is_known or cls in (nn.LayerNorm, nn.RMSNorm)

    def matches_forward(self, cls: type) -> bool:
        return table.is_stock(cls)

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        if names - {"bias"} != {"weight"} or module.weight.ndim != 1 or _eps(module) is None:
            return "it is not a plain norm over the last axis"
        return super().refusal(module, quantize)

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        x = table.seeded(2, 3, len(module.weight)) + 1
        yield from ((x * size,) for size in (1, _eps(module) ** 0.5))  # the second shows `eps`


def _eps(module: nn.Module) -> Any:
    return vars(module).get("eps", vars(module).get("variance_epsilon"))


def _is_dense(x: Tensor) -> bool:
    return bool(x.dtype is torch.float32 and x.is_contiguous())
