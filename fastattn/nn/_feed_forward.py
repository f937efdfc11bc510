"""The feed-forward block."""

from __future__ import annotations

from collections.abc import Mapping

from numpy.typing import ArrayLike

from fastattn import _blocks
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.nn._linear import Projection, activation_function
from fastattn.nn._module import Module, Source, differs_from_torch
from fastattn.nn._rows import activations, as_rows, write_rows


class FeedForward(Module):
    """projection(hidden_act(mapping(x))). `hidden_act` is any activation of `Linear`."""

    @differs_from_torch("hidden_act")
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        dropout_rate: float = 0.1,
        hidden_act: str = "gelu",
        parallel_config: object = None,
    ) -> None:
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1)
        inner = checks.integer("ffn_hidden_size", ffn_hidden_size, 1)
        checks.rate("dropout_rate", dropout_rate)
        activation_function("hidden_act", hidden_act)
        self._mapping = Projection(self.hidden_size, inner, activation=hidden_act)
        self._projection = Projection(inner, self.hidden_size)

    def __call__(self, x: ArrayLike) -> Array:
        """Map x, of shape (..., hidden_size)."""
        array = activations("x", x, self.hidden_size)
        return write_rows(
            lambda out: self._forward(as_rows(array), None, out), None, array.shape, []
        )

    def _forward(self, x: Array, residual: Array | None, out: Array | None = None) -> Array:
        return _blocks.Mlp(self._mapping._block, self._projection._block)(x, residual, out)

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = ("linear1.", "linear2.") if source == "torch" else ("mapping.", "projection.")
        return dict(zip(names, (self._mapping, self._projection), strict=True))
