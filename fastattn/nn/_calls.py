"""Running a list of encoder or decoder layers. Every argument is checked before a cache changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.fused._visibility import Window
from fastattn.nn._attention import MultiHeadAttention
from fastattn.nn._base_layer import BaseLayer
from fastattn.nn._norm import LayerNorm
from fastattn.nn._scope import Present, Scope
from fastattn.nn._tokens import Tokens

DecoderCache = tuple[KVCache, KVCache]  # of the self-attention and the cross attention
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
    caches = _checked_caches(cache, len(layers), attention, tokens)
    scope = Scope(tokens, tokens, attention.num_heads, *mask, causal, window, caches[0])
    return _run(layers, final_norm, tokens, [scope], [caches])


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
    pairs = None if cache is None else [_items(pair, 2) for pair in _items(cache, len(layers))]
    own, cross = (
        _checked_caches(pairs and [pair[side] for pair in pairs], len(layers), attention, tokens)
        for side in (0, 1)
    )
    if cache is not None:
        _refuse_repeats(own + cross)
    if cross[0] is not None and cross[0].lengths.any():  # then the memory adds no rows
        memory = Tokens(source[0], tokens.rows[:0], (tokens.count, 0, width), None)
    elif source[1] is None:
        raise ValueError(f"{source[0]} must be given until a cache holds it, got None")
    else:
        memory = Tokens.of(*source, width, *memory_division, "memory_")
    scopes = (
        Scope(tokens, tokens, heads, *mask, causal, window, own[0]),
        Scope(tokens, memory, heads, "memory_mask", memory_mask, cache=cross[0]),
    )
    return _run(layers, final_norm, tokens, scopes, [own, cross])


def _run(
    layers: Sequence[BaseLayer],
    final_norm: LayerNorm | None,
    tokens: Tokens,
    scopes: Sequence[Scope],
    caches: Sequence[Sequence[KVCache | None]],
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


def _checked_caches(
    cache: object, layers: int, attention: MultiHeadAttention, tokens: Tokens
) -> list[KVCache | None]:
    if cache is None:
        return [None] * layers
    caches = list(_items(cache, layers))
    for layer_cache in caches:
        attention._check_cache(layer_cache, tokens)
    _refuse_repeats(caches)
    if len({layer_cache.lengths.tobytes() for layer_cache in caches}) > 1:
        raise ValueError(f"cache must hold the same lengths for every layer, got {caches}")
    return caches


def _refuse_repeats(caches: Sequence[object]) -> None:
    if None in caches or len(set(map(id, caches))) < len(caches):
        raise ValueError(
            "cache must have a KVCache of its own for each attention, as new_cache gives"
        )
