"""Stacks of layers, and the encoder-decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.fused._visibility import Window
from fastattn.nn._calls import DecoderCache, decode, encode
from fastattn.nn._layers import TransformerDecoderLayer, TransformerEncoderLayer
from fastattn.nn._module import Module, Shapes, Source, differs_from_torch, shapes_of
from fastattn.nn._norm import LayerNorm
from fastattn.nn._scope import Present

Presents = tuple[Present, ...]
Block = TypeVar("Block", TransformerEncoderLayer, TransformerDecoderLayer)


class _Stack(Module, Generic[Block]):
    """Layers in a row. A norm follows if the parameters last loaded had one, as torch's do."""

    def _build(self, num_layers: int, layer: type[Block], *args: Any, **kwargs: Any) -> None:
        count = checks.integer("num_layers", num_layers, 1)
        self.blocks: tuple[Block, ...] = tuple(layer(*args, **kwargs) for _ in range(count))
        self._final_norm: LayerNorm | None = None

    def _parts(self, source: Source) -> Mapping[str, Module]:
        return self._parts_with(self._final_norm, source)

    def _parts_with(self, final_norm: LayerNorm | None, source: Source) -> Mapping[str, Module]:
        name = "layers" if source == "torch" else "blocks"
        parts: dict[str, Module] = {f"{name}.{i}.": block for i, block in enumerate(self.blocks)}
        return parts | {_final_norm_name(source): final_norm} if final_norm else parts

    def _final_norm_for(
        self, prefix: str, source: Source, given: Mapping[str, Any]
    ) -> LayerNorm | None:
        model = self.blocks[0]._norms[0]
        names = model._shapes(prefix + _final_norm_name(source), source, given)
        return LayerNorm(model.size, eps=model.eps) if names.keys() & given.keys() else None

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        parts = self._parts_with(self._final_norm_for(prefix, source, given), source)
        return shapes_of(parts, prefix, source, given)

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        self._final_norm = self._final_norm_for(prefix, source, params)
        super()._load(prefix, source, params)


def _final_norm_name(source: Source) -> str:
    return "norm." if source == "torch" else "final_layernorm."


class TransformerEncoder(_Stack[TransformerEncoderLayer]):
    """`num_layers` encoder layers. `lambda_func`, `offset` and `parallel_config` are ignored."""

    @differs_from_torch("hidden_act", "norm_first")
    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        ffn_hidden_size: int,
        seq_length: int | None = None,
        num_heads: int | None = None,
        attention_dropout_rate: float = 0.1,
        hidden_dropout_rate: float = 0.1,
        hidden_act: str = "gelu",
        post_layernorm_residual: bool = False,
        lambda_func: object = None,
        offset: int = 0,
        parallel_config: object = None,
        *,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
    ) -> None:
        sizes = hidden_size, ffn_hidden_size, checks.integer("num_heads", num_heads), seq_length
        options = attention_dropout_rate, hidden_dropout_rate, post_layernorm_residual, hidden_act
        norms = {"layer_norm_eps": layer_norm_eps, "norm_first": norm_first}
        self._build(num_layers, TransformerEncoderLayer, *sizes, *options, **norms)

    def __call__(
        self,
        hidden_states: ArrayLike,
        attention_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        causal: bool = False,
        window: Window = None,
        cache: tuple[KVCache, ...] | None = None,
    ) -> tuple[Array, Presents]:
        """Return (output, each layer's (keys, values))."""
        x, mask = ("hidden_states", hidden_states), ("attention_mask", attention_mask)
        return encode(
            self.blocks, self._final_norm, x, mask, (lengths, offsets), causal, window, cache
        )

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> tuple[KVCache, ...]:
        """An empty cache for each layer, to pass to each step of decoding."""
        return tuple(
            block.new_cache(batch, dtype=dtype, capacity=capacity) for block in self.blocks
        )


class TransformerDecoder(_Stack[TransformerDecoderLayer]):
    """`num_layers` decoder layers. `lambda_func`, `offset` and `parallel_config` are ignored."""

    @differs_from_torch("hidden_act", "norm_first")
    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        ffn_hidden_size: int,
        seq_length: int | None = None,
        num_heads: int | None = None,
        attention_dropout_rate: float = 0.1,
        hidden_dropout_rate: float = 0.1,
        post_layernorm_residual: bool = False,
        hidden_act: str = "gelu",
        lambda_func: object = None,
        offset: int = 0,
        parallel_config: object = None,
        *,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
    ) -> None:
        sizes = hidden_size, ffn_hidden_size, checks.integer("num_heads", num_heads), seq_length
        options = attention_dropout_rate, hidden_dropout_rate, post_layernorm_residual, hidden_act
        norms = {"layer_norm_eps": layer_norm_eps, "norm_first": norm_first}
        self._build(num_layers, TransformerDecoderLayer, *sizes, *options, **norms)

    def __call__(
        self,
        hidden_states: ArrayLike,
        attention_mask: ArrayLike | None = None,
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
        cache: tuple[DecoderCache, ...] | None = None,
    ) -> tuple[Array, Presents]:
        """Return (output, each layer's cross (keys, values)), as `TransformerDecoderLayer` does."""
        x, mask = ("hidden_states", hidden_states), ("attention_mask", attention_mask)
        own = x, mask, (lengths, offsets), causal, window, cache
        memory = ("encoder_output", encoder_output), memory_mask, (memory_lengths, memory_offsets)
        return decode(self.blocks, self._final_norm, *own, *memory)

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> tuple[DecoderCache, ...]:
        """Empty caches for each layer, to pass to each step of decoding."""
        return tuple(
            block.new_cache(batch, dtype=dtype, capacity=capacity) for block in self.blocks
        )


class Transformer(Module):
    """An encoder and, unless `decoder_layers` is 0, a decoder.

    To decode step by step, call `encoder` once and then `decoder` with its cache.
    """

    @differs_from_torch("num_heads", "hidden_act", "norm_first")
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        src_seq_length: int | None = None,
        tgt_seq_length: int | None = None,
        encoder_layers: int = 3,
        decoder_layers: int = 3,
        num_heads: int = 2,
        attention_dropout_rate: float = 0.1,
        hidden_dropout_rate: float = 0.1,
        hidden_act: str = "gelu",
        post_layernorm_residual: bool = False,
        lambda_func: object = None,
        parallel_config: object = None,
        *,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
    ) -> None:
        shared: dict[str, Any] = {
            "hidden_size": hidden_size,
            "ffn_hidden_size": ffn_hidden_size,
            "num_heads": num_heads,
            "attention_dropout_rate": attention_dropout_rate,
            "hidden_dropout_rate": hidden_dropout_rate,
            "hidden_act": hidden_act,
            "post_layernorm_residual": post_layernorm_residual,
            "layer_norm_eps": layer_norm_eps,
            "norm_first": norm_first,
        }
        self.encoder = TransformerEncoder(
            checks.integer("encoder_layers", encoder_layers, 1), **shared
        )
        has_decoder = checks.integer("decoder_layers", decoder_layers, 0) > 0
        self.decoder = TransformerDecoder(decoder_layers, **shared) if has_decoder else None

    def __call__(
        self,
        encoder_inputs: ArrayLike,
        encoder_masks: ArrayLike | None = None,
        decoder_inputs: ArrayLike | None = None,
        decoder_masks: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        decoder_lengths: ArrayLike | None = None,
        decoder_offsets: ArrayLike | None = None,
        causal: bool = False,
        window: Window = None,
    ) -> tuple[Array, Presents, Presents | None]:
        """Return (output, the encoder's presents, the decoder's or None).

        `lengths` divides the encoder's input. `causal` and `window` apply to the self-attention of
        the last stack: the decoder, if there is one.
        """
        encoder, decoder, source = self.encoder, self.decoder, (lengths, offsets)
        if (decoder is None) != (decoder_inputs is None):
            raise ValueError("decoder_inputs must be given exactly when there are decoder layers")
        x, mask = ("encoder_inputs", encoder_inputs), ("encoder_masks", encoder_masks)
        causal_and_window = (causal, window) if decoder is None else (False, None)
        memory, presents = encode(
            encoder.blocks, encoder._final_norm, x, mask, source, *causal_and_window, None
        )
        if decoder is None:
            return memory, presents, None
        target, mask = ("decoder_inputs", decoder_inputs), ("decoder_masks", decoder_masks)
        own = target, mask, (decoder_lengths, decoder_offsets), causal, window, None
        cross = ("encoder_inputs", memory), memory_mask, source
        y, decoder_presents = decode(decoder.blocks, decoder._final_norm, *own, *cross)
        return y, presents, decoder_presents

    def _parts(self, source: Source) -> Mapping[str, Module]:
        stacks = {"encoder.": self.encoder, "decoder.": self.decoder}
        return {name: stack for name, stack in stacks.items() if isinstance(stack, Module)}
