"""The backward passes of fused attention, which recompute the weights a block at a time."""

from __future__ import annotations

from numpy.typing import ArrayLike

from fastattn import _checks, _kernels
from fastattn._attention_problem import DenseProblem, Problem, QueryOffset, RaggedProblem, Window
from fastattn._checks import Array
from fastattn._output import gradient_outputs

__all__ = ["attention_backward", "ragged_attention_backward"]


def attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    q_offset: QueryOffset = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv), given the gradient of the output of `attention`.

    `output` and `lse` are what the forward call returned with `return_lse=True`, and the options
    must be that call's. Dropout needs the same `seed`.
    """
    _checks.expect_forward_seed(dropout, seed)
    grad = _checks.floats("grad", grad)
    options = causal, window, scale, softcap, dropout, seed, grad
    problem = DenseProblem(q, k, v, mask, bias, q_offset, kv_lengths, *options)
    return _backward(problem, grad, output, lse, out)


def ragged_attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv) for `ragged_attention`, as `attention_backward` does for `attention`."""
    _checks.expect_forward_seed(dropout, seed)
    grad = _checks.floats("grad", grad)
    options = causal, window, scale, softcap, dropout, seed, grad
    problem = RaggedProblem(q, k, v, lengths, offsets, kv_lengths, kv_offsets, *options)
    return _backward(problem, grad, output, lse, out)


def _backward(
    problem: Problem,
    grad: Array,
    output: ArrayLike,
    lse: ArrayLike,
    out: tuple[Array, Array, Array] | None,
) -> tuple[Array, Array, Array]:
    output, lse = _checks.floats("output", output), _checks.floats("lse", lse)
    _checks.expect_shape("grad", grad, problem.output_shape, "the output's")
    _checks.expect_shape("output", output, problem.output_shape, "as the forward call returned it")
    _checks.expect_shape("lse", lse, problem.output_shape[:-1], "one per query and head")
    saved = [
        problem.readable(grad),
        problem.readable(output),
        _checks.readable(lse[..., None], problem.compute),
    ]
    operands = problem.q, problem.k, problem.v
    dq, dk, dv = gradient_outputs(out, operands, problem.dtype, problem.inputs + saved)
    arrays = map(problem.by_head, (*saved, dq.buffer, dk.buffer, dv.buffer))
    _kernels.attention_backward(problem.for_kernels(), *arrays)
    return dq.finish(), dk.finish(), dv.finish()
