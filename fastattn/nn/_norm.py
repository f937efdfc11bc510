"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _blocks
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.nn._module import Module, Shapes, Source
from fastattn.nn._rows import activations, as_rows, write_rows


class LayerNorm(Module):
    """(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis."""

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.size = checks.integer("size", size, 1)
        eps = checked_eps("eps", eps)
        self._block = _blocks.Norm(np.ones(self.size), np.zeros(self.size), eps=eps)

    @property
    def eps(self) -> float:
        return self._block.eps

    @eps.setter
    def eps(self, value: float) -> None:
        self._block = _blocks.Norm(*self._block.parameters(), eps=checked_eps("eps", value))

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Normalise x, of shape (..., size). `out` may be `x`."""
        array = activations("x", x, self.size)
        rows = as_rows(array)
        return write_rows(
            lambda result: self._block(rows, result), out, array.shape, [array], in_place=True
        )

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        return dict.fromkeys(_names(prefix, source), (self.size,))

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        gamma, beta = _names(prefix, source)
        self._block = _blocks.Norm(params[gamma], params[beta], eps=self.eps)

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        return zip(_names(prefix, "fastattn"), self._block.parameters(), strict=True)


def checked_eps(name: str, value: object) -> float:
    eps = checks.finite(name, value)
    if eps < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return eps


def _names(prefix: str, source: Source) -> tuple[str, str]:
    gamma, beta = ("weight", "bias") if source == "torch" else ("gamma", "beta")
    return prefix + gamma, prefix + beta
