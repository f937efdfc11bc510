"""Who attends to whom. Layers see rows of tokens; a scope knows the sequences and masks."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fastattn._blocks import Heads, Workspace
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import Options, checked
from fastattn._kernels import Split
from fastattn.cache import KVCache
from fastattn.fused._options import DenseOptions
from fastattn.fused._visibility import Window
from fastattn.nn._tokens import Tokens

Present = tuple[Array, Array]

_HIDING_BIAS = np.float32(-10000)  # MindSpore's


class Scope:
    """How `queries` attend to what `cache` holds and then to `keys`, checked before any write.

    It serves every layer of a call, since all their caches hold the same lengths.
    """

    def __init__(
        self,
        queries: Tokens,
        keys: Tokens,
        heads: int,
        mask_name: str,
        mask: ArrayLike | None,
        causal: bool = False,
        window: Window = None,
        cache: KVCache | None = None,
    ) -> None:
        if (keys.count, keys.split is None) != (queries.count, queries.split is None):
            raise ValueError(
                f"{queries.name} and {keys.name} must both be padded or both be packed, and have "
                f"as many sequences, got {queries.count} in shape {queries.shape} and {keys.count} "
                f"in shape {keys.shape}"
            )
        if queries.split is not None and (mask is not None or cache is not None):
            name = "cache" if mask is None else mask_name
            raise ValueError(f"{name} must be None for packed input, which takes causal and window")
        visible = bias = None
        if mask is not None:
            all_keys = keys.shape[1] + (0 if cache is None else cache.keys.shape[2])
            scores = (queries.count, heads, queries.shape[1], all_keys)
            visible, bias = _mask_or_bias(mask_name, mask, scores)
        cached = None if cache is None else cache.lengths
        self._queries, self._keys = queries, keys
        options: Options = {
            "causal": causal,
            "window": window,
            "mask": visible,
            "bias": bias,
            "q_offset": 0,
        }
        if cached is not None:
            options |= {"q_offset": cached, "kv_lengths": cached + keys.shape[1]}
        self.options = checked(options, DenseOptions)

    def workspace(self, heads: Heads, cache: KVCache | None) -> Workspace:
        """A new one for each layer, whose present outlives it."""
        queries, keys = self._queries, self._keys
        memory = None if keys is queries else keys.rows
        if queries.split is not None:
            return Workspace(heads, queries.split, keys.split, memory)
        padded = queries.shape[1], keys.shape[1]
        q, k = (Split("lengths", np.full(queries.count, n, np.int64), True) for n in padded)
        return Workspace(heads, q, k, memory, padded, cache)

    def present(self, workspace: Workspace) -> Present:
        is_padded = self._queries.split is None
        k, v = workspace.present
        return k.swapaxes(2, 3) if is_padded else k, v


def _mask_or_bias(
    name: str, value: ArrayLike, scores: tuple[int, ...]
) -> tuple[Array | None, Array | None]:
    mask = checks.as_array(name, value)
    if mask.dtype.kind not in "biu" and not checks.is_float(mask.dtype):
        raise TypeError(f"{name} must hold booleans or numbers, got {mask.dtype.name}")
    full = mask[:, None] if mask.ndim == 3 else mask[None, None] if mask.ndim == 2 else mask
    if full.ndim != 4 or any(n not in (1, m) for n, m in zip(full.shape, scores, strict=True)):
        form = f"(batch, 1, queries, keys), that is {(scores[0], 1, *scores[2:])}"
        raise checks.wrong_shape(name, mask, f"{form}, with any axis of size 1")
    if mask.dtype == np.bool_:
        return full, None
    bias = (1 - checks.without_repeats(full).astype(FLOAT32)) * _HIDING_BIAS
    return None, bias if bias.any() else None
