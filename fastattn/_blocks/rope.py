"""Rotary positions."""

from __future__ import annotations

import numpy as np

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array


class Rope:
    """Rotates features i and i + size / 2 of each head by position * theta ** (-2i / size)."""

    def __init__(self, head_size: int, positions: int, theta: float) -> None:
        # The angles are rounded to float32 at each step, as they are in training.
        exponents = np.arange(0, head_size, 2, dtype=FLOAT32) / np.float32(head_size)
        periods = (theta ** exponents.astype(np.float64)).astype(FLOAT32)
        angles = np.arange(positions, dtype=FLOAT32)[:, None] * (1 / periods)
        self._table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    def __call__(self, x: Array, split: _kernels.Split) -> None:
        """Rotate x, (tokens, heads, size), in place by each token's position in its sequence."""
        _kernels.rotate_by_table(split, self._table, x)
