"""`accelerate`: any PyTorch model, on packed weights and our attention."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.integrations.torch._accelerate.conversion import convert
from fastattn.integrations.torch._accelerate.copying import owned_copy
from fastattn.integrations.torch._accelerate.report import explain

Model = TypeVar("Model", bound=nn.Module)


def accelerate(
    model: Model, quantize: Quantize = None, *, skip: Iterable[str] = (), inplace: bool = False
) -> Model:
    """A faster copy of `model`, for inference on the CPU. `explain` says what was converted.

    Args:
        model: A module on the CPU, in `eval()` mode. It shares nothing with the copy.
        quantize: Allows "int16" or "int8" arithmetic.
        skip: Names of submodules, as in `named_modules`, that stay as they are with their children.
        inplace: Convert and return `model` itself, and free each weight as it is packed.
    """
    checked_quantize(quantize)
    _expect_inference(model)
    skip = [skip] if isinstance(skip, str) else list(skip)
    names = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in skip if name not in names]:
        raise ValueError(f"skip must name submodules as named_modules does, got {unknown[0]!r}")
    with torch.inference_mode(False), torch.no_grad():
        fast: Model = model if inplace else owned_copy(model)
        convert(fast, quantize, skip)
    rows = explain(fast)
    if not any(row.arithmetic for row in rows):
        reasons = Counter(row.reason for row in rows).most_common(1)
        reason = reasons[0][0] if reasons else "it has no linear layer, convolution or attention"
        warnings.warn(f"accelerate converted nothing in this model: {reason}", stacklevel=2)
    return fast


def _expect_inference(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise TypeError(f"{name} is compiled or scripted; accelerate the plain module first")
        if module.training:
            raise ValueError(f"{name} is in training mode; call model.eval() first")
    for name, x in *model.named_parameters(prefix="model"), *model.named_buffers(prefix="model"):
        if not x.is_cpu:
            raise ValueError(f"{name} must be on the CPU, got a tensor on {x.device}")
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{name} is not initialised; run the model once first")
