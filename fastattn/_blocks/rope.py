"""Rotary positions."""

from __future__ import annotations

import numpy as np

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array


class Rope:
    """Rotates features i and i + size / 2 of each head by position * frequencies[i].

    The angles are rounded to float32 at each step, as they are in training. Their table grows to
    the longest sequence seen. It is replaced whole, so threads may still share the block.
    """

    def __init__(self, frequencies: Array) -> None:
        self._frequencies = frequencies.astype(FLOAT32)
        self._table = self._table_for(1)

    @staticmethod
    def frequencies(head_size: int, theta: float) -> Array:
        """theta ** (-2i / head_size)."""
        exponents = np.arange(0, head_size, 2, dtype=FLOAT32) / np.float32(head_size)
        periods: Array = (theta ** exponents.astype(np.float64)).astype(FLOAT32)
        return 1 / periods

    def __call__(self, x: Array, split: _kernels.Split, starts: Array | None = None) -> None:
        """Rotate x, (tokens, heads, size), in place by each token's position in its sequence.

        Sequences that are all as long may continue from `starts`, the lengths in a cache.
        """
        end = split.longest + (0 if starts is None else int(starts.max(initial=0)))
        if len(table := self._table) < end:
            self._table = table = self._table_for(1 << (end - 1).bit_length())
        if starts is not None:  # pick each token's row of the table, and treat all as one sequence
            table = table[np.add.outer(starts, np.arange(split.longest)).ravel()]
            split = _kernels.Split("lengths", np.array([len(x)], np.int64), True)
        _kernels.rotate_by_table(split, table, x)

    def _table_for(self, positions: int) -> Array:
        angles = np.arange(positions, dtype=FLOAT32)[:, None] * self._frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
