"""Running a list of encoder or decoder layers. A call changes all of their caches or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.cache._contiguous import as_one_step
from fastattn.fused._visibility import Window
from fastattn.nn._attention import MultiHeadAttention
from fastattn.nn._base_layer import BaseLayer
from fastattn.nn._norm import LayerNorm
from fastattn.nn._scope import Present, Scope
from fastattn.nn._tokens import Tokens

DecoderCache = tuple[KVCache, KVCache]  # of the self-attention and the cross attention
Caches = Sequence[KVCache | None]
Named = tuple[str, Any]  # an argument, with the name that the caller knows it by
Division = tuple[ArrayLike | None, ArrayLike | None]  # lengths and offsets


def encode(
    layers: Sequence[BaseLayer],
    final_norm: LayerNorm | None,
    x: Named,
    mask: Named,
    division: Division,
    causal: bool,
    window: Window,
    cache: Sequence[KVCache] | None,
) -> tuple[Array, tuple[Present, ...]]:
    """Return the output, and each layer's keys and values."""
    attention = layers[0]._attentions[0]
    tokens = Tokens.of(*x, attention.hidden_size, *division)

    def step(caches: Caches) -> tuple[Array, tuple[Present, ...]]:
        scope = Scope(tokens, tokens, attention.num_heads, *mask, causal, window, _first(caches))
        return _run(layers, final_norm, tokens, [scope], [caches])

    if cache is None:
        return step([None] * len(layers))
    return as_one_step(_checked(_items(cache, len(layers)), attention, tokens), step)


def decode(
    layers: Sequence[BaseLayer],
    final_norm: LayerNorm | None,
    x: Named,
    mask: Named,
    division: Division,
    causal: bool,
    window: Window,
    cache: Sequence[DecoderCache] | None,
    source: Named,
    memory_mask: ArrayLike | None,
    memory_division: Division,
) -> tuple[Array, tuple[Present, ...]]:
    """Return the output, and the keys and values of each layer's cross attention."""
    attention = layers[0]._attentions[0]
    width, heads = attention.hidden_size, attention.num_heads
    tokens = Tokens.of(*x, width, *division)

    def step(caches: Caches) -> tuple[Array, tuple[Present, ...]]:
        own, cross = caches[::2], caches[1::2]
        if cross[0] is not None and cross[0].lengths.any():  # then the memory adds no rows
            memory = Tokens(source[0], tokens.rows[:0], (tokens.count, 0, width), None)
        elif source[1] is None:
            raise ValueError(f"{source[0]} must be given until a cache holds it, got None")
        else:
            memory = Tokens.of(*source, width, *memory_division, "memory_")
        scopes = (
            Scope(tokens, tokens, heads, *mask, causal, window, _first(own)),
            Scope(tokens, memory, heads, "memory_mask", memory_mask, cache=_first(cross)),
        )
        return _run(layers, final_norm, tokens, scopes, [own, cross])

    if cache is None:
        return step([None, None] * len(layers))
    caches = [each for pair in _items(cache, len(layers)) for each in _items(pair, 2)]
    return as_one_step(_checked(caches, attention, tokens), step)


def _run(
    layers: Sequence[BaseLayer],
    final_norm: LayerNorm | None,
    tokens: Tokens,
    scopes: Sequence[Scope],
    caches: Sequence[Caches],
) -> tuple[Array, tuple[Present, ...]]:
    """`caches` has, for each of the scopes, a cache for each layer."""
    rows, presents = tokens.rows, []
    for layer, layer_caches in zip(layers, zip(*caches, strict=True), strict=True):
        rows, present = layer._forward(rows, scopes, layer_caches)
        presents.append(present)
    return tokens.shaped(final_norm._block(rows, rows) if final_norm else rows), tuple(presents)


def _items(cache: object, count: int) -> Sequence[Any]:
    if not isinstance(cache, (list, tuple)) or len(cache) != count:
        raise TypeError(f"cache must be as new_cache returns it, {count} items here, got {cache!r}")
    return cache


def _checked(caches: Caches, attention: MultiHeadAttention, tokens: Tokens) -> Caches:
    for cache in caches:
        attention._check_cache(cache, tokens)
    if None in caches or len(set(map(id, caches))) < len(caches):
        raise ValueError(
            "cache must have a KVCache of its own for each attention, as new_cache gives"
        )
    return caches


def _first(caches: Caches) -> KVCache | None:
    """The first layer's cache, which stands for those of all layers."""
    if len({cache.lengths.tobytes() for cache in caches if cache is not None}) > 1:
        raise ValueError(f"cache must hold the same lengths for every layer, got {caches}")
    return caches[0]
