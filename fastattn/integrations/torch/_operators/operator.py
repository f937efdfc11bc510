"""How a function over arrays becomes an operator of `torch.library`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

import fastattn
from fastattn._core import checks
from fastattn.fused._scoring import RELATIVE_TABLES
from fastattn.integrations.torch._operators import tensors

Arguments: TypeAlias = dict[str, Any]  # by name
Results: TypeAlias = tuple[Tensor, ...]
Fold: TypeAlias = Callable[[Arguments, Mapping[str, int], int], Arguments | None]

FORWARD_ONLY = "quantize", *RELATIVE_TABLES  # options with which a call has no gradient
OPERATORS: dict[str, "Operator"] = {}
_LIBRARY = torch.library.Library("fastattn", "DEF")
_DOUBLE_BACKWARD = "fastattn has no double backward, so create_graph must be False"


@dataclass(eq=False)
class Operator:
    """`torch.ops.fastattn.<name>`, with a fake form, a derivative and a rule for `vmap`."""

    name: str
    data: tuple[str, ...]  # the first arguments: tensors, whose types decide the result's
    options: Mapping[str, str]  # the schema's type for each other one. A "?" defaults to None
    results: tuple[str, ...]  # only the first has a gradient
    fake: Callable[[Arguments], Results]  # gives empty, contiguous results
    kernel: Callable[..., Any] | None = None  # on arrays, with `out`; by default fastattn.<name>
    # Takes "grad" and any of our arguments and results; gives the gradients of our first arguments.
    gradient: "Operator | None" = None
    fold: Fold | None = None  # makes a vmapped axis part of one call, or gives None if it cannot

    def __post_init__(self) -> None:
        self.arguments = dict.fromkeys(self.data, "Tensor") | dict(self.options)
        self.differentiable = [*self.arguments][
            : len(self.gradient.results) if self.gradient else 0
        ]
        taken = (f"{kind} {x}{'=None' * kind.endswith('?')}" for x, kind in self.arguments.items())
        returned = ", ".join(f"Tensor {result}" for result in self.results)
        schema = f"{self.name}({', '.join(taken)}) -> ({returned})"
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(self.name, self._run, "CPU")
        self.op = getattr(torch.ops.fastattn, self.name).default
        torch.library.register_fake(self.op, lambda *args: _returned(self.fake(self._named(args))))
        torch.library.register_autograd(self.op, self._backward_once, setup_context=self.save)
        torch.library.register_vmap(self.op, self._vmap)
        OPERATORS[self.name] = self

    def __call__(self, arguments: Arguments) -> Results:
        return as_tuple(self.op(**{x: arguments[x] for x in self.arguments if x in arguments}))

    def data_type(self, arguments: Arguments) -> torch.dtype:
        return tensors.result_type([arguments[x].dtype for x in self.data if x in arguments])

    def expect_gradients(self, wanted: list[str], arguments: Arguments) -> None:
        """Refuse a call that cannot give a gradient to each of the arguments in `wanted`."""
        for name in wanted:
            if name not in self.differentiable:
                raise tensors.no_gradient(f"{name} in {self.name}")
        for name in FORWARD_ONLY if wanted else ():
            if arguments.get(name) is not None:
                raise tensors.no_gradient(f"a call with {name}")

    def _named(self, args: Any) -> Arguments:
        return {name: x for name, x in zip(self.arguments, args, strict=False) if x is not None}

    def _run(self, *args: Any) -> Tensor | Results:
        if tensors.is_in_forward_mode():  # PyTorch strips the tangents, and takes ours for zero
            raise NotImplementedError("fastattn has no forward-mode derivative")
        given = self._named(args)
        arrays = given | {
            name: tensors.as_array(name, x) for name, x in given.items() if isinstance(x, Tensor)
        }
        # Dropout must come with a seed: a compiler assumes that equal arguments give equal results.
        checks.expect_forward_seed(given.get("dropout", 0.0), given.get("seed"))
        if "seed" in given:
            arrays["seed"] = int(arrays["seed"]) % 2**64
        # PyTorch allocates the results, since it cannot resize or free memory that NumPy owns.
        results = self.fake(given)
        written = len(results) if "grad" in given else 1  # as many as `out` takes
        out = _returned(tuple(tensors.as_array("out", x) for x in results[:written]))
        others = as_tuple((self.kernel or getattr(fastattn, self.name))(**arrays, out=out))
        for result, array in zip(results[written:], others[written:], strict=True):
            result.copy_(tensors.as_tensor(array))
        return _returned(results)

    def save(self, ctx: Any, inputs: Any, output: Tensor | Results) -> None:
        known = self._named(inputs) | dict(zip(self.results, as_tuple(output), strict=True))
        ctx.options = {name: x for name, x in known.items() if not isinstance(x, Tensor)}
        ctx.options |= {name: True for name in FORWARD_ONLY if name in known}  # to be refused
        if self.gradient:
            ctx.saved_names = [x for x in self.gradient.arguments if torch.is_tensor(known.get(x))]
            ctx.save_for_backward(*(known[name] for name in ctx.saved_names))
            ctx.mark_non_differentiable(*as_tuple(output)[1:])

    def backward(self, ctx: Any, grad: Tensor, needed: Any, run: Callable[..., Results]) -> Any:
        """A gradient or None for each argument. `run(operator, arguments)` calls an operator."""
        if "grad" in self.arguments:
            raise NotImplementedError(_DOUBLE_BACKWARD)
        self.expect_gradients([x for x, y in self._named(needed).items() if y is True], ctx.options)
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        grads = run(self.gradient, ctx.options | saved | {"grad": grad})
        wanted = (x if is_needed else None for x, is_needed in zip(grads, needed, strict=False))
        return *wanted, *[None] * (len(needed) - len(grads))

    def _backward_once(self, ctx: Any, grad: Tensor, *_: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(_DOUBLE_BACKWARD)
        return self.backward(ctx, grad, ctx.needs_input_grad, Operator.__call__)

    def _vmap(self, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        given = self._named(args)
        axes = {name: axis for name, axis in self._named(in_dims).items() if isinstance(axis, int)}
        if self.fold and (folded := self.fold(given, axes, info.batch_size)):
            results = self(folded)
        elif not info.batch_size:
            one = given | {name: given[name].sum(axes[name]) for name in axes}  # for its shapes
            results = tuple(x.new_empty(0, *x.shape) for x in self.fake(one))
        else:
            slices = zip(*(given[name].unbind(axis) for name, axis in axes.items()), strict=True)
            calls = (self(given | dict(zip(axes, x, strict=True))) for x in slices)
            results = tuple(map(torch.stack, zip(*calls, strict=True)))
        return _returned(results), _returned((0,) * len(results))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _returned(results: tuple[Any, ...]) -> Any:
    return results[0] if len(results) == 1 else results
