"""A call on tensors goes to its operator or, if PyTorch has no need to see it, to the kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastattn
from fastattn._core import checks, splits
from fastattn._core.quantize import checked_quantize
from fastattn.fused._visibility import Visibility
from fastattn.integrations._operator import Arguments, Operator, no_gradient
from fastattn.integrations._tensors import (
    as_tensor,
    expect_tensors,
    is_traced,
    needs_grad,
    plain_arrays,
)

_OPEN = 2**63 - 1
_SPLITS = "lengths", "offsets", "kv_lengths", "kv_offsets"
_INTEGERS = *_SPLITS, "index", "page_table", "q_offset"
_REALS = "scale", "softcap", "dropout"
_CONSTANTS = "bias", "alibi_slopes", "relative_bias", "sinks"


def call(operator: Operator, arguments: Arguments, *, by_token: bool = False) -> Tensor:
    """The operator's first result, in the type of the data.

    `by_token` asks dense attention for a contiguous (batch, length, heads, dim).
    """
    if arguments.get("dropout") and arguments.get("seed") is None:
        arguments = arguments | {"seed": draw_seed()}
    # The dispatcher would cost a decoding step as much as its kernel does.
    if not is_traced() and (arrays := plain_arrays(arguments)):
        if by_token:
            q, k, v = arrays["q"], arrays["k"], arrays["v"]
            shape = len(q), q.shape[2], q.shape[1], v.shape[3]
            output = np.empty(shape, checks.result_type(q, k, v))
            fastattn.attention(**arrays, out=output.swapaxes(1, 2))
            return as_tensor(output)
        result = getattr(fastattn, operator.name)(**arrays)
        return as_tensor(result[0] if type(result) is tuple else result)

    given = _by_schema({name: x for name, x in arguments.items() if x is not None})
    if _is_transformed(given[next(iter(operator.arguments))]):
        from fastattn.integrations._transforms import under_transform  # it loads the compiler

        output, *_ = under_transform(operator, given)
    else:
        output, *_ = operator(given)
    if "lse" in operator.results:
        q, k, v = (given[name].dtype for name in list(operator.arguments)[:3])
        output = output.to(torch.promote_types(torch.promote_types(q, k), v))
    return output.transpose(1, 2).contiguous() if by_token else output


def draw_seed() -> Tensor:
    """From PyTorch's generator. As a tensor, a graph draws it again on each run."""
    return torch.randint(_OPEN, (), device="cpu")


def _is_transformed(first: Tensor) -> bool:
    """By `torch.func`, except for `functionalize`, which takes no autograd function."""
    return torch._C._are_functorch_transforms_active() and (
        torch.compiler.is_compiling() or not torch._is_functional_tensor(first)
    )


def _integer_tensor(value: Any) -> Tensor:
    """`torch.tensor` would let a tracer freeze a symbolic size."""
    if isinstance(value, (int, torch.SymInt)):
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    if _is_symbolic(value):
        return torch.stack([_integer_tensor(item) for item in value])
    return torch.tensor(value, device="cpu")


def _is_symbolic(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(isinstance(item, (torch.SymInt, torch.SymFloat)) for item in items)


def _by_schema(given: Arguments) -> Arguments:
    """Checked, and in the types that an operator takes."""
    given |= {name: splits.last_level(given[name]) for name in _SPLITS if name in given}
    if not torch.compiler.is_compiling():
        given |= _checked({name: x for name, x in given.items() if not _is_symbolic(x)})
    given |= {name: float(given[name]) for name in _REALS if name in given}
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
    if not isinstance(seed := given.get("seed"), Tensor | None):
        given["seed"] = torch.tensor(seed - 2**64 * (seed > _OPEN), device="cpu")
    if "window" in given:
        given["window"] = [_OPEN if side is None else side for side in given["window"]]
    if (chunk := given.get("chunk")) is not None:
        size, left = chunk if isinstance(chunk, (tuple, list)) else (chunk, 0)
        given["chunk"] = [size, _OPEN if left is None else left]
    return given


def _checked(given: Arguments) -> Arguments:
    """Our own errors, where the dispatcher's would be obscure. A compiler cannot follow these."""
    Visibility(**{name: given[name] for name in ("causal", "window", "chunk") if name in given})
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
            plain[name] = checks.random_seed(x)
    return plain
