"""An operator's derivative in the one form that `torch.func` can use: an autograd function."""

from typing import Any

import torch

from fastattn.integrations.torch._operators.operator import (
    OPERATORS,
    Arguments,
    Operator,
    Results,
    as_tuple,
)


def under_transform(operator: Operator, arguments: Arguments) -> Results:
    return as_tuple(_apply(operator.name, *[arguments.get(name) for name in operator.arguments]))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(name: str, *args: Any) -> Any:
    return _Function.apply(name, *args)


class _Function(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, *args: Any) -> Any:
        return OPERATORS[name].op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operator = OPERATORS[inputs[0]]
        ctx.operator.save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, *_: Any) -> Any:
        return None, *ctx.operator.backward(ctx, grad, ctx.needs_input_grad[1:], under_transform)
