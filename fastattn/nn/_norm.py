"""Normalisation of each row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _blocks
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.nn._module import Module, Shapes, Source, differs_from_torch
from fastattn.nn._rows import activations, as_rows, is_plain, write_rows


class _Norm(Module):
    _has_beta: bool

    def __init__(self, size: int, eps: float) -> None:
        self.size = checks.integer("size", size, 1)
        beta = np.zeros(self.size) if self._has_beta else None
        self._block = _blocks.Norm(
            "layer" if self._has_beta else "rms",
            np.ones(self.size),
            beta,
            eps=checked_eps("eps", eps),
        )

    @property
    def eps(self) -> float:
        return self._block.eps

    @eps.setter
    def eps(self, value: float) -> None:
        self._block = _blocks.Norm(
            "layer" if self._has_beta else "rms",
            *self._block.parameters(),
            eps=checked_eps("eps", value),
        )
        args, kwargs = self._arguments
        self._arguments, self._unstated = (args, kwargs | {"eps": value}), ()  # for a pickle

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Normalise x, of shape (..., size). `out` may be `x`."""
        if out is None and is_plain(x) and x.shape[1:] == (self.size,):  # as in a decoding step
            return self._block(x, np.empty_like(x))
        array = activations("x", x, self.size)
        rows = as_rows(array)
        return write_rows(
            lambda result: self._block(rows, result), out, array.shape, [array], in_place=True
        )

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        return dict.fromkeys(self._names(prefix, source), (self.size,))

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        self._block = _blocks.Norm(
            "layer" if self._has_beta else "rms",
            *(params[x] for x in self._names(prefix, source)),
            eps=self.eps,
        )

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        return zip(self._names(prefix, "fastattn"), self._block.parameters(), strict=True)

    def _names(self, prefix: str, source: Source) -> list[str]:
        names = ("weight", "bias") if source == "torch" else ("gamma", "beta")
        return [prefix + name for name in names[: 1 + self._has_beta]]


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis."""

    _has_beta = True

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        super().__init__(size, eps)


class RMSNorm(_Norm):
    """x / sqrt(mean(x ** 2) + eps) * gamma, over the last axis."""

    _has_beta = False

    @differs_from_torch("eps")
    def __init__(self, size: int, *, eps: float = 1e-6) -> None:
        super().__init__(size, eps)


def checked_eps(name: str, value: object) -> float:
    eps = checks.finite(name, value)
    if eps < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return eps
