"""The feed-forward half of a layer."""

from __future__ import annotations

from dataclasses import dataclass

from fastattn._blocks.linear import Linear
from fastattn._core.checks import Array


@dataclass
class Mlp:
    """down(up(x)) + residual. The activation, and any gate, is part of `up`."""

    up: Linear
    down: Linear

    def __call__(self, x: Array, residual: Array | None = None, out: Array | None = None) -> Array:
        return self.down(self.up(x), residual, out)
