"""Normalisation of each row."""

from __future__ import annotations

from typing import Literal

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array


class Norm:
    """y / sqrt(mean(y ** 2) + eps) * weight + bias. y is x - mean(x) for "layer", x for "rms"."""

    def __init__(
        self, kind: Literal["layer", "rms"], weight: Array, bias: Array | None = None, *, eps: float
    ) -> None:
        self._is_centred, self._weight, self.eps = kind == "layer", weight.astype(FLOAT32), eps
        self._bias = None if bias is None else bias.astype(FLOAT32)

    def __call__(self, x: Array, out: Array | None = None) -> Array:
        """`out` may be `x`, and if it is given they may be (rows, heads, size)."""
        if out is None:
            out = _kernels.new_rows(*x.shape)
        _kernels.layer_norm(x, self._weight, self._bias, self.eps, self._is_centred, out)
        return out

    def parameters(self) -> list[Array]:
        """Copies of the weight and any bias."""
        return [x.copy() for x in (self._weight, self._bias) if x is not None]
