"""How a function over arrays becomes an operator of `torch.library`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastattn.integrations._tensors import as_array, as_tensor, is_in_forward_mode, result_type

Arguments: TypeAlias = dict[str, Any]  # by name, without those that are None
Results: TypeAlias = tuple[Tensor, ...]

OPERATORS: dict[str, Operator] = {}
_LIBRARY = torch.library.Library("fastattn", "DEF")
_DOUBLE_BACKWARD = "fastattn has no double backward, so create_graph must be False"


class Operator:
    """`torch.ops.fastattn.<name>`, with a fake form, a derivative and a rule for `vmap`.

    Args:
        data: The names of the first arguments, the tensors whose types decide the result's.
        options: The schema's type for each other argument. Optional ones default to None.
        results: Their names. Only the first has a gradient.
        kernel: Takes the arguments by name, as arrays, and `out`. Gives the results.
        fake: Takes the arguments, and gives empty contiguous results.
        gradient: Takes "grad" and any of these arguments and results, and gives the gradients of
            the first arguments.
        fold: Makes the vmapped axis part of one call's arguments, or gives None if it cannot.
    """

    def __init__(
        self,
        name: str,
        data: tuple[str, ...],
        options: Mapping[str, str],
        results: tuple[str, ...],
        *,
        kernel: Callable[..., Any],
        fake: Callable[[Arguments], Results],
        gradient: Operator | None = None,
        fold: Callable[[Arguments, Mapping[str, int], int], Arguments | None] | None = None,
    ) -> None:
        arguments = dict.fromkeys(data, "Tensor") | dict(options)
        self.name, self.arguments, self.results = name, arguments, results
        self.data, self.fake = data, fake
        self._kernel, self._gradient, self._fold = kernel, gradient, fold
        declared = (
            f"{kind} {key}{'=None' * kind.endswith('?')}" for key, kind in arguments.items()
        )
        returned = ", ".join(f"Tensor {result}" for result in results)
        _LIBRARY.define(
            f"{name}({', '.join(declared)}) -> ({returned})", tags=[torch.Tag.pt2_compliant_tag]
        )
        self.op = getattr(torch.ops.fastattn, name).default
        OPERATORS[name] = self
        _LIBRARY.impl(name, self._run, "CPU")
        torch.library.register_fake(self.op, lambda *args: _returned(fake(self._named(args))))
        torch.library.register_autograd(self.op, self._backward_once, setup_context=self.save)
        torch.library.register_vmap(self.op, self._vmap)

    def __call__(self, arguments: Arguments) -> Results:
        return as_tuple(self.op(**{x: arguments[x] for x in self.arguments if x in arguments}))

    def data_type(self, arguments: Arguments) -> torch.dtype:
        return result_type([arguments[name].dtype for name in self.data])

    def _named(self, args: Any) -> Arguments:
        return {name: x for name, x in zip(self.arguments, args, strict=False) if x is not None}

    def _run(self, *args: Any) -> Tensor | Results:
        if is_in_forward_mode():  # PyTorch has stripped the tangents, and would take ours for zero
            raise NotImplementedError("fastattn has no forward-mode derivative")
        given = self._named(args)
        arrays = {
            name: as_array(name, x) if isinstance(x, Tensor) else x for name, x in given.items()
        }
        # PyTorch allocates the results, since it cannot resize or free memory that NumPy owns.
        results = self.fake(given)
        written = len(results) if "grad" in given else 1  # as many as `out` takes
        out = _returned(tuple(as_array("out", x) for x in results[:written]))
        others = as_tuple(self._kernel(**arrays, out=out))[written:]
        for result, array in zip(results[written:], others, strict=True):
            result.copy_(as_tensor(array))
        return _returned(results)

    def save(self, ctx: Any, inputs: Any, output: Tensor | Results) -> None:
        known = self._named(inputs) | dict(zip(self.results, as_tuple(output), strict=True))
        needed = self._gradient.arguments if self._gradient else {}
        tensors = {name: known[name] for name in needed if isinstance(known.get(name), Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.saved_names = list(tensors)
        ctx.options = {name: x for name, x in known.items() if not isinstance(x, Tensor)}
        if self._gradient:
            ctx.mark_non_differentiable(*as_tuple(output)[1:])

    def backward(
        self, ctx: Any, grad: Tensor, needed: Any, run: Callable[[Operator, Arguments], Results]
    ) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            is_gradient = "grad" in self.arguments
            raise NotImplementedError(
                _DOUBLE_BACKWARD if is_gradient else f"fastattn has no gradient for {self.name}"
            )
        count = len(self._gradient.results)
        for name, is_needed in list(zip(self.arguments, needed, strict=False))[count:]:
            if is_needed is True:
                raise no_gradient(name)
        if "quantize" in ctx.options:
            raise no_gradient("a call with quantize")
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        grads = run(self._gradient, ctx.options | saved | {"grad": grad})
        return *grads, *[None] * (len(needed) - count)

    def _backward_once(self, ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(_DOUBLE_BACKWARD)
        return self.backward(ctx, grad, ctx.needs_input_grad, Operator.__call__)

    def _vmap(self, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        given = self._named(args)
        axes = {name: axis for name, axis in self._named(in_dims).items() if isinstance(axis, int)}
        if self._fold and (folded := self._fold(given, axes, info.batch_size)):
            results = as_tuple(self.op(**folded))
        elif not info.batch_size:
            one = given | {name: given[name].sum(axes[name]) for name in axes}  # for its shapes
            results = tuple(x.new_empty(0, *x.shape) for x in self.fake(one))
        else:
            calls = (
                self.op(**given | {name: given[name].select(axes[name], i) for name in axes})
                for i in range(info.batch_size)
            )
            results = tuple(map(torch.stack, zip(*map(as_tuple, calls), strict=True)))
        return _returned(results), _returned((0,) * len(results))


def no_gradient(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"fastattn has no gradient for {what}, which requires one; "
        "detach or freeze it, or run under torch.no_grad()"
    )


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _returned(results: tuple[Any, ...]) -> Any:
    return results[0] if len(results) == 1 else results
