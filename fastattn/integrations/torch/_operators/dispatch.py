"""A call on tensors goes to its operator or, if PyTorch has no need to see it, to the kernel."""

from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn._core import checks, splits
from fastattn._core.options import declared
from fastattn.fused._options import DenseForward
from fastattn.integrations.torch._operators import tensors
from fastattn.integrations.torch._operators.operator import Arguments, Operator

_OPEN = 2**63 - 1  # stands for "no limit" in `window` and `chunk`: a schema's list has no None
_SMALL = 2**15  # elements, up to which copying a result costs less than the checks on `out=`
_SPLITS = "lengths", "offsets", "kv_lengths", "kv_offsets"
_INTEGERS = *_SPLITS, "index", "rows", "page_table", "q_offset"
_CHECKS = {name: option.check for name, option in declared(DenseForward).items()}
_CHECKS |= dict.fromkeys(_INTEGERS, checks.integers) | {"output_context": checks.flag}
_CHECKS["count"] = lambda name, value: checks.integer(name, value, 0)


def call(operator: Operator, arguments: Arguments, *, like: Tensor | None = None) -> Tensor:
    """The operator's first result, in the type of the data, and in memory that PyTorch owns.

    It is contiguous, or has its axes in memory in the same order as `like`, which has its shape.
    """
    if arguments.get("dropout") and arguments.get("seed") is None:
        arguments = {**arguments, "seed": draw_seed()}
    # The dispatcher would cost a decoding step as much as its kernel does.
    if not tensors.is_traced() and (arrays := tensors.plain_arrays(arguments)):
        function = getattr(fastattn, operator.name)
        if arrays[operator.data[0]].size <= _SMALL:
            result = function(**arrays)
            output = tensors.as_tensor(result[0] if type(result) is tuple else result)
            if like is None:
                return output.clone()
            return torch.empty_like(like, dtype=output.dtype).copy_(output)
        like = operator.fake(arguments)[0] if like is None else like
        output = torch.empty_like(like, dtype=operator.data_type(arguments))
        function(**arrays, out=tensors.as_array("out", output))
        return output

    wanted = [name for name, x in arguments.items() if tensors.needs_grad(x)]
    operator.expect_gradients(wanted, arguments)
    given = schema_types(operator, arguments, is_saved=bool(wanted))
    dtype = operator.data_type(given)
    if _is_transformed(given[operator.data[0]]):
        from fastattn.integrations.torch._operators.transforms import (
            under_transform,
        )  # it loads the compiler

        output = under_transform(operator, given)[0].to(dtype)
        # A sum is laid out like its first term. `copy_` would fail under a vmap over k or v alone.
        return output if like is None else torch.zeros_like(like, dtype=dtype) + output
    output = operator(given)[0]
    return output.to(dtype) if like is None else torch.empty_like(like, dtype=dtype).copy_(output)


def schema_types(operator: Operator, arguments: Arguments, is_saved: bool = False) -> Arguments:
    """The arguments that are not None, each as the type that the operator's schema gives it."""
    return {
        name: _converted(name, x, operator.arguments[name], is_saved)
        for name, x in arguments.items()
        if x is not None
    }


def draw_seed() -> Tensor:
    """A seed from PyTorch's generator. It is a tensor so that a graph draws a new one each run."""
    return torch.randint(_OPEN, (), device="cpu")


def _is_transformed(first: Tensor) -> bool:
    """Whether a `torch.func` transform needs an autograd function. `functionalize` refuses one."""
    return torch._C._are_functorch_transforms_active() and (
        torch.compiler.is_compiling() or not torch._is_functional_tensor(first)
    )


def _converted(name: str, value: Any, kind: str, is_saved: bool) -> Any:
    """An argument as the type `kind` of a schema. `is_saved` if a backward pass will read it."""
    if isinstance(value, Tensor) and kind.startswith(("Tensor", "float")):
        tensors.expect_tensors({name: value})
        # Callers go on to change their lengths in place, before the backward pass has run.
        value = value.clone() if is_saved and name in _INTEGERS else value
        return float(value) if kind == "float?" else value
    value = splits.last_level(value) if name in _SPLITS else value
    # The kernel checks again, but the dispatcher's own errors would come first, and be obscure.
    if not (torch.compiler.is_compiling() or _is_symbolic(value)):
        plain = _CHECKS[name](name, value)
        value = value if kind == "float?" else plain
        if kind.startswith("Tensor") and name != "seed":
            return torch.tensor(value, device="cpu")
    if name == "seed":  # its 64 unsigned bits travel in a signed tensor
        return torch.tensor(value - 2**64 * (value > _OPEN), device="cpu")
    if name == "chunk" and not isinstance(value, (tuple, list)):
        return [value, 0]
    if kind == "SymInt[]?":
        return [_OPEN if limit is None else limit for limit in value]
    if kind == "float?":
        return float(value)
    return _integer_tensor(value) if name in _INTEGERS else value


def _integer_tensor(value: Any) -> Tensor:
    """Like `torch.tensor`, which a tracer would record with each symbolic size as a constant."""
    if isinstance(value, (int, torch.SymInt)):
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    if _is_symbolic(value):
        return torch.stack([_integer_tensor(item) for item in value])
    return torch.tensor(value, device="cpu")


def _is_symbolic(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(isinstance(item, (torch.SymInt, torch.SymFloat)) for item in items)
