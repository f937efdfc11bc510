"""A call on tensors goes to its operator or, if PyTorch has no need to see it, to the kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn._core import checks, splits
from fastattn._core.options import checked
from fastattn._core.quantize import checked_quantize
from fastattn.fused._visibility import VisibilityOptions
from fastattn.integrations._operator import Arguments, Operator, no_gradient
from fastattn.integrations._tensors import (
    as_array,
    as_tensor,
    expect_tensors,
    is_traced,
    needs_grad,
    plain_arrays,
)

_OPEN = 2**63 - 1  # a side of a window, or a count of chunks, that sets no limit
_SMALL = 2**15  # elements, up to which copying a result costs less than the checks on `out=`
_SPLITS = "lengths", "offsets", "kv_lengths", "kv_offsets"
_INTEGERS = *_SPLITS, "index", "page_table", "q_offset"
_REALS = "scale", "softcap", "dropout"
_CONSTANTS = "bias", "alibi_slopes", "relative_bias", "sinks"


def call(operator: Operator, arguments: Arguments, *, like: Tensor | None = None) -> Tensor:
    """The operator's first result, in the type of the data, and in memory that PyTorch owns.

    It is contiguous, or has its axes in memory in the same order as `like`, which has its shape.
    """
    if arguments.get("dropout") and arguments.get("seed") is None:
        arguments = {**arguments, "seed": draw_seed()}
    # The dispatcher would cost a decoding step as much as its kernel does.
    if not is_traced() and (arrays := plain_arrays(arguments)):
        function = getattr(fastattn, operator.name)
        if arrays[operator.data[0]].size <= _SMALL:
            result = function(**arrays)
            output = as_tensor(result[0] if type(result) is tuple else result)
            if like is None:
                return output.clone()
            return torch.empty_like(like, dtype=output.dtype).copy_(output)
        like = operator.fake(arguments)[0] if like is None else like
        output = torch.empty_like(like, dtype=operator.data_type(arguments))
        function(**arrays, out=as_array("out", output))
        return output

    given = _by_schema({name: x for name, x in arguments.items() if x is not None})
    dtype = operator.data_type(given)
    if _is_transformed(given[operator.data[0]]):
        from fastattn.integrations._transforms import under_transform  # it loads the compiler

        output = under_transform(operator, given)[0].to(dtype)
        # A sum is laid out like its first term. `copy_` would fail under a vmap over k or v alone.
        return output if like is None else torch.zeros_like(like, dtype=dtype) + output
    output = operator(given)[0]
    return output.to(dtype) if like is None else torch.empty_like(like, dtype=dtype).copy_(output)


def draw_seed() -> Tensor:
    """A seed from PyTorch's generator. It is a tensor so that a graph draws a new one each run."""
    return torch.randint(_OPEN, (), device="cpu")


def _is_transformed(first: Tensor) -> bool:
    """Whether a `torch.func` transform is active, other than `functionalize`.

    The others need an autograd function, which `functionalize` refuses.
    """
    return torch._C._are_functorch_transforms_active() and (
        torch.compiler.is_compiling() or not torch._is_functional_tensor(first)
    )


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


def _by_schema(given: Arguments) -> Arguments:
    """The arguments, checked and converted to the types of an operator's schema."""
    given.update({name: splits.last_level(given[name]) for name in _SPLITS if name in given})
    if not torch.compiler.is_compiling():
        given.update(_checked({name: x for name, x in given.items() if not _is_symbolic(x)}))
    given.update({name: float(given[name]) for name in _REALS if name in given})
    has_backward = needs_grad(*given.values())
    if has_backward and "quantize" in given:
        raise no_gradient("a call with quantize")
    for name in _CONSTANTS:
        if needs_grad(given.get(name)):
            raise no_gradient(name)
    for name in _INTEGERS:
        if isinstance(x := given.get(name), Tensor):
            given[name] = x.clone() if has_backward else x  # the caller may go on to change it
        elif x is not None:
            given[name] = _integer_tensor(x)
    if (seed := given.get("seed")) is not None and not isinstance(seed, Tensor):
        given["seed"] = torch.tensor(seed - 2**64 * (seed > _OPEN), device="cpu")
    if "window" in given:
        given["window"] = [_OPEN if side is None else side for side in given["window"]]
    if (chunk := given.get("chunk")) is not None:
        size, left = chunk if isinstance(chunk, (tuple, list)) else (chunk, 0)
        given["chunk"] = [size, _OPEN if left is None else left]
    return given


def _checked(given: Arguments) -> Arguments:
    """Raise clear errors for bad options, ahead of the dispatcher's. Return any it converted."""
    checked({x: given[x] for x in ("causal", "window", "chunk") if x in given}, VisibilityOptions)
    checked_quantize(given.get("quantize"))
    plain: Arguments = {}
    for name, x in given.items():
        if isinstance(x, Tensor):
            expect_tensors(**{name: x})
        elif name in _CONSTANTS:
            plain[name] = torch.tensor(checks.floats(name, x), device="cpu")
        elif name in _INTEGERS:
            plain[name] = checks.integers(name, x)
        elif name in _REALS:
            checks.real(name, x)
        elif name in ("causal", "output_context"):
            plain[name] = checks.flag(name, x)
        elif name == "seed":
            plain[name] = checks.seed(name, x)
    return plain
