"""Rewriting a trace, so that each layer takes over the steps that follow it.

Those are a norm, an activation, and a residual or a gate. Convolutions leave their channels last in
memory, until a result leaves the block or enters a module that might `view` it.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fastattn.integrations.torch._accelerate import layouts, table
from fastattn.integrations.torch._accelerate.rules.convolution import PackedConvolution
from fastattn.integrations.torch._accelerate.rules.linear import PackedLinear
from fastattn.integrations.torch._accelerate.tracing import LIBRARIES, Trace, is_plain_call
from fastattn.integrations.torch._operators import tensors
from fastattn.layers.convolution import group_norm

_FUNCTIONS = {functional.relu: "relu", functional.gelu: "gelu_erf", functional.silu: "silu"}
_ACTIVATIONS = {  # by the name of a class of PyTorch or transformers
    "relu": "ReLU",
    "relu6": "ReLU6",
    "hswish": "Hardswish",
    "silu": "SiLU SiLUActivation",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "gelu_erf": "GELU GELUActivation",
    "gelu_tanh": "GELUTanh NewGELUActivation FastGELUActivation",
    "fast_gelu": "QuickGELUActivation",
}
_KERNELS = {name: kernel for kernel, names in _ACTIVATIONS.items() for name in names.split()}
_JOINS = {operator.add: "add", operator.iadd: "add", operator.mul: "multiply"}
_FROZEN_EPS = 1e-5  # of transformers' frozen batch norms, which have no attribute for it


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass
class Chain:
    """A layer and the steps after it: in one pass if the kernel takes the call, else one by one."""

    layer: nn.Module
    norm: Any = _unchanged
    activation: Callable[[Tensor], Tensor] = _unchanged
    kernel: str = "identity"  # the kernels' name for the activation
    combine: Any = None  # the function of the result and the second argument
    join: str = "add"

    def __call__(self, x: Tensor, other: Any = None) -> Tensor:
        y = None
        if isinstance(self.layer, PackedLinear):
            y = self.layer._product(x, self.kernel, 0, 0, other, self.join)
        elif isinstance(self.layer, PackedConvolution):
            y = self._convolved(x, other)
        if y is not None:
            return y
        y = self.norm(self.layer(x))
        if self.join == "add_first":
            return self.activation(self.combine(y, other))
        return self.combine(self.activation(y), other) if self.combine else self.activation(y)

    def _convolved(self, x: Tensor, other: Any) -> Tensor | None:
        norm, affine = self.norm, [None, None]
        if norm is not _unchanged:
            state = *norm._parameters.values(), *norm._buffers.values()
            channels = {(self.layer.out_channels,), ()}
            if not tensors.is_plain(x, *state) or x.dtype is not torch.float32:
                return None
            if any(y is not None and y.shape not in channels for y in state):
                return None
        if type(norm) is nn.GroupNorm:
            if (y := self.layer._convolved(x)) is not None:
                rows = layouts.channels_last(y).reshape(len(y), -1, y.shape[1])
                weight, bias = (z.detach().float().numpy() for z in (norm.weight, norm.bias))
                group_norm(rows, norm.num_groups, weight, bias, norm.eps, self.kernel)
            return y
        if norm is not _unchanged:
            gains = norm.weight * (norm.running_var + getattr(norm, "eps", _FROZEN_EPS)).rsqrt()
            affine = [gains, norm.bias - norm.running_mean * gains]
        return self.layer._convolved(x, *affine, self.kernel, other, self.join)


def kind_of(step: Any) -> str | None:
    return table.kind_of(step) if isinstance(step, nn.Module) else None


def fuse(trace: Trace) -> bool:
    """Put a Chain in the place of each layer and its followers. Say whether that gains anything."""
    gains = False
    for node in [x for x in trace.graph.nodes if x.op == "call_module"]:
        kind = kind_of(layer := trace.steps[node.target])
        if kind in ("linear", "convolution") and is_plain_call(layer) and len(node.args) == 1:
            gains |= _chain_from(node, trace, Chain(layer), kind) or kind == "convolution"
    return gains


def _chain_from(node: fx.Node, trace: Trace, chain: Chain, kind: str) -> bool:
    nodes, others = [node], []
    while len(nodes[-1].users) == 1:
        last, (user,) = nodes[-1], nodes[-1].users
        step, is_unary = (
            _callee(user, trace),
            user.args == (last,) and not any(user.kwargs.values()),
        )
        if not _nothing_writes_between(last, user, trace):
            break
        if is_unary and last is node and kind == "convolution" and _is_foldable_norm(step):
            chain.norm = step
        elif is_unary and chain.activation is _unchanged and (kernel := _kernel_of(step)):
            if chain.join == "multiply":
                break
            chain.activation, chain.kernel = step, kernel
            chain.join = "add_first" if chain.combine else chain.join
        elif not chain.combine and type(chain.norm) is not nn.GroupNorm and _is_join(user, last):
            if step is operator.mul and chain.activation is _unchanged:
                break
            chain.combine, chain.join = step, _JOINS[step]
            others = [x for x in user.args if x is not last]
        else:
            break
        nodes.append(user)
    with trace.graph.inserting_after(nodes[-1]):
        fused = trace.graph.call_module(trace.named(chain), (*node.args, *others))
    nodes[-1].replace_all_uses_with(fused)
    for old in reversed(nodes):
        trace.graph.erase_node(old)
    return len(nodes) > 1


def _callee(node: fx.Node, trace: Trace) -> Any:
    return trace.steps[node.target] if node.op == "call_module" else node.target


def _is_join(node: fx.Node, result: fx.Node) -> bool:
    """Whether it adds a tensor to the result, or multiplies the two, and writes to no other."""
    if node.target not in _JOINS or len(node.all_input_nodes) != 2:
        return False
    return bool(node.target is not operator.iadd or node.args[0] is result)


def _nothing_writes_between(first: fx.Node, last: fx.Node, trace: Trace) -> bool:
    """A chain runs where its last step stood, so its input must still be as it was."""
    while (first := first.next) is not last:
        step = _callee(first, trace)
        is_layer = kind_of(step) in ("linear", "convolution") and is_plain_call(step)
        if not (
            isinstance(step, Chain) or _is_foldable_norm(step) or (is_layer and _is_ours(step))
        ):
            return False
    return True


def _is_ours(layer: nn.Module) -> bool:
    return isinstance(layer, table.Converted) or table.is_stock(type(layer))


def _is_stock_call(step: Any) -> bool:
    is_known = type(step).__module__.startswith(("torch.nn.", *LIBRARIES))
    return is_known and is_plain_call(step) and table.is_stock(type(step))


def _is_foldable_norm(step: Any) -> bool:
    if not _is_stock_call(step) or any(getattr(step, x, None) is None for x in ("weight", "bias")):
        return False
    is_frozen = type(step).__name__.endswith("FrozenBatchNorm2d")
    is_batch_norm = is_frozen or type(step) in (nn.BatchNorm1d, nn.BatchNorm2d)
    return type(step) is nn.GroupNorm or (is_batch_norm and step.running_var is not None)


def _kernel_of(step: Any) -> str | None:
    if not isinstance(step, nn.Module):
        return next((name for known, name in _FUNCTIONS.items() if known is step), None)
    if not _is_stock_call(step) or type(step).__module__.startswith(("timm.", "torchvision.")):
        return None
    is_tanh = type(step) is nn.GELU and step.approximate == "tanh"
    return "gelu_tanh" if is_tanh else _KERNELS.get(type(step).__name__)


def _takes_any_layout(step: Any) -> bool:
    """PyTorch's own modules do, and the libraries for images are written for channels last."""
    if not isinstance(step, nn.Module) or _kernel_of(step) or _is_foldable_norm(step):
        return True
    homes = (table.original_class(x).__module__ for x in step.modules())
    is_known = all(home.startswith(("torch.nn.", "timm.", "torchvision.")) for home in homes)
    return is_known and all(map(is_plain_call, step.modules()))


def as_function(trace: Trace) -> Callable[..., Any]:
    graph, strided = trace.graph, set[fx.Node]()
    first = next(iter(graph.nodes))
    for node in [*graph.nodes]:
        step, inputs = _callee(node, trace), strided.intersection(node.all_input_nodes)
        if node.op == "output" or not _takes_any_layout(step):
            for x in inputs:
                with graph.inserting_before(node):
                    restored = graph.call_function(layouts.as_pytorch_would, (x, first))
                node.replace_input_with(x, restored)
        elif inputs or (isinstance(step, Chain) and kind_of(step.layer) == "convolution"):
            strided.add(node)
            if node.op == "call_method" and node.target in ("view", "view_as"):
                node.target = node.target.replace("view", "reshape")
    code = graph.python_code("self")
    exec(code.src, names := dict(code.globals))
    return partial(names.pop("forward"), SimpleNamespace(**trace.steps))
