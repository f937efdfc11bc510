"""Normalisation of each row."""

from __future__ import annotations

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array


class Norm:
    """(x - mean) / sqrt(variance + eps) * weight + bias.

    With no bias it is RMSNorm, which takes the mean as 0.
    """

    def __init__(self, weight: Array, bias: Array | None = None, *, eps: float) -> None:
        self._weight, self.eps = weight.astype(FLOAT32), eps
        self._bias = None if bias is None else bias.astype(FLOAT32)

    def __call__(self, x: Array, out: Array | None = None) -> Array:
        """`out` may be `x`, and if it is given they may be (rows, heads, size)."""
        if out is None:
            out = _kernels.new_rows(*x.shape)
        _kernels.layer_norm(x, self._weight, self._bias, self.eps, self._bias is not None, out)
        return out

    def parameters(self) -> list[Array]:
        """Copies of the weight and any bias."""
        return [x.copy() for x in (self._weight, self._bias) if x is not None]
