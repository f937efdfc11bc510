"""Who attends to whom. Layers see rows of tokens; a scope knows the sequences and masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks, splits
from fastattn._core.checks import FLOAT32, Array
from fastattn.cache import KVCache
from fastattn.fused import attention
from fastattn.fused._operands import RaggedOperands
from fastattn.fused._passes import forward
from fastattn.fused._scoring import Scoring
from fastattn.fused._visibility import Visibility, Window
from fastattn.nn._rows import activations, as_rows

Present = tuple[Array, Array]

_HIDING_BIAS = np.float32(-10000)  # MindSpore's


@dataclass(slots=True)
class Tokens:
    """An input: (batch, length, width), or (tokens, width) with a split."""

    name: str
    rows: Array
    shape: tuple[int, ...]
    split: _kernels.Split | None

    @classmethod
    def of(
        cls, name: str, value: Any, width: int, lengths: Any, offsets: Any, prefix: str = ""
    ) -> Tokens:
        array = activations(name, value, width)
        is_ragged = lengths is not None or offsets is not None
        if array.ndim != (2 if is_ragged else 3):
            packed = f"(tokens, {width}) with {prefix}lengths or {prefix}offsets"
            raise checks.wrong_shape(name, array, f"(batch, length, {width}), or {packed}")
        split = splits.split_rows(len(array), lengths, offsets, prefix) if is_ragged else None
        return cls(name, as_rows(array), array.shape, split)

    @property
    def count(self) -> int:
        return self.shape[0] if self.split is None else self.split.count

    def shaped(self, rows: Array) -> Array:
        return np.ascontiguousarray(rows).reshape(self.shape)


class Scope(Protocol):
    def attend(self, q: Array, kv: Array | None, cache: KVCache | None, out: Array) -> Present:
        """q and out are (rows, heads, dim); kv is (rows, 2 * heads, dim), or None if cached."""


@dataclass(frozen=True)
class DenseScope:
    batch: int
    queries: int
    keys: int  # that are new in this call
    options: dict[str, Any]

    def attend(self, q: Array, kv: Array | None, cache: KVCache | None, out: Array) -> Present:
        heads, options = q.shape[1], {"q_offset": 0, **self.options}
        if kv is not None:
            kv = self._by_head(kv, self.keys)
            k, v = kv[:, :heads], kv[:, heads:]
            if cache is not None:
                options["q_offset"] = cache.append(k, v)
        if cache is not None:
            k, v, options["kv_lengths"] = cache.keys, cache.values, cache.lengths
        attention(
            self._by_head(q, self.queries), k, v, out=self._by_head(out, self.queries), **options
        )
        return k.swapaxes(2, 3), v

    def _by_head(self, rows: Array, length: int) -> Array:
        return rows.reshape(self.batch, length, *rows.shape[1:]).swapaxes(1, 2)


@dataclass(frozen=True)
class RaggedScope:
    """`turns` holds rotary positions for self-attention, as `_kernels.rotate` takes them."""

    queries: _kernels.Split
    keys: _kernels.Split
    visibility: Visibility
    turns: Array | None = None

    def attend(self, q: Array, kv: Array | None, cache: KVCache | None, out: Array) -> Present:
        assert kv is not None  # only a cache can stand in, and packed input has none
        k, v = kv[:, : q.shape[1]], kv[:, q.shape[1] :]
        if self.turns is not None:
            _kernels.rotate(self.queries, self.turns, q)
            _kernels.rotate(self.keys, self.turns, k)
        operands = RaggedOperands(q, k, v, queries=self.queries, keys=self.keys)
        forward(operands, Scoring(scale=q.shape[2] ** -0.5), self.visibility, out=out)
        return k, v


def scope_of(
    queries: Tokens,
    keys: Tokens | None,
    heads: int,
    mask_name: str,
    mask: ArrayLike | None,
    causal: bool = False,
    window: Window = None,
    cache: KVCache | None = None,
) -> Scope:
    """Check how `queries` attend to what `cache` holds and to `keys`, before any write."""
    visibility = Visibility(causal=causal, window=window, q_offset=0)
    if keys is not None and (keys.count, keys.split is None) != (
        queries.count,
        queries.split is None,
    ):
        raise ValueError(
            f"{queries.name} and {keys.name} must both be padded or both be packed, and have as "
            f"many sequences, got {queries.count} in shape {queries.shape} and {keys.count} in "
            f"shape {keys.shape}"
        )
    if queries.split is not None:
        if mask is not None or cache is not None or keys is None or keys.split is None:
            name = "cache" if mask is None else mask_name
            raise ValueError(f"{name} must be None for packed input, which takes causal and window")
        return RaggedScope(queries.split, keys.split, visibility)

    batch, length = queries.shape[:2]
    new_keys = 0 if keys is None else keys.shape[1]
    options: dict[str, Any] = {"causal": causal, "window": window}
    if mask is not None:
        all_keys = new_keys + (0 if cache is None else cache.keys.shape[2])
        options |= _mask_options(mask_name, mask, (batch, heads, length, all_keys))
    return DenseScope(batch, length, new_keys, options)


def _mask_options(name: str, value: ArrayLike, scores: tuple[int, ...]) -> dict[str, Array]:
    mask = checks.as_array(name, value)
    if mask.dtype.kind not in "biu" and not checks.is_float(mask.dtype):
        raise TypeError(f"{name} must hold booleans or numbers, got {mask.dtype.name}")
    full = mask[:, None] if mask.ndim == 3 else mask[None, None] if mask.ndim == 2 else mask
    if full.ndim != 4 or any(n not in (1, m) for n, m in zip(full.shape, scores, strict=True)):
        form = f"(batch, 1, queries, keys), that is {(scores[0], 1, *scores[2:])}"
        raise checks.wrong_shape(name, mask, f"{form}, with any axis of size 1")
    if mask.dtype == np.bool_:
        return {"mask": full}
    bias = (1 - checks.without_repeats(full).astype(FLOAT32)) * _HIDING_BIAS
    return {"bias": bias} if bias.any() else {}
