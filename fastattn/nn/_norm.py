"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn.nn._module import Module, Shapes, Source
from fastattn.nn._rows import activations, as_rows, write_rows


class LayerNorm(Module):
    """(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis."""

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.size = checks.integer("size", size, 1)
        self.eps = checked_eps("eps", eps)
        self._gamma: Array = np.ones(self.size, FLOAT32)
        self._beta: Array = np.zeros(self.size, FLOAT32)

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Normalise x, of shape (..., size). `out` may be `x`."""
        array = activations("x", x, self.size)
        rows = as_rows(array)
        return write_rows(
            lambda result: self._forward(rows, result), out, array.shape, [array], in_place=True
        )

    def _forward(self, x: Array, out: Array | None = None) -> Array:
        if out is None:
            out = _kernels.new_rows(len(x), self.size)
        _kernels.layer_norm(x, self._gamma, self._beta, self.eps, out)
        return out

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        return dict.fromkeys(_names(prefix, source), (self.size,))

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        self._gamma, self._beta = (params[name].astype(FLOAT32) for name in _names(prefix, source))

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        return zip(_names(prefix, "fastattn"), (self._gamma.copy(), self._beta.copy()), strict=True)


def checked_eps(name: str, value: object) -> float:
    eps = checks.finite(name, value)
    if eps < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return eps


def _names(prefix: str, source: Source) -> tuple[str, str]:
    gamma, beta = ("weight", "bias") if source == "torch" else ("gamma", "beta")
    return prefix + gamma, prefix + beta
