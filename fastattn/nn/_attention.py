"""Multi-head attention with its four linear maps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn import _blocks
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.cache._contiguous import as_one_step
from fastattn.fused._visibility import Window
from fastattn.nn._linear import Linear, Projection
from fastattn.nn._module import Module, Shapes, Source
from fastattn.nn._scope import Present, Scope
from fastattn.nn._tokens import Tokens


class InputProjections(Module):
    """The maps to queries, keys and values, which are named apart and held as one."""

    def __init__(self, heads: _blocks.Heads) -> None:
        self._heads = heads
        self.joined = Linear(heads.width, heads.channels)

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        size = self._heads.width
        rows = size * (3 if source == "torch" else 1)
        weights = dict.fromkeys(_names(prefix, source, "weight"), (rows, size))
        return {**weights, **dict.fromkeys(_names(prefix, source, "bias"), (rows,))}

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        def joined(kind: str) -> Array:
            parts = [params[name] for name in _names(prefix, source, kind)]
            return self._heads.join(*(np.split(parts[0], 3) if source == "torch" else parts))

        self.joined._load("", "fastattn", {kind: joined(kind) for kind in ("weight", "bias")})

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        for kind, joined in self.joined._state(""):
            yield from zip(_names(prefix, "fastattn", kind), self._heads.split(joined), strict=True)


def _names(prefix: str, source: Source, kind: str) -> list[str]:
    if source == "torch":
        return [f"{prefix}in_proj_{kind}"]
    return [f"{prefix}dense{i}.{kind}" for i in (1, 2, 3)]


class MultiHeadAttention(Module):
    """projection(attention(dense1(from_tensor), dense2(to_tensor), dense3(to_tensor))).

    The dropout rates are inactive, and `compute_dtype` and `parallel_config` are ignored.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        hidden_dropout_rate: float = 0.1,
        attention_dropout_rate: float = 0.1,
        compute_dtype: object = None,
        use_past: bool = False,
        parallel_config: object = None,
    ) -> None:
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1)
        self.num_heads = checks.integer("num_heads", num_heads, 1)
        if self.hidden_size % self.num_heads:
            raise ValueError(f"num_heads must divide hidden_size, {hidden_size}, got {num_heads}")
        checks.rate("hidden_dropout_rate", hidden_dropout_rate)
        checks.rate("attention_dropout_rate", attention_dropout_rate)
        if checks.flag("use_past", use_past):
            raise ValueError("use_past must be False; to decode in steps, pass cache= to each call")
        self._heads = _blocks.Heads(self.num_heads, self.hidden_size // self.num_heads)
        self._inputs = InputProjections(self._heads)
        self._projection = Projection(self.hidden_size, self.hidden_size)

    def __call__(
        self,
        from_tensor: ArrayLike,
        to_tensor: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        kv_lengths: ArrayLike | None = None,
        kv_offsets: ArrayLike | None = None,
        causal: bool = False,
        window: Window = None,
        cache: KVCache | None = None,
    ) -> tuple[Array, Present]:
        """Return (output, (keys, values)). `to_tensor` defaults to `from_tensor`.

        Its keys and values are appended to `cache`, if given, and all that holds are attended to.
        """
        x = memory = Tokens.of("from_tensor", from_tensor, self.hidden_size, lengths, offsets)
        keys = from_tensor if to_tensor is None else to_tensor
        if kv_lengths is not None or kv_offsets is not None:
            memory = Tokens.of("to_tensor", keys, self.hidden_size, kv_lengths, kv_offsets, "kv_")
        elif keys is not from_tensor:
            memory = Tokens.of("to_tensor", keys, self.hidden_size, lengths, offsets)
        self._check_cache(cache, x)

        def step(caches: Sequence[KVCache | None]) -> tuple[Array, Present]:
            mask = "attention_mask", attention_mask
            scope = Scope(x, memory, self.num_heads, *mask, causal, window, caches[0])
            return self._forward(x.rows, scope, caches[0])

        y, present = as_one_step([cache], step)
        return x.shaped(y), present

    def new_cache(self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0) -> KVCache:
        """An empty cache, to pass to each step of decoding."""
        return KVCache(batch, self.num_heads, self._heads.size, dtype=dtype, capacity=capacity)

    def _forward(
        self, x: Array, scope: Scope, cache: KVCache | None, residual: Array | None = None
    ) -> tuple[Array, Present]:
        block = _blocks.Attention(self._heads, self._inputs.joined._block, self._projection._block)
        workspace = scope.workspace(self._heads, cache)
        y = block(x, workspace, options=scope.options, residual=residual)
        return y, scope.present(workspace)

    def _check_cache(self, cache: object, x: Tokens) -> None:
        if cache is None:
            return
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must be as new_cache returns it, got {type(cache).__name__}")
        expected = (x.count, self.num_heads, self._heads.size, self._heads.size)
        if cache._sizes != expected:
            raise ValueError(
                f"cache must have (batch, heads, dim, value_dim) {expected}, got {cache._sizes}"
            )
        if cache.keys.itemsize > 4:
            raise TypeError("cache must be float32 or narrower, as the layer is, got float64")

    def _parts(self, source: Source) -> Mapping[str, Module]:
        return {
            "": self._inputs,
            "out_proj." if source == "torch" else "projection.": self._projection,
        }
