"""The encoder and decoder layers."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.fused._visibility import Window
from fastattn.nn._base_layer import BaseLayer
from fastattn.nn._calls import DecoderCache, decode, encode
from fastattn.nn._scope import Present


class TransformerEncoderLayer(BaseLayer):
    """Self-attention, then a feed-forward block. `seq_length` and dropout have no effect."""

    _NAMES = ("layernorm1.", "attention."), ("layernorm2.", "output.")
    _TORCH_NAMES = ("norm1.", "self_attn."), ("norm2.", "")

    def __call__(
        self,
        x: ArrayLike,
        input_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        causal: bool = False,
        window: Window = None,
        cache: KVCache | None = None,
    ) -> tuple[Array, Present]:
        """Return (output, (keys, values))."""
        mask, caches = ("input_mask", input_mask), None if cache is None else [cache]
        own = ("x", x), mask, (lengths, offsets), causal, window, caches
        y, (present,) = encode([self], None, *own)
        return y, present

    def new_cache(self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0) -> KVCache:
        """An empty cache, to pass to each step of decoding."""
        return self._attentions[0].new_cache(batch, dtype=dtype, capacity=capacity)


class TransformerDecoderLayer(BaseLayer):
    """Self-attention, attention to the encoder's output, then a feed-forward block."""

    _NAMES = (
        ("layernorm1.", "attention."),
        ("cross_attention_layernorm.", "cross_attention."),
        ("layernorm2.", "output."),
    )
    _TORCH_NAMES = ("norm1.", "self_attn."), ("norm2.", "multihead_attn."), ("norm3.", "")

    def __call__(
        self,
        hidden_stats: ArrayLike,
        decoder_mask: ArrayLike | None = None,
        encoder_output: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        memory_lengths: ArrayLike | None = None,
        memory_offsets: ArrayLike | None = None,
        causal: bool = False,
        window: Window = None,
        cache: DecoderCache | None = None,
    ) -> tuple[Array, Present]:
        """Return (output, the cross attention's (keys, values)).

        `causal` and `window` are the self-attention's. A cache keeps the keys and values of
        `encoder_output` from its first step, and later steps do not read that argument.
        """
        x, mask = ("hidden_stats", hidden_stats), ("decoder_mask", decoder_mask)
        own = x, mask, (lengths, offsets), causal, window, None if cache is None else [cache]
        memory = ("encoder_output", encoder_output), memory_mask, (memory_lengths, memory_offsets)
        y, (present,) = decode([self], None, *own, *memory)
        return y, present

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> DecoderCache:
        """Empty caches for the self-attention and the cross attention."""
        own, cross = self._attentions
        return (
            own.new_cache(batch, dtype=dtype, capacity=capacity),
            cross.new_cache(batch, dtype=dtype),
        )
