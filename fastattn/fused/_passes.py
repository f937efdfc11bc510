"""The three passes of the kernel, through which every entry point and layer goes."""

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import Options
from fastattn._core.output import Output, gradient_outputs
from fastattn._core.quantize import arithmetic_for
from fastattn.fused import _scoring, _visibility
from fastattn.fused._operands import Operands


def forward(operands: Operands, options: Options, return_lse: bool) -> Array | tuple[Array, Array]:
    problem, inputs = bound_problem(operands, options)
    shape, dtype, out = operands.output_shape, operands.dtype, options.get("out")
    given = None if out is None else Output(out, shape, dtype, inputs, writes_16_bits=True)
    output = given.buffer if given else np.empty(shape, dtype)
    has_lse = return_lse is not False and checks.flag("return_lse", return_lse)
    lse = np.empty((*shape[:-1], 1), operands.compute) if has_lse else None
    _kernels.attention_forward(
        problem, operands.by_head(output), None if lse is None else operands.by_head(lse)
    )
    result = given.finish() if given else output
    return result if lse is None else (result, lse[..., 0])


def forward_into(operands: Operands, options: Options, own: Array) -> None:
    """`forward` into an array that the caller has allocated, and that therefore needs no check."""
    _kernels.attention_forward(bound_problem(operands, options)[0], operands.by_head(own), None)


def weights(operands: Operands, options: Options, out: Array | None) -> Array:
    """The attention weights of dense operands. No values are read, so v may have a dim of 0."""
    problem, inputs = bound_problem(operands, options)
    output = Output(out, operands.scores_shape, operands.dtype, inputs)
    _kernels.attention_weights(problem, output.buffer)
    return output.finish()


def backward(
    operands: Operands,
    options: Options,
    grad: Array,
    output: ArrayLike,
    lse: ArrayLike,
    out: tuple[Array, Array, Array] | None,
) -> tuple[Array, Array, Array]:
    for name in _scoring.RELATIVE_TABLES:
        if name in options:
            raise ValueError(f"{name} must be None, since it has no backward pass")
    checks.expect_forward_seed(options.get("dropout", 0.0), options.get("seed"))
    problem, inputs = bound_problem(operands, options)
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


def bound_problem(
    operands: Operands, options: Options
) -> tuple[_kernels.AttentionProblem, list[Array]]:
    """The kernel's problem, and every array that it reads, which no result may overwrite."""
    problem = _kernels.AttentionProblem(operands.compute, *operands.views)
    inputs = [operands.q, operands.k, operands.v]
    if quantize := options.get("quantize"):
        if options.get("dropout"):
            raise ValueError(f"quantize must be None with dropout, got {quantize!r}")
        if operands.compute is not FLOAT32:
            raise TypeError(f"quantize must be None for float64 data, got {quantize!r}")
        if (integers := arithmetic_for(quantize)) is not FLOAT32:
            problem.permit_rounding(integers)
    _scoring.bind(options, operands, problem, inputs)
    _visibility.bind(options, operands, problem, inputs)
    if operands.pages:
        problem.set_pages(*operands.pages)
    return problem, inputs
