"""The blocks that change each row in place: norms and rotary positions."""

from typing import Literal

import numpy as np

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


class Rope:
    """Rotates features i and i + size / 2 of each head by position * frequencies[i].

    The angles are rounded to float32 at each step, as they are in training. Their table grows to
    the longest sequence seen. It is replaced whole, so threads may still share the block.
    """

    def __init__(self, frequencies: Array) -> None:
        self._frequencies = frequencies.astype(FLOAT32)
        self._table = np.empty((0, 2 * len(frequencies)), FLOAT32)

    @staticmethod
    def frequencies(head_size: int, theta: float) -> Array:
        """theta ** (-2i / head_size)."""
        exponents = np.arange(0, head_size, 2, dtype=FLOAT32) / np.float32(head_size)
        periods: Array = (theta ** exponents.astype(np.float64)).astype(FLOAT32)
        return 1 / periods

    def __call__(self, x: Array, split: _kernels.Split) -> None:
        """Rotate x, (tokens, heads, size), in place by each token's position in its sequence."""
        if len(table := self._table) < split.longest:
            positions = np.arange(1 << (split.longest - 1).bit_length(), dtype=FLOAT32)
            angles = positions[:, None] * self._frequencies
            self._table = table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        _kernels.rotate_by_table(split, table, x)
