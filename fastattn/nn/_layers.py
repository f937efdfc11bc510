"""The feed-forward block, and the encoder and decoder layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.fused._visibility import Window
from fastattn.nn._attention import MultiHeadAttention
from fastattn.nn._calls import DecoderCache, decode, encode
from fastattn.nn._linear import Projection, activation_function
from fastattn.nn._module import Module, Source
from fastattn.nn._norm import LayerNorm, checked_eps
from fastattn.nn._rows import activations, as_rows, write_rows
from fastattn.nn._scope import Present, Scope


class FeedForward(Module):
    """projection(hidden_act(mapping(x))). `hidden_act` is any activation of `Linear`."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        dropout_rate: float = 0.1,
        hidden_act: str = "gelu",
        parallel_config: object = None,
    ) -> None:
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1)
        inner = checks.integer("ffn_hidden_size", ffn_hidden_size, 1)
        checks.rate("dropout_rate", dropout_rate)
        activation_function("hidden_act", hidden_act)
        self._mapping = Projection(self.hidden_size, inner, activation=hidden_act)
        self._projection = Projection(inner, self.hidden_size)

    def __call__(self, x: ArrayLike) -> Array:
        """Map x, of shape (..., hidden_size)."""
        array = activations("x", x, self.hidden_size)
        return write_rows(
            lambda out: self._forward(as_rows(array), None, out), None, array.shape, []
        )

    def _forward(self, x: Array, residual: Array | None, out: Array | None = None) -> Array:
        return self._projection._forward(self._mapping._forward(x), residual, out)

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = ("linear1.", "linear2.") if source == "torch" else ("mapping.", "projection.")
        return dict(zip(names, (self._mapping, self._projection), strict=True))


class _Layer(Module):
    """Self-attention and a feed-forward block, each inside a skip connection with a norm.

    A block f with norm LN gives x + f(LN(x)); with `post_layernorm_residual`, LN(x) + f(LN(x));
    and with `norm_first=False`, LN(x + f(x)).
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_heads: int,
        seq_length: int | None = None,
        attention_dropout_rate: float = 0.1,
        hidden_dropout_rate: float = 0.1,
        post_layernorm_residual: bool = False,
        hidden_act: str = "gelu",
        parallel_config: object = None,
        *,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
    ) -> None:
        self._norm_first = checks.flag("norm_first", norm_first)
        self._skips_norm = not checks.flag("post_layernorm_residual", post_layernorm_residual)
        if post_layernorm_residual and not norm_first:
            raise ValueError(
                "post_layernorm_residual must be False with norm_first=False, which has no norm "
                "before a block for the skip connection to carry"
            )
        self._attention = MultiHeadAttention(
            hidden_size, num_heads, hidden_dropout_rate, attention_dropout_rate
        )
        self._output = FeedForward(hidden_size, ffn_hidden_size, hidden_dropout_rate, hidden_act)
        self.hidden_size, self.num_heads = self._attention.hidden_size, self._attention.num_heads
        checked_eps("layer_norm_eps", layer_norm_eps)
        self._layernorm1: LayerNorm | None = LayerNorm(hidden_size, eps=layer_norm_eps)
        self._layernorm2 = LayerNorm(hidden_size, eps=layer_norm_eps)
        self._add_parts()

    def _add_parts(self) -> None:
        """Make what a kind of layer has besides."""

    def _enter(self, norm: LayerNorm | None, x: Array) -> tuple[Array, Array]:
        """A block's input, and what its skip connection carries."""
        normed = norm._forward(x) if norm and self._norm_first else x
        return normed, x if self._skips_norm else normed

    def _leave(self, norm: LayerNorm | None, y: Array) -> Array:
        return norm._forward(y, y) if norm and not self._norm_first else y

    def _attend_to_self(
        self, x: Array, scope: Scope, cache: KVCache | None
    ) -> tuple[Array, Present]:
        x, skip = self._enter(self._layernorm1, x)
        y, present = self._attention._forward(x, x, scope, cache, skip)
        return self._leave(self._layernorm1, y), present

    def _feed_forward(self, x: Array) -> Array:
        x, skip = self._enter(self._layernorm2, x)
        return self._leave(self._layernorm2, self._output._forward(x, skip))

    def _named(self, names: Sequence[str], *more: Module) -> Mapping[str, Module]:
        parts = (self._layernorm1, self._attention, *more, self._layernorm2, self._output)
        return {name: part for name, part in zip(names, parts, strict=True) if part}


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block. `seq_length` and dropout have no effect."""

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
        y, (present,) = encode(
            [self],
            None,
            ("x", x),
            ("input_mask", input_mask),
            (lengths, offsets),
            causal,
            window,
            None if cache is None else [cache],
        )
        return y, present

    def new_cache(self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0) -> KVCache:
        """An empty cache, to pass to each step of decoding."""
        return self._attention.new_cache(batch, dtype=dtype, capacity=capacity)

    def _forward(
        self, x: Array, scope: Scope, cache: KVCache | None = None
    ) -> tuple[Array, Present]:
        x, present = self._attend_to_self(x, scope, cache)
        return self._feed_forward(x), present

    def _parts(self, source: Source) -> Mapping[str, Module]:
        if source == "torch":
            return self._named(["norm1.", "self_attn.", "norm2.", ""])
        return self._named(["layernorm1.", "attention.", "layernorm2.", "output."])


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's output, then a feed-forward block."""

    def _add_parts(self) -> None:
        self._cross_attention = MultiHeadAttention(self.hidden_size, self.num_heads)
        self._cross_layernorm = LayerNorm(self.hidden_size, eps=self._layernorm2.eps)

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
        y, (present,) = decode(
            [self],
            None,
            ("hidden_stats", hidden_stats),
            ("decoder_mask", decoder_mask),
            (lengths, offsets),
            causal,
            window,
            None if cache is None else [cache],
            ("encoder_output", encoder_output),
            memory_mask,
            (memory_lengths, memory_offsets),
        )
        return y, present

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> DecoderCache:
        """Empty caches for the self-attention and the cross attention."""
        own = self._attention.new_cache(batch, dtype=dtype, capacity=capacity)
        return own, self._cross_attention.new_cache(batch, dtype=dtype)

    def _forward(
        self, x: Array, memory: Array | None, scopes: tuple[Scope, Scope], cache: Sequence[Any]
    ) -> tuple[Array, Present]:
        x, _ = self._attend_to_self(x, scopes[0], cache[0])
        x, skip = self._enter(self._cross_layernorm, x)
        y, present = self._cross_attention._forward(x, memory, scopes[1], cache[1], skip)
        return self._feed_forward(self._leave(self._cross_layernorm, y)), present

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = ["norm1.", "self_attn.", "norm2.", "multihead_attn.", "norm3.", ""]
        if source != "torch":
            names = [
                "layernorm1.",
                "attention.",
                "cross_attention_layernorm.",
                "cross_attention.",
                "layernorm2.",
                "output.",
            ]
        return self._named(names, self._cross_layernorm, self._cross_attention)
