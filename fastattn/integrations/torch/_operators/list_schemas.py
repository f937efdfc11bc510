"""The operators over lists of rows. Their last gradient is that of an optional argument."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

import fastattn
from fastattn._core.checks import Array
from fastattn._core.output import narrowed
from fastattn.integrations.torch._operators.operator import Arguments, Operator, Results
from fastattn.sequence._sums import sequence_sum_backward

_EDGES = dict.fromkeys(["rows", "lengths", "offsets", "index"], "Tensor?")
_QKV = "q", "k", "v"
_ATTENTION = {"bias": "Tensor?", **_EDGES, "scale": "float?"}
_SUM = {"weights": "Tensor?", **_EDGES, "count": "SymInt?"}


def _fill(out: Array, gradient: Array | None) -> None:
    if gradient is not None:
        out[...] = narrowed(gradient, out.dtype)


def _fake_optional_gradient(given: Arguments, x: Tensor | None) -> Results:
    """An operator always returns a tensor, so an absent argument gets one with no elements."""
    return (given["grad"].new_empty(0) if x is None else x.new_empty(x.shape),)


def _attention_backward(grad: Array, out: tuple[Array, Array, Array, Array], **given: Any) -> None:
    # Only the shapes of the forward results are read, so autograd need not keep those results.
    given |= {"output": grad, "lse": np.empty(grad.shape[:2], grad.dtype)}
    _fill(out[3], fastattn.sparse_attention_backward(grad, **given, out=out[:3])[3])


def _fake_attention(given: Arguments) -> Results:
    q, dtype = given["q"], SPARSE_ATTENTION.data_type(given)
    return (q.new_empty((*q.shape[:-1], *given["v"].shape[-1:]), dtype=dtype),)


def _fake_attention_backward(given: Arguments) -> Results:
    gradients = (given["grad"].new_empty(given[name].shape) for name in _QKV)
    return *gradients, *_fake_optional_gradient(given, given.get("bias"))


SPARSE_ATTENTION = Operator(
    "sparse_attention",
    _QKV,
    _ATTENTION,
    ("output",),
    _fake_attention,
    gradient=Operator(
        "sparse_attention_backward",
        ("grad", *_QKV),
        _ATTENTION,
        ("grad_q", "grad_k", "grad_v", "grad_bias"),
        _fake_attention_backward,
        _attention_backward,
    ),
)


def _sum_backward(out: tuple[Array, Array], **given: Any) -> None:
    for array, gradient in zip(out, sequence_sum_backward(**given), strict=True):
        _fill(array, gradient)


def _count(given: Arguments) -> Any:
    """The number of sums. Bad arguments must get past this, to the kernel's own errors."""
    if "index" in given:
        return given.get("count", 0)
    for name, extra in ("lengths", 0), ("offsets", 1), ("rows", 0):
        if name in given and given[name].ndim and given[name].shape[0] >= extra:
            return given[name].shape[0] - extra
    return 0


def _fake_sum(given: Arguments) -> Results:
    x = given["x"]
    return (x.new_empty((_count(given), *x.shape[1:]), dtype=SEQUENCE_SUM.data_type(given)),)


def _fake_sum_backward(given: Arguments) -> Results:
    learned = None if given.get("fixed_weights") else given.get("weights")
    return given["x"].new_empty(given["x"].shape), *_fake_optional_gradient(given, learned)


class _Sum(Operator):
    """Fixed weights, such as a GCN's, are spared their gradient: a dot product for each edge."""

    def backward(self, ctx: Any, grad: Tensor, needed: Any, run: Callable[..., Results]) -> Any:
        fixed = {"fixed_weights": not self._named(needed).get("weights")}
        return super().backward(ctx, grad, needed, lambda op, given: run(op, given | fixed))


SEQUENCE_SUM = _Sum(
    "sequence_sum",
    ("x", "weights"),
    _SUM,
    ("sums",),
    _fake_sum,
    gradient=Operator(
        "sequence_sum_backward",
        ("grad", "x"),
        _SUM | {"fixed_weights": "bool?"},
        ("grad_x", "grad_weights"),
        _fake_sum_backward,
        _sum_backward,
    ),
)
