"""Small blocks, in which a layer takes over the steps that follow it.

A block's `forward` is traced, with each child as one step. A trace misses side effects and optional
arguments, so only `nn.Sequential` and the classes of known libraries are traced.
"""

import inspect
import operator
from collections.abc import Iterator
from functools import partial, partialmethod
from itertools import product
from keyword import iskeyword
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import conversion, table
from fastattn.integrations.torch._accelerate.rules.linear import PackedLinear
from fastattn.integrations.torch._operators import tensors

_LIBRARIES = "transformers.", "timm.", "torchvision."
_FUNCTIONS = {functional.relu: "relu", functional.gelu: "gelu_erf", functional.silu: "silu"}
_ACTIVATIONS = {  # by the name of a class of those libraries, or of PyTorch
    "relu": "ReLU",
    "silu": "SiLU SiLUActivation",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "gelu_erf": "GELU GELUActivation",
    "gelu_tanh": "GELUTanh NewGELUActivation FastGELUActivation",
    "fast_gelu": "QuickGELUActivation",
}
_KERNELS = {name: kernel for kernel, names in _ACTIVATIONS.items() for name in names.split()}


class Fused(table.Converted):
    """Runs the traced program, which is made anew after any change to the block."""

    _program: Any = None  # the code and the children that were traced, and the function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training or tensors.is_traced() or torch.is_autocast_enabled("cpu"):
            return super().forward(*args, **kwargs)
        program, forward = self._program, table.original_class(self).forward
        if program is None or program[:2] != (forward, [*self._modules.items()]):
            run = None if conversion.trial(self._rule, self) else _fused_function(self)
            self._program = program = forward, [*self._modules.items()], run or forward
        return program[2](self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "training":
            self.__dict__.pop("_program", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_program"}


class Block(table.Rule, name="block"):
    mixin, rank, takes_root = Fused, 0, False

    def matches(self, cls: Any) -> bool:
        return _is_traceable(cls)

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return super().refusal(module, quantize) or ("" if _fused_function(module) else "no gain")

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]] | None:
        if (cls := table.original_class(module)) is nn.Sequential:
            return None  # its trace is certain
        widths = {n for child in module.children() if _is_layer(child) for n in child.weight.shape}
        count = len(inspect.signature(cls.forward).parameters) - 1
        return product(*zip(*(table.seeded(count, 2, 3, n) for n in sorted(widths)), strict=True))

    def prepare(self, module: nn.Module) -> None:
        forward = table.original_class(module).forward
        module._program = forward, [*module._modules.items()], _fused_function(module)


def _is_traceable(cls: Any) -> bool:
    if not (cls is nn.Sequential or cls.__module__.startswith(_LIBRARIES)):
        return False
    if not table.is_stock(nn.Sequential if cls.forward is nn.Sequential.forward else cls):
        return False
    arguments = inspect.signature(cls.forward).parameters.values()
    return all(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in arguments)


def _fused_function(block: nn.Module) -> Any:
    """The block's `forward` with its steps fused, or None if there is nothing to fuse."""
    is_plain = _is_traceable(table.original_class(block)) and not any(
        map(iskeyword, block._modules)
    )
    if not (is_plain and any(map(_is_layer, block.children()))) or (graph := _trace(block)) is None:
        return None
    fused = 0
    for node in [x for x in graph.nodes if x.op == "call_module"]:
        step = node.next
        if not _is_layer(block._modules[node.target]) or [*node.users] != [step]:
            continue
        if len(node.args) != 1 or step.args != (node,) or node.kwargs or any(step.kwargs.values()):
            continue
        is_module = step.op == "call_module"
        if _kernel_of(block._modules[step.target] if is_module else step.target):
            with graph.inserting_before(node):
                activation = graph.get_attr(step.target) if is_module else step.target.__name__
                operands = graph.get_attr(node.target), activation, *node.args
                step.replace_all_uses_with(graph.call_function(_activated, operands))
            graph.erase_node(step)
            graph.erase_node(node)
            fused += 1
    code = graph.python_code("self")
    exec(code.src, names := dict(code.globals))
    return names.pop("forward") if fused else None


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """fx would record `x += y` as `x + y`."""

    def _in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = partialmethod(_in_place, operator.iadd)
    __imul__ = partialmethod(_in_place, operator.imul)


def _trace(block: nn.Module) -> fx.Graph | None:
    """Run `forward` on a twin that has only the block's plain settings. fx's own tracer would patch
    `nn.Module`, for every thread.
    """
    tracer, cls = fx.proxy.GraphAppendingTracer(fx.Graph()), table.original_class(block)
    tracer.proxy = lambda node: _Proxy(node, tracer)

    def record(op: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return tracer.create_proxy(op, name, args, kwargs)

    inputs = [record("placeholder", x) for x in [*inspect.signature(cls.forward).parameters][1:]]
    state = {name: x for name, x in vars(block).items() if _is_setting(x)}
    for name, x in *block._parameters.items(), *block._buffers.items():
        state[name] = x if x is None else record("get_attr", name)
    children = block._modules.items()
    state["_modules"] = {
        k: x if x is None else partial(record, "call_module", k) for k, x in children
    }
    vars(twin := object.__new__(cls)).update(state)
    try:
        tracer.graph.output(tracer.create_arg(twin.forward(*inputs)))
        return tracer.graph if vars(twin) == state else None
    except Exception:  # it branches on its input, or reads something that the twin lacks
        return None


def _is_setting(x: object) -> bool:
    return isinstance(x, int | float | str | None) or inspect.isbuiltin(x) or inspect.isfunction(x)


def _is_layer(module: nn.Module | None) -> bool:
    rules = table.rules_for(table.original_class(module)) if module is not None else []
    return any(rule.kind == "linear" for rule in rules)


def _kernel_of(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        return _FUNCTIONS.get(activation)
    if not (cls := type(activation)).__module__.startswith(("torch.nn.", "transformers.")):
        return None
    if not table.is_stock(cls):
        return None
    is_tanh = cls is nn.GELU and activation.approximate == "tanh"
    return "gelu_tanh" if is_tanh else _KERNELS.get(cls.__name__)


def _activated(layer: nn.Module, activation: Any, x: Tensor) -> Tensor:
    """activation(layer(x)), in one pass unless a hook wants to see what lies between them."""
    activation = getattr(functional, activation) if isinstance(activation, str) else activation
    is_free = isinstance(layer, PackedLinear) and not any(map(_is_watched, (layer, activation)))
    y = layer._product(x, kernel) if is_free and (kernel := _kernel_of(activation)) else None
    return activation(layer(x)) if y is None else y


def _is_watched(step: Any) -> bool:
    return isinstance(step, nn.Module) and bool(
        step._forward_hooks
        or step._forward_pre_hooks
        or "forward" in vars(step)
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )
