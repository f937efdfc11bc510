"""What a logit is. csrc/attention/logit.h computes it."""

from __future__ import annotations

import math
import secrets

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array, DType
from fastattn._core.quantize import Quantize, arithmetic_for, checked_quantize
from fastattn._kernels import AttentionProblem
from fastattn.fused._operands import Operands

_SOFTCAP_RANGE = 1e-30, 1e30  # float32 holds these and their inverses
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Scoring:
    """logit = softcap(scale * q . k) + biases; the sinks, the dropout, and the products' precision.

    Values are checked here and shapes in `bind`, so one record can serve many calls.
    """

    __slots__ = (
        "bias",
        "dropout",
        "quantize",
        "scale",
        "seed",
        "sinks",
        "slopes",
        "softcap",
        "tables",
    )

    def __init__(
        self,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        bias: ArrayLike | None = None,
        alibi_slopes: ArrayLike | None = None,
        relative_bias: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        quantize: Quantize = None,
    ) -> None:
        self.scale = None if scale is None else checks.finite("scale", scale)
        self.softcap = 0.0 if softcap is None else _checked_softcap(softcap)
        self.bias = None if bias is None else _checked_bias(bias)
        self.slopes = None if alibi_slopes is None else _checked_slopes(alibi_slopes)
        self.tables = (
            None if relative_bias is None else checks.floats("relative_bias", relative_bias)
        )
        self.sinks = None if sinks is None else checks.floats("sinks", sinks)
        self.dropout = checks.rate("dropout", dropout)
        self.quantize = None if quantize is None else checked_quantize(quantize)
        if quantize and self.dropout:
            raise ValueError(f"quantize must be None with dropout, got {quantize!r}")
        if seed is None:
            self.seed = secrets.randbits(64) if self.dropout else 0
        else:
            self.seed = checks.random_seed(seed)

    @property
    def needs_positions(self) -> bool:
        return self.slopes is not None or self.tables is not None

    def bind(self, operands: Operands, problem: AttentionProblem, inputs: list[Array]) -> None:
        """Add any array that the kernel will read to `inputs`."""
        scale = checks.key_scale(self.scale, operands.q.shape[-1])
        if abs(scale) > _FLOAT32_MAX and operands.compute is FLOAT32:
            raise ValueError(f"scale must fit float32, which this call computes in, got {scale}")
        if self.quantize:
            if operands.compute is not FLOAT32:
                raise TypeError(f"quantize must be None for float64 data, got {self.quantize!r}")
            if (integers := arithmetic_for(self.quantize)) is not FLOAT32:
                problem.permit_rounding(integers)
        bias = tables = slopes = sinks = None
        if self.bias is not None:
            bias = _in_place(operands.per_score("bias", self.bias), operands, inputs)
        if self.tables is not None:
            tables = _in_place(_tables_by_head(self.tables, operands), operands, inputs)
        if self.slopes is not None:
            slopes = _copied(_slopes_by_entry(self.slopes, operands), operands)
        if self.sinks is not None:
            checks.expect_shape("sinks", self.sinks, (operands.heads,), "one per head of q")
            sinks = _copied(self.sinks, operands)
        problem.set_scoring(
            scale=scale,
            softcap=self.softcap,
            bias=bias,
            tables=tables,
            slopes=slopes,
            sinks=sinks,
            dropout=self.dropout,
            seed=self.seed,
        )


def _in_place(bias: Array, operands: Operands, inputs: list[Array]) -> Array:
    inputs.append(operands.readable(narrowed_but_finite(bias, operands.compute)))
    return inputs[-1]


def _copied(per_head: Array, operands: Operands) -> Array:
    return narrowed_but_finite(per_head, operands.compute).astype(operands.compute)[..., None, None]


def _tables_by_head(tables: Array, operands: Operands) -> Array:
    """As (..., head, position, 2R + 1), with every broadcast axis cut to size 1."""
    heads, rows = (operands.heads,), operands.q.shape[:-1]
    if tables.shape[:-1] not in (heads, rows):
        form = f"({heads[0]}, 2R + 1) or ({', '.join(map(str, rows))}, 2R + 1)"
        raise checks.wrong_shape("relative_bias", tables, form)
    if tables.shape[-1] % 2 == 0:
        raise ValueError(
            "relative_bias must have an odd last axis, for the distances from -R to R, "
            f"got {tables.shape[-1]}"
        )
    tables = checks.without_repeats(tables)  # a constant table becomes one with R = 0
    if tables.ndim == 2:
        return tables[(None,) * (operands.q.ndim - 3)][..., None, :]
    return operands.by_head(tables)


def _slopes_by_entry(slopes: Array, operands: Operands) -> Array:
    heads = operands.heads
    if slopes.shape not in ((heads,), (*operands.batch, heads)):
        form = f"({heads},), or {(*operands.batch, heads)} with a row for each batch entry"
        raise checks.wrong_shape("alibi_slopes", slopes, form)
    return slopes.reshape(math.prod(slopes.shape[:-1]), heads)


def _checked_softcap(value: float) -> float:
    cap = checks.finite("softcap", value)
    if cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {cap}")
    return min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _checked_slopes(value: ArrayLike) -> Array:
    slopes = checks.floats("alibi_slopes", value)
    if not np.isfinite(slopes).all():
        raise ValueError(f"alibi_slopes must be finite, got {slopes[~np.isfinite(slopes)][0]}")
    return slopes


def _checked_bias(value: ArrayLike) -> Array:
    bias = checks.as_array("bias", value)
    if not checks.is_float(bias.dtype):
        raise TypeError(
            f"bias must be floating, got {bias.dtype.name}; pass booleans as mask instead"
        )
    return bias


def narrowed_but_finite(bias: Array, dtype: DType) -> Array:
    """No wider than `dtype`. A finite bias must not become infinite, which would hide its key."""
    if bias.itemsize <= dtype.itemsize:
        return bias
    limit = np.finfo(dtype).max
    narrow = np.empty(bias.shape, dtype)
    with np.errstate(under="ignore"):
        np.clip(bias, -limit, limit, out=narrow, casting="same_kind")
    np.copyto(narrow, bias, casting="same_kind", where=np.isinf(bias))
    return narrow
