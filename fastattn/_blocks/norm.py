"""Normalisation of each row."""

from __future__ import annotations

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array


class Norm:
    """(x - mean) / sqrt(variance + eps) * weight + bias."""

    def __init__(self, weight: Array, bias: Array, *, eps: float) -> None:
        self._weight, self._bias, self.eps = weight.astype(FLOAT32), bias.astype(FLOAT32), eps

    def __call__(self, x: Array, out: Array | None = None) -> Array:
        """`out` may be `x`."""
        if out is None:
            out = _kernels.new_rows(*x.shape)
        _kernels.layer_norm(x, self._weight, self._bias, self.eps, out)
        return out

    def parameters(self) -> list[Array]:
        """Copies of the weight and the bias."""
        return [self._weight.copy(), self._bias.copy()]
