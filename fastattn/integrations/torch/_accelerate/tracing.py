"""What a block's `forward` does, as a graph of calls of its children.

`forward` runs on a twin that has only the block's plain settings, since fx's own tracer would patch
`nn.Module` for every thread. A trace misses side effects and optional arguments, so only
`nn.Sequential` and the classes of known libraries are traced.
"""

import inspect
import operator
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

from torch import fx, nn
from torch.nn import functional

from fastattn.integrations.torch._accelerate import table

LIBRARIES = "transformers.", "timm.", "torchvision."
_DROPOUTS = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d


def is_traceable(cls: Any) -> bool:
    if not (cls is nn.Sequential or cls.__module__.startswith(LIBRARIES)):
        return False
    is_stock = table.is_stock(nn.Sequential if cls.forward is nn.Sequential.forward else cls)
    return is_stock and bool(argument_names(cls.forward))


@cache
def argument_names(forward: Callable[..., Any]) -> list[str]:
    """Those after `self`, or none unless all are required."""
    _, *rest = inspect.signature(forward).parameters.values()
    is_plain = all(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in rest)
    return [x.name for x in rest if is_plain]


def is_plain_call(module: Any) -> bool:
    """Whether calling it only runs its class's `forward`, for inference."""
    is_watched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not (
        is_watched or module.training or module._backward_hooks or module._backward_pre_hooks
    )


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """fx would record `x += y` as `x + y`."""

    def _in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = partialmethod(_in_place, operator.iadd)
    __imul__ = partialmethod(_in_place, operator.imul)


class Trace(fx.proxy.GraphAppendingTracer):  # type: ignore[misc]
    """A `call_module` node's target is a key of `steps`. `seen` has each child that was called."""

    def __init__(self, inlines: Callable[[nn.Module], bool]) -> None:
        super().__init__(fx.Graph())
        self.inlines = inlines
        self.steps: dict[str, Any] = {}
        self.seen: list[nn.Module] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def named(self, step: Callable[..., Any]) -> str:
        self.steps[name := f"step_{len(self.steps)}"] = step
        return name

    def record(self, block: nn.Module) -> bool:
        """Trace the block, and say whether that worked."""
        if not is_traceable(cls := table.original_class(block)):
            return False
        inputs = [self.create_proxy("placeholder", x, (), {}) for x in argument_names(cls.forward)]
        try:
            self.graph.output(self.create_arg(self._forward(block, *inputs)))
        except Exception:  # it branches on its input, or reads something that the twin lacks
            return False
        for node in [*self.graph.nodes]:
            if node.target is functional.dropout and node.kwargs.get("training") is False:
                node.replace_all_uses_with(node.args[0])
                self.graph.erase_node(node)
        return True

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = {name: x for name, x in vars(block).items() if _is_setting(x)}
        for store in block._parameters, block._buffers:
            for name, x in store.items():
                read = self.named(partial(store.get, name))
                state[name] = x if x is None else self.create_proxy("call_module", read, (), {})
        state["_modules"] = {name: self._stand_in(x) for name, x in block._modules.items()}
        vars(twin := object.__new__(table.original_class(block))).update(state)
        result = twin.forward(*args, **kwargs)
        if vars(twin) != state:
            raise RuntimeError("forward changes the block")
        return result

    def _stand_in(self, child: Any) -> Any:
        if type(child) is nn.ModuleList:
            self.seen.append(child)
            return [*map(self._stand_in, child)]
        return child if child is None else partial(self._call, child)

    def _call(self, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.seen.append(child)
        if (
            is_plain_call(child)
            and type(child) in _DROPOUTS
            and table.is_stock(type(child))
            and args
        ):
            return args[0]
        if is_plain_call(child) and self.inlines(child):
            return self._forward(child, *args, **kwargs)
        return self.create_proxy("call_module", self.named(child), args, kwargs)


def _is_setting(x: object) -> bool:
    return isinstance(x, int | float | str | None) or inspect.isbuiltin(x) or inspect.isfunction(x)
