"""The backward passes of fused attention, which recompute the weights a block at a time."""

from __future__ import annotations

from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.options import Unpack, checked, documents
from fastattn.fused import _passes
from fastattn.fused._operands import dense_operands, ragged_operands
from fastattn.fused._options import DenseOptions, RaggedOptions


@documents(DenseOptions)
def attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    out: tuple[Array, Array, Array] | None = None,
    **options: Unpack[DenseOptions],
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv), given the gradient of the output of `attention`.

    `output` and `lse` are what the forward call returned with `return_lse=True`, and the options
    must be that call's. Dropout needs the same `seed`.
    """
    grad, given = checks.floats("grad", grad), checked(options, DenseOptions)
    return _passes.backward(dense_operands(q, k, v, grad), given, grad, output, lse, out)


@documents(RaggedOptions)
def ragged_attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    out: tuple[Array, Array, Array] | None = None,
    **options: Unpack[RaggedOptions],
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv) for `ragged_attention`, as `attention_backward` does for `attention`."""
    grad, given = checks.floats("grad", grad), checked(options, RaggedOptions)
    return _passes.backward(ragged_operands(q, k, v, given, grad), given, grad, output, lse, out)
