"""The operators as autograd functions."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.integrations._tensors import as_array, as_arrays, as_tensor


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def refuse_grad(name: str, tensor: Tensor | None) -> None:
    """For operands that the backward pass has no gradient for."""
    if needs_grad(tensor):
        raise NotImplementedError(
            f"fastattn has no gradient for {name}, which requires one; "
            "detach or freeze it, or run under torch.no_grad()"
        )


def draw_seed(dropout: float) -> int | None:
    """A seed from PyTorch's generator, which is left alone when dropout is off."""
    return int(torch.randint(2**63 - 1, (), device="cpu")) if dropout else None


def snapshot(**options: Any) -> dict[str, Any]:
    """Copy lengths and the like, which the caller may change before the backward pass."""
    return {
        name: as_array(name, value).copy() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in options.items()
    }


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    ragged: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Dense or ragged attention, which keeps nothing unless a gradient is needed."""
    refuse_grad("the attention bias", bias)
    if needs_grad(q, k, v):
        return _Attention.apply(q, k, v, mask, bias, ragged, snapshot(**options))
    forward: Callable[..., Any] = fastattn.ragged_attention if ragged else fastattn.attention
    return as_tensor(forward(**as_arrays(q=q, k=k, v=v, mask=mask, bias=bias), **options))


def _refuse_double_backward() -> None:
    # once_differentiable would give constants, without a word, for a constant incoming gradient.
    if torch.is_grad_enabled():
        raise NotImplementedError("fastattn has no double backward, so create_graph must be False")


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        ragged: bool,
        options: dict[str, Any],
    ) -> Tensor:
        forward: Callable[..., Any] = fastattn.ragged_attention if ragged else fastattn.attention
        arrays = as_arrays(q=q, k=k, v=v, mask=mask, bias=bias)
        output, lse = map(as_tensor, forward(**arrays, **options, return_lse=True))
        ctx.save_for_backward(q, k, v, output, lse, mask, bias)
        ctx.ragged, ctx.options = ragged, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        backward: Callable[..., Any] = (
            fastattn.ragged_attention_backward if ctx.ragged else fastattn.attention_backward
        )
        q, k, v, output, lse, mask, bias = ctx.saved_tensors
        arrays = as_arrays(grad=grad, q=q, k=k, v=v, output=output, lse=lse, mask=mask, bias=bias)
        return *map(as_tensor, backward(**arrays, **ctx.options)), None, None, None, None


class RestrictedAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None, context: bool
    ) -> Tensor:
        arrays = as_arrays(queries=queries, keys=keys, values=values)
        results = fastattn.restricted_attention(**arrays, scale=scale, output_context=context)
        output, weights = map(as_tensor, results)
        ctx.save_for_backward(queries, keys, values, weights)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        queries, keys, values, weights = ctx.saved_tensors
        arrays = as_arrays(grad=grad, queries=queries, keys=keys, values=values, weights=weights)
        grads = fastattn.restricted_attention_backward(**arrays, scale=ctx.scale)
        return *map(as_tensor, grads), None, None


class SequenceSoftmax(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, split: dict[str, Any]) -> Tensor:
        y = as_tensor(fastattn.sequence_softmax(as_array("x", x), **split))
        ctx.save_for_backward(y)
        ctx.split = split
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _refuse_double_backward()
        arrays = as_arrays(grad=grad, y=ctx.saved_tensors[0])
        return as_tensor(fastattn.sequence_softmax_backward(**arrays, **ctx.split)), None
