"""The heads of an attention, and where each lies among the channels of its projection."""

from __future__ import annotations

import numpy as np

from fastattn._blocks.linear import WIDEST_STRIP
from fastattn._core.checks import FLOAT32, Array


class Heads:
    """`count` heads of `size` features, which share `kv_count` heads of keys and of values.

    One linear map gives all of them: [q | gap | k | v]. The gap starts the keys on a strip of their
    own, so that cross attention can apply each side alone from the same packed weights.
    """

    def __init__(self, count: int, size: int, kv_count: int | None = None) -> None:
        self.count, self.kv_count, self.size = count, kv_count or count, size
        self.width, self.kv_width = count * size, self.kv_count * size
        self.keys_at = -(-self.width // WIDEST_STRIP) * WIDEST_STRIP
        self.channels = self.keys_at + 2 * self.kv_width

    def join(self, q: Array, k: Array, v: Array) -> Array:
        """The weight, or the bias, of that one map."""
        gap = np.zeros((self.keys_at - self.width, *q.shape[1:]), FLOAT32)
        return np.concatenate([q, gap, k, v], dtype=FLOAT32)

    def split(self, joined: Array) -> list[Array]:
        """Views of what was joined."""
        return [joined[: self.width], *np.split(joined[self.keys_at :], 2)]
