"""The three passes of the kernel, through which every entry point and layer goes."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.output import Output, gradient_outputs
from fastattn.fused._operands import Operands
from fastattn.fused._scoring import Scoring
from fastattn.fused._visibility import Visibility


def forward(
    operands: Operands,
    scoring: Scoring,
    visibility: Visibility,
    *,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    problem, inputs = _problem(operands, scoring, visibility)
    shape, dtype = operands.output_shape, operands.dtype
    given = None if out is None else Output(out, shape, dtype, inputs, writes_16_bits=True)
    output = given.buffer if given else np.empty(shape, dtype)
    has_lse = return_lse is not False and checks.flag("return_lse", return_lse)
    lse = np.empty((*shape[:-1], 1), operands.compute) if has_lse else None
    _kernels.attention_forward(
        problem, operands.by_head(output), None if lse is None else operands.by_head(lse)
    )
    result = given.finish() if given else output
    return result if lse is None else (result, lse[..., 0])


def forward_into(operands: Operands, scoring: Scoring, visibility: Visibility, own: Array) -> None:
    """For a caller that has allocated the output itself, which leaves nothing in it to check."""
    problem, _ = _problem(operands, scoring, visibility)
    _kernels.attention_forward(problem, operands.by_head(own), None)


def weights(
    operands: Operands, scoring: Scoring, visibility: Visibility, *, out: Array | None
) -> Array:
    """The operands are dense, and their values have no columns."""
    problem, inputs = _problem(operands, scoring, visibility)
    output = Output(out, operands.scores_shape, operands.dtype, inputs)
    _kernels.attention_weights(problem, output.buffer)
    return output.finish()


def backward(
    operands: Operands,
    scoring: Scoring,
    visibility: Visibility,
    *,
    grad: Array,
    output: ArrayLike,
    lse: ArrayLike,
    out: tuple[Array, Array, Array] | None,
) -> tuple[Array, Array, Array]:
    problem, inputs = _problem(operands, scoring, visibility)
    shape = operands.output_shape
    output, lse = checks.floats("output", output), checks.floats("lse", lse)
    checks.expect_shape("grad", grad, shape, "the output's")
    checks.expect_shape("output", output, shape, "as the forward call returned it")
    checks.expect_shape("lse", lse, shape[:-1], "one per query and head")
    saved = [
        operands.readable(grad),
        operands.readable(output),
        checks.readable(lse[..., None], operands.compute),
    ]
    like = operands.q, operands.k, operands.v
    dq, dk, dv = gradient_outputs(out, like, operands.dtype, inputs + saved)
    arrays = map(operands.by_head, (*saved, dq.buffer, dk.buffer, dv.buffer))
    _kernels.attention_backward(problem, *arrays)
    return dq.finish(), dk.finish(), dv.finish()


def _problem(
    operands: Operands, scoring: Scoring, visibility: Visibility
) -> tuple[_kernels.AttentionProblem, list[Array]]:
    """The kernel's problem, and every array that it reads, which no result may overwrite."""
    problem = _kernels.AttentionProblem(operands.compute, *operands.views)
    inputs = [operands.q, operands.k, operands.v]
    scoring.bind(operands, problem, inputs)
    visibility.bind(operands, problem, inputs, scoring.needs_positions)
    operands.bind(problem)
    return problem, inputs
