"""What a logit is. csrc/attention/logit.h computes it."""

from __future__ import annotations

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
    """logit = softcap(scale * q . k) + bias, the weights' dropout, and the products' precision.

    Values are checked here and shapes in `bind`, so one record can serve many calls.
    """

    __slots__ = ("bias", "dropout", "quantize", "scale", "seed", "softcap")

    def __init__(
        self,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        bias: ArrayLike | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        quantize: Quantize = None,
    ) -> None:
        self.scale = None if scale is None else checks.finite("scale", scale)
        self.softcap = 0.0 if softcap is None else _checked_softcap(softcap)
        self.bias = None if bias is None else _checked_bias(bias)
        self.dropout = checks.rate("dropout", dropout)
        self.quantize = None if quantize is None else checked_quantize(quantize)
        if quantize and self.dropout:
            raise ValueError(f"quantize must be None with dropout, got {quantize!r}")
        if seed is None:
            self.seed = secrets.randbits(64) if self.dropout else 0
        else:
            self.seed = checks.random_seed(seed)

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
        bias = self.bias
        if bias is not None:
            bias = operands.per_score("bias", bias)
            if bias.itemsize > operands.compute.itemsize:
                bias = _narrowed_but_finite(bias, operands.compute)
            bias = operands.readable(bias)
            inputs.append(bias)
        problem.set_scoring(
            scale=scale, softcap=self.softcap, bias=bias, dropout=self.dropout, seed=self.seed
        )


def _checked_softcap(value: float) -> float:
    cap = checks.finite("softcap", value)
    if cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {cap}")
    return min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _checked_bias(value: ArrayLike) -> Array:
    bias = checks.as_array("bias", value)
    if not checks.is_float(bias.dtype):
        raise TypeError(
            f"bias must be floating, got {bias.dtype.name}; pass booleans as mask instead"
        )
    return bias


def _narrowed_but_finite(bias: Array, dtype: DType) -> Array:
    """A finite bias must not round to an infinite one, which would hide its key."""
    limit = np.finfo(dtype).max
    narrow = np.empty(bias.shape, dtype)
    with np.errstate(under="ignore"):
        np.clip(bias, -limit, limit, out=narrow, casting="same_kind")
    np.copyto(narrow, bias, casting="same_kind", where=np.isinf(bias))
    return narrow
