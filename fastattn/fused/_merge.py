"""Joining attention's results over disjoint keys."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.output import narrowed_but_finite


def merge_attention(outputs: Iterable[ArrayLike], lses: Iterable[ArrayLike]) -> tuple[Array, Array]:
    """Return the (output, lse) of attention over all the keys, from those over disjoint parts.

    Each output is (..., value_dim), and its lse (...), in natural logs. Where an lse is -inf, that
    part adds nothing, whatever its output holds. Give `sinks` to only one of the parts.
    """
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    if not len(outputs) == len(lses) > 0:
        raise ValueError(
            f"outputs and lses must have equally many parts, at least one, got {len(outputs)} and "
            f"{len(lses)}"
        )
    shape, dtype = outputs[0].shape, checks.result_type(*outputs)
    if not shape:
        raise checks.wrong_shape("outputs[0]", outputs[0], "(..., value_dim)")
    compute = checks.compute_type(dtype)
    output, lse = np.empty(shape, dtype), np.empty(shape[:-1], compute)
    rows, column = (lse.size, shape[-1]), (lse.size, 1)
    parts = []
    for i, (part, part_lse) in enumerate(zip(outputs, lses, strict=True)):
        checks.expect_shape(f"outputs[{i}]", part, shape, "that of outputs[0]")
        checks.expect_shape(f"lses[{i}]", part_lse, shape[:-1], "one for each row of an output")
        logs = narrowed_but_finite(part_lse.reshape(column), compute)
        parts.append((checks.readable(part.reshape(rows), compute), checks.readable(logs, compute)))
    _kernels.merge_attention(parts, output.reshape(rows), lse.reshape(column))
    return output, lse


def _parts(name: str, given: Iterable[ArrayLike]) -> list[Array]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a sequence of arrays, got {type(given).__name__}")
    return [checks.floats(f"{name}[{i}]", part) for i, part in enumerate(given)]
