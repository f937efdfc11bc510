"""The encoder and decoder layers, and how a row of them is run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import Option, Options, Unpack, checked, documents
from fastattn.cache import KVCache
from fastattn.cache._contiguous import as_one_step
from fastattn.layers import Norm
from fastattn.nn._attention import Caches, CallOptions, MultiHeadAttention, Present, Scope, Tokens
from fastattn.nn._module import Module, Named, Source, differs_from_torch
from fastattn.nn._rowwise import FeedForward, LayerNorm, checked_eps

DecoderCache = tuple[KVCache, KVCache]  # of the self-attention and the cross attention
Presents = tuple[Present, ...]


class DecoderOptions(CallOptions, total=False):
    memory_lengths: Annotated[ArrayLike | None, Option("The lengths of a packed `encoder_output`.")]
    memory_offsets: Annotated[ArrayLike | None, Option("Or its offsets.")]


@dataclass(eq=False, repr=False, kw_only=True)
class NormSettings(Module):
    """The keywords that end the constructor of every layer and stack."""

    layer_norm_eps: float = 1e-5
    norm_first: bool = True

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __setattr__(self, name, value):
            if name in self.__dataclass_fields__ and name in vars(self):
                raise AttributeError(f"{name} is fixed when a layer is built; build another")
            super().__setattr__(name, value)


@differs_from_torch("hidden_act", "norm_first")
@dataclass(eq=False, repr=False)
class Layer(NormSettings):
    """Attentions and then a feed-forward block, each inside a skip connection with a norm.

    A block f with norm LN gives x + f(LN(x)); with `post_layernorm_residual`, LN(x) + f(LN(x));
    and with `norm_first=False`, LN(x + f(x)).
    """

    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    seq_length: int | None = None
    attention_dropout_rate: float = 0.1
    hidden_dropout_rate: float = 0.1
    post_layernorm_residual: bool = False
    hidden_act: str = "gelu"
    parallel_config: object = None

    # The prefixes of each block's norm and of the block, in order.
    _NAMES: ClassVar[Sequence[tuple[str, str]]]
    _TORCH_NAMES: ClassVar[Sequence[tuple[str, str]]]

    def __post_init__(self) -> None:
        self._norm_first = checks.flag("norm_first", self.norm_first)
        self._skips_norm = not checks.flag("post_layernorm_residual", self.post_layernorm_residual)
        if not (self._norm_first or self._skips_norm):
            raise ValueError(
                "post_layernorm_residual must be False with norm_first=False, which has no norm "
                "before a block for the skip connection to carry"
            )
        size, rates = self.hidden_size, (self.hidden_dropout_rate, self.attention_dropout_rate)
        self._attentions = [
            MultiHeadAttention(size, self.num_heads, *rates) for _ in self._NAMES[:-1]
        ]
        self._output = FeedForward(size, self.ffn_hidden_size, hidden_act=self.hidden_act)
        eps = checked_eps("layer_norm_eps", self.layer_norm_eps)
        self._norms = [LayerNorm(size, eps=eps) for _ in self._NAMES]

    def _forward(self, x: Array, scopes: Sequence[Scope], caches: Caches) -> tuple[Array, Present]:
        """Given a scope and a cache for each attention, also return the last one's (k, v)."""
        for i, norm in enumerate(self._norms):
            normed = norm._block(x) if self._norm_first else x
            skip = x if self._skips_norm else normed
            if i < len(scopes):
                x, present = self._attentions[i]._forward(normed, scopes[i], caches[i], skip)
            else:
                x = self._output._forward(normed, skip)
            if not self._norm_first:
                norm._block(x, x)
        return x, present

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = self._TORCH_NAMES if source == "torch" else self._NAMES
        pairs = zip(self._norms, [*self._attentions, self._output], strict=True)
        return dict(zip(chain(*names), chain(*pairs), strict=True))


class TransformerEncoderLayer(Layer):
    """Self-attention, then a feed-forward block. `seq_length` and dropout have no effect."""

    _NAMES = ("layernorm1.", "attention."), ("layernorm2.", "output.")
    _TORCH_NAMES = ("norm1.", "self_attn."), ("norm2.", "")

    @documents(CallOptions)
    def __call__(
        self,
        x: ArrayLike,
        input_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        cache: KVCache | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Present]:
        """Return (output, (keys, values))."""
        mask, caches = ("input_mask", input_mask), None if cache is None else [cache]
        y, (present,) = run([self], None, ("x", x), mask, checked(options, CallOptions), caches)
        return y, present

    def new_cache(self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0) -> KVCache:
        """An empty cache, to pass to each step of decoding."""
        return self._attentions[0].new_cache(batch, dtype=dtype, capacity=capacity)


class TransformerDecoderLayer(Layer):
    """Self-attention, attention to the encoder's output, then a feed-forward block."""

    _NAMES = (
        ("layernorm1.", "attention."),
        ("cross_attention_layernorm.", "cross_attention."),
        ("layernorm2.", "output."),
    )
    _TORCH_NAMES = ("norm1.", "self_attn."), ("norm2.", "multihead_attn."), ("norm3.", "")

    @documents(DecoderOptions)
    def __call__(
        self,
        hidden_stats: ArrayLike,
        decoder_mask: ArrayLike | None = None,
        encoder_output: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        cache: DecoderCache | None = None,
        **options: Unpack[DecoderOptions],
    ) -> tuple[Array, Present]:
        """Return (output, the cross attention's (keys, values)).

        `causal` and `window` are the self-attention's. A cache keeps the keys and values of
        `encoder_output` from its first step, and later steps do not read that argument.
        """
        x, mask = ("hidden_stats", hidden_stats), ("decoder_mask", decoder_mask)
        given, caches = checked(options, DecoderOptions), None if cache is None else [cache]
        memory = "encoder_output", encoder_output
        y, (present,) = run([self], None, x, mask, given, caches, memory, memory_mask)
        return y, present

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> DecoderCache:
        """Empty caches for the self-attention and the cross attention."""
        own = self._attentions[0].new_cache(batch, dtype=dtype, capacity=capacity)
        return own, self._attentions[1].new_cache(batch, dtype=dtype)


def run(
    layers: Sequence[Layer],
    final_norm: Norm | None,
    x: Named,
    mask: Named,
    options: Options,
    cache: Sequence[Any] | None,
    memory: Named | None = None,
    memory_mask: ArrayLike | None = None,
    prefixes: tuple[str, str] = ("", "memory_"),
) -> tuple[Array, Presents]:
    """Return the output and each layer's present, having changed all of the caches or none.

    Only decoder layers take a `memory`. If x and the memory are packed, `options` has the lengths
    of each under its own prefix, as in `memory_lengths`.
    """
    attention, per_layer = layers[0]._attentions[0], len(layers[0]._attentions)
    width, heads = attention.hidden_size, attention.num_heads
    tokens = Tokens(x, width, options, prefixes[0])

    def step(caches: Caches) -> tuple[Array, Presents]:
        columns = [caches[i::per_layer] for i in range(per_layer)]  # one for each attention
        scopes = [Scope(tokens, tokens, heads, mask, options, columns[0])]
        if memory is not None:
            name, value = memory
            if caches[1] is not None and caches[1].lengths.any():  # it holds the memory already
                keys = Tokens((name, np.empty((tokens.split.count, 0, width), FLOAT32)), width, {})
            elif value is None:
                raise ValueError(f"{name} must be given until a cache holds it, got None")
            else:
                keys = Tokens(memory, width, options, prefixes[1])
            scopes.append(Scope(tokens, keys, heads, ("memory_mask", memory_mask), {}, columns[1]))
        rows, presents = tokens.rows, []
        for layer, *own_caches in zip(layers, *columns, strict=True):
            rows, present = layer._forward(rows, scopes, own_caches)
            presents.append(present)
        return tokens.shaped(final_norm(rows, rows) if final_norm else rows), tuple(presents)

    if cache is None:
        return step([None] * per_layer * len(layers))
    caches = _items(cache, len(layers))
    if memory is not None:
        caches = [each for pair in caches for each in _items(pair, 2)]
    attention._check_caches(caches, tokens)
    return as_one_step(caches, step)


def _items(cache: object, count: int) -> Sequence[Any]:
    if not isinstance(cache, (list, tuple)) or len(cache) != count:
        raise TypeError(f"cache must be as new_cache returns it, {count} items here, got {cache!r}")
    return cache
