"""Blocks, whose `forward` is traced and then fused."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import conversion, table, tracing
from fastattn.integrations.torch._accelerate.rules import fusion
from fastattn.integrations.torch._operators import tensors

_LARGEST_TRUNK = 2**26  # parameters in a block of blocks, since its trial copies it


class Fused(table.Converted):
    """Runs the fused function, which is made anew after any change to a module that it covers."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_watched = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
        if self.training or is_watched or tensors.is_traced() or torch.is_autocast_enabled("cpu"):
            return super().forward(*args, **kwargs)
        run, covered, state, _ = (memo := table.memo(self)).get("program", (None, [], None, None))
        if state != _state([self, *covered]):
            trace = tracing.Trace(_is_inlined)
            works = not conversion.trial(self._rule, self) and trace.record(self)
            run = fusion.as_function(trace) if works and fusion.fuse(trace) else None
            covered = [x for child in trace.seen for x in child.modules()]
            modules = [self, *(covered := [*dict.fromkeys(covered)])]
            held = [x for module in modules for x in _parts(module) if x is not memo]
            memo["program"] = run, covered, _state(modules), held  # so that no id is used again
        return super().forward(*args, **kwargs) if run is None else run(*args, **kwargs)


def _parts(module: nn.Module) -> tuple[Any, ...]:
    return *vars(module).values(), *module._modules.values(), type(module).forward


def _state(modules: list[nn.Module]) -> list[Any]:
    """All that a trace depends on, but for the values of tensors, which each call reads."""
    return [
        (
            *map(id, _parts(x)),
            tracing.is_plain_call(x),
            [y is None for y in (*x._parameters.values(), *x._buffers.values())],
        )
        for x in modules
    ]


def _is_inlined(child: nn.Module) -> bool:
    is_known = isinstance(child, Fused) and tracing.is_traceable(child._original)
    return is_known and not conversion.trial(child._rule, child)


class Block(table.Rule, name="block"):
    mixin, rank, takes_root = Fused, 0, False

    def matches(self, cls: type) -> bool:
        return tracing.is_traceable(cls)

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        is_trunk = _first_convolution(module) is not None
        if is_trunk and sum(x.numel() for x in module.parameters()) > _LARGEST_TRUNK:
            return "it is too large to be tried"
        has_layer = is_trunk or any(table.kind_of(x) == "linear" for x in module.children())
        trace = tracing.Trace(lambda _: False)
        gains = has_layer and trace.record(module) and (fusion.fuse(trace) or is_trunk)
        return super().refusal(module, quantize) or ("" if gains else "nothing can be fused")

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]] | None:
        if (cls := table.original_class(module)) is nn.Sequential:
            return None  # its trace is certain
        shapes: list[tuple[int, ...]]
        count = len(tracing.argument_names(cls.forward))
        if (layer := _first_convolution(module)) is None:
            layers = (x for x in module.children() if table.kind_of(x) == "linear")
            shapes = [(2, 3, n) for n in sorted({n for x in layers for n in x.weight.shape})]
        elif isinstance(layer, nn.Conv1d):  # sound, or channels first, or channels last
            shapes = [(2, 800), (2, layer.in_channels, 24), (2, 24, layer.in_channels)]
        else:
            side = max(8, 2 * layer.kernel_size[0])
            shapes = [(2, layer.in_channels, side, side), (2, side, side, layer.in_channels)]
        return product(*zip(*(table.seeded(count, *shape) for shape in shapes), strict=True))


def _first_convolution(module: nn.Module) -> Any:
    return next((x for x in module.modules() if isinstance(x, nn.Conv1d | nn.Conv2d)), None)
