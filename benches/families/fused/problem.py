"""One attention call, in terms that every peer can translate."""

from dataclasses import dataclass

import numpy as np

from benches.spec import Array


@dataclass(frozen=True)
class Problem:
    """Arrays are (batch, heads, length, dim). Entry b has `kv_lengths[b]` valid keys."""

    q: Array
    k: Array
    v: Array
    kv_lengths: Array | None = None
    bias: Array | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    ragged: bool = False  # the queries past `kv_lengths` are padding too

    @property
    def group(self) -> int:
        return int(self.q.shape[1] // self.k.shape[1])

    def key_mask(self) -> Array | None:
        """(batch, 1, 1, keys), True where a key is valid."""
        if self.kv_lengths is None:
            return None
        return np.arange(self.k.shape[2]) < self.kv_lengths[:, None, None, None]

    def additive_mask(self, *, padding: bool = True) -> Array | None:
        """Bias, window and padding as one float mask, which spares a peer converting it."""
        masks = [self._window_mask(), self.key_mask() if padding else None]
        terms = [np.where(mask, 0, -np.inf) for mask in masks if mask is not None]
        if self.bias is not None:
            terms.append(self.bias)
        return np.asarray(sum(terms), np.float32) if terms else None

    def flops(self) -> float:
        """Two products, each a multiply and an add per visible pair and column."""
        key_mask = self.key_mask()
        visible = np.ones((len(self.q), 1, self.q.shape[2], self.k.shape[2]), bool)
        for mask in (key_mask, self._window_mask()):
            if mask is not None:
                visible &= mask
        if self.ragged and key_mask is not None:
            visible &= key_mask.swapaxes(2, 3)
        pairs = np.count_nonzero(np.tril(visible) if self.causal else visible) * self.q.shape[1]
        return float(2 * pairs * (self.k.shape[3] + self.v.shape[3]))

    def to_our_layout(self, dense: object) -> Array:
        """The array itself, or for a ragged problem its valid rows as (tokens, heads, dim)."""
        key_mask = self.key_mask()
        if self.ragged and key_mask is not None:
            return np.ascontiguousarray(np.asarray(dense).swapaxes(1, 2)[key_mask[:, 0, 0]])
        return np.asarray(dense)

    def _window_mask(self) -> Array | None:
        if self.window is None:
            return None
        left, right = self.window
        ahead = np.arange(self.k.shape[2]) - np.arange(self.q.shape[2])[:, None]
        return np.asarray((-left <= ahead) & (ahead <= right))[None, None]
