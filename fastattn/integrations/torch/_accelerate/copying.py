"""A copy of a model that shares nothing with it."""

import copy
import dis
import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fastattn.integrations.torch._accelerate import table

Memo = dict[int, Any]  # `deepcopy`'s: from the id of each object that the model holds to its copy
_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]
_ADVICE = "so the model cannot be copied; pass inplace=True"


def owned_copy(model: nn.Module) -> Any:
    """A hook's owner is copied if the model holds it, and is shared if it does not."""
    memo: Memo = {}
    fast = copy_without_hooks(model, memo)
    for name, module in model.named_modules(prefix="model"):
        for hooks in (getattr(module, x) for x in _HOOKS):
            memo[id(hooks)].update({key: _rebound(x, memo, name) for key, x in hooks.items()})
        if parametrize.is_parametrized(module):
            table.set_class(memo[id(module)], type(module).__bases__[0])
        # Accelerate's `dispatch_model` wraps `to` in a closure, only to warn against calling it.
        for key in [key for key, x in vars(module).items() if _only_warns(x)]:
            delattr(memo[id(module)], key)
    # `deepcopy` takes functions and weak references as they are, still bound to the original.
    for holder in memo[id(memo)]:
        if isinstance(holder, dict | list | tuple | set):
            for x in gc.get_referents(holder):
                if isinstance(x, FunctionType | MethodType | BuiltinMethodType | weakref.ref):
                    _expect_unbound(getattr(x, "__func__", x), memo, "an attribute")
    return fast


def copy_without_hooks(model: nn.Module, memo: Memo) -> Any:
    # Parameter's own copy loses attributes, and calls the constructor of a subclass.
    parameters = [x for x in model.parameters() if issubclass(type(x), nn.Parameter)]
    memo |= {
        id(x): Tensor._make_subclass(type(x), x.detach().clone(), x.requires_grad)
        for x in parameters
    }
    memo |= {id(getattr(module, x)): OrderedDict() for module in model.modules() for x in _HOOKS}
    try:
        with _WithoutHistory():
            fast, attributes = copy.deepcopy((model, [vars(x) for x in parameters]), memo)
    except (TypeError, copy.Error) as error:
        raise TypeError(f"{error}, {_ADVICE}") from error
    for x, state in zip(parameters, attributes, strict=True):
        memo[id(x)].__dict__.update(state)
    return fast


class _WithoutHistory(TorchFunctionMode):  # type: ignore[misc]
    """Lets `deepcopy` take a tensor that has a gradient history, by leaving that behind."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _rebound(x: Any, memo: Memo, name: str) -> Any:
    """A hook, or a part of one, bound to the copy wherever it was bound to the model."""
    if id(x) in memo:
        return memo[id(x)]
    again = partial(_rebound, memo=memo, name=name)
    if isinstance(x, MethodType):
        return MethodType(again(x.__func__), memo.get(id(x.__self__), x.__self__))
    if isinstance(x, _WrappedHook):
        return _WrappedHook(again(x.hook), again(x.module()) if x.with_module else None)
    if type(x) is partial:
        keywords = {key: again(value) for key, value in x.keywords.items()}
        return partial(again(x.func), *map(again, x.args), **keywords)
    _expect_unbound(x, memo, f"a hook of {name}")
    return x


def _expect_unbound(x: object, memo: Memo, what: str) -> None:
    if not _only_warns(x) and any(id(y) in memo for y in _captured(x, set())):
        name = getattr(x, "__qualname__", type(x).__name__)
        raise ValueError(f"{what}, {name}, closes over a part of the model, {_ADVICE}")


def _captured(x: Any, seen: set[int]) -> Iterator[object]:
    """The objects that a function, or the like, is bound to."""
    parts: list[Any] = []
    if isinstance(x, FunctionType):
        names = (y.argval for y in dis.get_instructions(x) if y.opname == "LOAD_GLOBAL")
        yield from (y for y in map(x.__globals__.get, names) if isinstance(y, nn.Module | Tensor))
        parts = gc.get_referents(*x.__closure__ or (), x.__defaults__, x.__kwdefaults__)
    elif isinstance(x, MethodType | BuiltinMethodType):
        parts = [x.__self__]
    elif isinstance(x, partial):
        parts = [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, weakref.ref):
        parts = [x()]
    elif callable(x) and not isinstance(x, type | nn.Module):
        parts = list(getattr(x, "__dict__", {}).values())
    for part in (y for y in parts if id(y) not in seen):
        seen.add(id(part))
        yield from (part, *_captured(part, seen))
        if isinstance(part, dict | list | tuple):
            yield from (
                y for y in gc.get_referents(part) if isinstance(y, nn.Module | nn.Parameter)
            )


def _only_warns(x: object) -> bool:
    return isinstance(x, FunctionType) and hasattr(x, "_accelerate_added_attribute")
