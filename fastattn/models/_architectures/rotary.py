"""The settings of rotary positions."""

from __future__ import annotations

import math

import numpy as np

from fastattn._blocks import Rope
from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._pooling import bounds
from fastattn.models._values import SIZE, Values, number, whole

# No tensor's shape confirms this count, and the rope table has a row for each position.
POSITIONS = whole(1, 2**20)
THETA, FACTOR = number(1e-30, 1e38), number(1e-6, 1e6)


class DynamicRope(Rope):
    """Dynamic NTK scaling: a sequence longer than the `trained` length gets a larger theta."""

    def __init__(self, head_size: int, theta: float, factor: float, trained: int) -> None:
        super().__init__(Rope.frequencies(head_size, theta))
        self._size, self._theta, self._factor, self._trained = head_size, theta, factor, trained

    def __call__(self, x: Array, split: Split) -> None:
        if split.longest <= self._trained:
            super().__call__(x, split)
            return
        for start, end in zip(*bounds(split), strict=True):
            stretch = 1 + self._factor * max(0, (end - start) / self._trained - 1)
            theta = self._theta * stretch ** (self._size / (self._size - 2))
            alone = Split("lengths", np.array([end - start]), True)
            Rope(Rope.frequencies(self._size, theta))(x[start:end], alone)


def read_rope(rope: Values, head_size: int, theta: float) -> Rope:
    """From a section in the form of `rope_parameters`, which may override `theta`."""
    rope.choice("partial_rotary_factor", [1], 1)
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, ["default", "linear", "llama3"], "default")
    frequencies = Rope.frequencies(head_size, rope.read("rope_theta", THETA, theta))
    if kind == "default":
        return Rope(frequencies)
    slowed = frequencies / rope.read("factor", FACTOR)
    if kind == "linear":
        return Rope(slowed)
    # Llama 3 slows the pairs that made few turns over the original context, and blends in the rest.
    turns = frequencies * (rope.read("original_max_position_embeddings", SIZE) / math.tau)
    few = rope.read("low_freq_factor", FACTOR)
    kept = np.interp(turns, [few, rope.read("high_freq_factor", number(few, 1e6))], [0, 1])
    return Rope(kept * frequencies + (1 - kept) * slowed)


def rope_section(config: Values) -> Values:
    """transformers 4 writes `rope_scaling`; 5, `rope_parameters`."""
    config.choice("partial_rotary_factor", [1], 1)
    return config.section("rope_scaling") or config.section("rope_parameters")
