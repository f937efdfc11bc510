"""What the source of a module's `forward` proves about the use of its children."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from fastattn.integrations import _modules, _tensors

_FUNCTIONS = {functional.relu: "relu", functional.gelu: "gelu_erf", functional.silu: "silu"}
_CLASSES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}
_OF_TRANSFORMERS = {
    "GELUActivation": "gelu_erf",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "fast_gelu",
    "SiLUActivation": "silu",
}
_MAPS = _modules.Linear, _modules.Conv1D
_DESCRIPTIONS = "dtype", "device", "shape"


@cache
def weights_read_by(cls: type) -> set[str]:
    """The children whose weight's values `forward`, or a method that it names, reads.

    A read that this misses is still right, but unpacks the weight each time.
    """
    found = set()
    for nodes in _methods(cls).values():
        harmless = [x.value for x in nodes if getattr(x, "attr", None) in _DESCRIPTIONS]  # type: ignore[attr-defined]
        harmless += [x.args[0] for x in nodes if _is_call_of(x, "isinstance")]  # type: ignore[attr-defined]
        for x in nodes:
            if isinstance(x, ast.Attribute) and x.attr == "weight" and x not in harmless:
                found.add(_own(x.value) or "")
    return found


def fuse_activations(parent: nn.Module) -> None:
    """Let each packed child apply the activation that is the only use of its result."""
    if "forward" in vars(parent) or hasattr(parent, "config_class"):  # its signature is inspected
        return
    if not any(isinstance(child, _MAPS) for child in parent.children()):
        return
    if type(parent).forward is nn.Sequential.forward:
        if type(parent) is nn.Sequential and any(_fused(*x) for x in pairwise(parent)):
            parent.forward = FusedSequence(parent, [])
        return
    for method in _methods(parent.__class__).keys() - vars(parent).keys():
        if pairs := [
            (linear, activation)
            for linear, activation in _activated(parent.__class__, method)
            if _fused(getattr(parent, linear, None), getattr(parent, activation, None))
        ]:
            setattr(parent, method, FusedForward(parent, pairs, method))


class FusedForward:
    """A method of the parent, on a stand-in for `self`. The children do not change."""

    def __init__(
        self, parent: nn.Module, pairs: list[tuple[str, str]], method: str = "forward"
    ) -> None:
        self.parent, self.pairs, self.method = parent, pairs, method

    @property
    def __signature__(self) -> inspect.Signature:
        find = _bound_signature if torch.compiler.is_compiling() else _known_signature
        return find(getattr(type(self.parent), self.method))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parent, function = self.parent, getattr(type(self.parent), self.method)
        if _tensors.is_traced():
            return function(parent, *args, **kwargs)
        stand_in = _StandIn(parent)
        for linear, activation in self.pairs:
            if both := _fused(getattr(parent, linear), getattr(parent, activation)):
                vars(stand_in).update({linear: both, activation: _unchanged})
        return function(stand_in, *args, **kwargs)


class FusedSequence(FusedForward):
    def __call__(self, input: Any) -> Any:  # noqa: A002  # PyTorch's name
        x, steps, may_fuse = input, list(self.parent), not _tensors.is_traced()
        while steps:
            step = steps.pop(0)
            if may_fuse and steps and (both := _fused(step, steps[0])):
                step = both
                del steps[0]
            x = step(x)
        return x


class _StandIn:
    def __init__(self, parent: nn.Module) -> None:
        self.__parent = parent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__parent, name)


def _bound_signature(function: Any) -> inspect.Signature:
    return inspect.signature(partial(function, None))


_known_signature = cache(_bound_signature)  # transformers' feed-forward layers ask in every call


def _unchanged(x: Tensor) -> Tensor:
    return x


def _fused(linear: Any, activation: Any) -> Callable[[Tensor], Tensor] | None:
    """activation(linear(x)) in one pass, if the kernel has that function and no hook is between."""
    if not isinstance(linear, _MAPS) or _is_watched(linear):
        return None
    if (name := _kernel_name(activation)) is None:
        return None
    return lambda x: activation(linear(x)) if (y := linear.product(x, name)) is None else y


def _kernel_name(activation: Any) -> str | None:
    cls = type(activation)
    if not isinstance(activation, torch.nn.Module):
        return next((name for known, name in _FUNCTIONS.items() if known is activation), None)
    if _is_watched(activation):
        return None
    if cls.__module__ == "transformers.activations":
        return _OF_TRANSFORMERS.get(cls.__name__)
    return _GELUS.get(activation.approximate) if cls is nn.GELU else _CLASSES.get(cls)


def _is_watched(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )


@cache
def _methods(cls: type[nn.Module]) -> dict[str, list[ast.AST]]:
    """The syntax of `forward`, and of each method that it names, directly or not."""
    found, names = {}, ["forward"]
    for name in names:
        if nodes := list(_nodes(getattr(cls, name, None))):
            found[name] = nodes
            names += {x for x in map(_own, nodes) if x and x not in names}
    return found


@cache
def _activated(cls: type, method: str) -> list[tuple[str, str]]:
    """Each (f, g) that `method` names only in `self.g(self.f(x))`, or `y = self.f(x)` and then
    `y = self.g(y)`. There are none unless its only use of `self` is to read attributes.
    """
    nodes, function = _methods(cls)[method], inspect.getattr_static(cls, method)
    if not isinstance(nodes[0], ast.FunctionDef) or nodes[0].decorator_list:
        return []
    names = Counter(x.id for x in nodes if isinstance(x, ast.Name))
    reads = Counter(_own(x) for x in nodes if _own(x) and isinstance(x.ctx, ast.Load))  # type: ignore[attr-defined]
    if names["super"] or names["self"] != reads.total() or hasattr(function, "__wrapped__"):
        return []
    pairs = [(_callee(x.args[0]), _callee(x)) for x in nodes if _callee(x)]  # type: ignore[attr-defined]
    blocks = (x.body for x in nodes if isinstance(x, ast.FunctionDef | ast.If | ast.For))
    for first, second in (pair for block in blocks for pair in pairwise(block)):
        match first, second:
            case (
                ast.Assign([ast.Name(made)], inner),
                ast.Assign([ast.Name(replaced)], ast.Call(args=[ast.Name(used)]) as outer),
            ) if made == used == replaced:
                pairs.append((_callee(inner), _callee(outer)))
    return [(f, g) for f, g in pairs if f and g and reads[f] == reads[g] == 1]


def _nodes(function: Any) -> Iterator[ast.AST]:
    """The syntax of a function, from its `def` down. It is empty if there is no source."""
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))).body[0])
    except (OSError, TypeError, SyntaxError):
        return iter(())


def _own(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def _callee(node: ast.AST) -> str | None:
    """The name in `self.name(x)`."""
    match node:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return _own(function)
    return None


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name
