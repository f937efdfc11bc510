"""A copy of any PyTorch model, on packed linear maps and our attention."""

import copy
import inspect
import sys
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.integrations import _forwards, _modules, _weights

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, quantize: Quantize = None) -> Model:
    """A faster copy of `model`, for inference on the CPU.

    Its linear maps run on packed weights, and its attention on our kernel where the model lets
    that be chosen. `quantize` permits "int16" or "int8" arithmetic. `model` does not change, and
    shares with the copy the memory of every tensor that is not converted.
    """
    checked_quantize(quantize)
    _expect_inference(model)
    with torch.inference_mode(False), torch.no_grad():
        fast = _frozen_copy(model)
        _convert(fast, quantize)
        if "transformers.modeling_utils" in sys.modules:
            from fastattn.integrations.transformers import adopt

            adopt(fast, quantize)
    for module in fast.modules():
        _forwards.fuse_activations(module)
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # turns off a fused path that never calls its maps
        if module._parameters or module._buffers:
            module.register_load_state_dict_pre_hook(_stop_sharing)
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


def _frozen_copy(model: Model) -> Model:
    """New modules, configs and tensor objects, over the same memory and with the same hooks."""
    modules, kept = set(model.modules()), dict[int, Any]()
    for module in modules:
        for x in *module._parameters.values(), *module._buffers.values(), *vars(module).values():
            if isinstance(x, _weights.PackedWeight):
                kept[id(x)] = nn.Parameter(x.unpacked().contiguous(), requires_grad=False)
                kept[id(x)]._source = x.matrix and x.matrix.source
            elif isinstance(x, nn.Parameter):
                kept[id(x)] = nn.Parameter(x.detach(), requires_grad=False)
                vars(kept[id(x)]).update(vars(x) if type(x) is nn.Parameter else {})
            elif isinstance(x, Tensor):
                kept[id(x)] = x.detach()
        for hook in *module._forward_pre_hooks.values(), *module._forward_hooks.values():
            if not isinstance(getattr(hook, "__self__", None), nn.Module):
                kept[id(hook)] = hook  # a copy would record into a copy of its owner
    return copy.deepcopy(model, kept)


def _convert(model: nn.Module, quantize: Quantize) -> None:
    mixins = _mixins(model)
    weights = {module: module._parameters[mixin.WEIGHT] for module, mixin in mixins.items()}
    holders = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    holders.subtract(map(id, weights.values()))
    packed: dict[tuple[int, bool], Tensor] = {}
    for module, mixin in mixins.items():
        weight = weights[module]
        if holders[id(weight)]:
            # It is tied, so it must stay whole. A second copy pays only if that is smaller, and
            # can follow the first only if PyTorch counts the writes to it.
            if not quantize or weight.is_inference():
                continue
            weight.__class__ = _weights.TiedWeight
        if not isinstance(module, _modules.Packed):
            module.__class__ = _modules.packed_class(mixin, type(module))  # type: ignore[arg-type]
        module._quantize, key = quantize, (id(weight), mixin.TRANSPOSED)
        module._parameters[mixin.WEIGHT] = packed.get(key, weight)
        module.pack()
        packed[key] = module._parameters[mixin.WEIGHT]
        if isinstance(made := packed[key], _weights.PackedWeight) and made.matrix:
            made.matrix.source = _weights.source_of(weight)


def _mixins(model: nn.Module) -> dict[nn.Module, type[_modules.Packed]]:
    """The modules that can be converted, and how."""
    mixins = {module: mixin for module in model.modules() if (mixin := _mixin(module))}
    for parent in model.modules():
        if isinstance(parent, nn.MultiheadAttention):
            if not {parent, parent.out_proj} <= mixins.keys():
                mixins.pop(parent, None)
                mixins.pop(parent.out_proj, None)
        elif type(parent).forward is not nn.TransformerEncoderLayer.forward:
            for name, child in parent.named_children():
                if child in mixins and name in _forwards.weights_read_by(parent.__class__):
                    del mixins[child]
    return mixins


def _mixin(module: nn.Module) -> type[_modules.Packed] | None:
    mixins: dict[Any, type[_modules.Packed]] = {
        nn.Linear.forward: _modules.Linear,
        nn.MultiheadAttention.forward: _modules.MultiheadAttention,
    }
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        mixins[utilities.Conv1D.forward] = _modules.Conv1D
    cls = type(module).__bases__[1] if isinstance(module, _modules.Packed) else type(module)
    mixin = mixins.get(inspect.getattr_static(cls, "forward"))
    if mixin is None or "forward" in vars(module) or hasattr(module, "parametrizations"):
        return None
    if getattr(module, "bias_k", None) is not None or getattr(module, "add_zero_attn", False):
        return None
    is_plain = mixin.BIAS in module._parameters and not hasattr(cls, mixin.WEIGHT)
    return (
        mixin if is_plain and _weights.is_packable(module._parameters.get(mixin.WEIGHT)) else None
    )


def _stop_sharing(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Keep `load_state_dict` from writing to the original's memory. Pickles name this hook."""
    for name, x in *module._parameters.items(), *module._buffers.items():
        if prefix + name in state and x is not None and not isinstance(x, _weights.PackedWeight):
            x.data = x.detach().clone()
