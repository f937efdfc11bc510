"""Stacks of layers, and the encoder-decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.options import Option, Unpack, checked, documents
from fastattn.cache import KVCache
from fastattn.nn._attention import CallOptions
from fastattn.nn._layers import (
    DecoderCache,
    DecoderOptions,
    NormSettings,
    Presents,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    run,
)
from fastattn.nn._module import Module, Source, differs_from_torch
from fastattn.nn._rowwise import OptionalNorm

Block = TypeVar("Block", TransformerEncoderLayer, TransformerDecoderLayer)
Cache = TypeVar("Cache")
Part = TypeVar("Part", bound=NormSettings)


class TransformerOptions(CallOptions, total=False):
    decoder_lengths: Annotated[ArrayLike | None, Option("The lengths of packed `decoder_inputs`.")]
    decoder_offsets: Annotated[ArrayLike | None, Option("Or their offsets.")]


def _part_of(whole: NormSettings, kind: type[Part], *first: int) -> Part:
    """Build a `kind` from `first`, and from every setting that `whole` has by the same name."""
    names = {field.name for field in fields(kind)} & {field.name for field in fields(whole)}
    return kind(*first, **{name: getattr(whole, name) for name in names})


@dataclass(eq=False, repr=False)
class _Stack(NormSettings, Generic[Block, Cache]):
    """Layers in a row. A norm follows if the parameters last loaded had one, as torch's do."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    seq_length: int | None = None
    num_heads: int | None = None
    attention_dropout_rate: float = 0.1
    hidden_dropout_rate: float = 0.1
    _LAYER: ClassVar[Any]

    def __post_init__(self) -> None:
        count = checks.integer("num_layers", self.num_layers, 1)
        self.blocks: tuple[Block, ...] = tuple(_part_of(self, self._LAYER) for _ in range(count))
        self._norm = OptionalNorm(self.hidden_size, eps=self.layer_norm_eps)

    def new_cache(
        self, batch: int, *, dtype: DTypeLike = "float32", capacity: int = 0
    ) -> tuple[Cache, ...]:
        """The empty cache of each layer, to pass to each step of decoding."""
        blocks: tuple[Any, ...] = self.blocks
        return tuple(block.new_cache(batch, dtype=dtype, capacity=capacity) for block in blocks)

    def _parts(self, source: Source) -> Mapping[str, Module]:
        name, norm = ("layers", "norm.") if source == "torch" else ("blocks", "final_layernorm.")
        return {**{f"{name}.{i}.": x for i, x in enumerate(self.blocks)}, norm: self._norm}


@differs_from_torch("hidden_act", "norm_first")
@dataclass(eq=False, repr=False)
class TransformerEncoder(_Stack[TransformerEncoderLayer, KVCache]):
    """`num_layers` encoder layers. `lambda_func`, `offset` and `parallel_config` are ignored."""

    hidden_act: str = "gelu"
    post_layernorm_residual: bool = False
    lambda_func: object = None
    offset: int = 0
    parallel_config: object = None
    _LAYER = TransformerEncoderLayer

    @documents(CallOptions)
    def __call__(
        self,
        hidden_states: ArrayLike,
        attention_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        cache: tuple[KVCache, ...] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Presents]:
        """Return (output, each layer's (keys, values))."""
        x, mask = ("hidden_states", hidden_states), ("attention_mask", attention_mask)
        return run(self.blocks, self._norm.loaded, x, mask, checked(options, CallOptions), cache)


@differs_from_torch("hidden_act", "norm_first")
@dataclass(eq=False, repr=False)
class TransformerDecoder(_Stack[TransformerDecoderLayer, DecoderCache]):
    """`num_layers` decoder layers. `lambda_func`, `offset` and `parallel_config` are ignored."""

    post_layernorm_residual: bool = False  # MindSpore has these two the other way round in encoders
    hidden_act: str = "gelu"
    lambda_func: object = None
    offset: int = 0
    parallel_config: object = None
    _LAYER = TransformerDecoderLayer

    @documents(DecoderOptions)
    def __call__(
        self,
        hidden_states: ArrayLike,
        attention_mask: ArrayLike | None = None,
        encoder_output: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        layer_past: object = None,
        *,
        cache: tuple[DecoderCache, ...] | None = None,
        **options: Unpack[DecoderOptions],
    ) -> tuple[Array, Presents]:
        """Return (output, each layer's cross (keys, values)), as `TransformerDecoderLayer` does."""
        x, mask = ("hidden_states", hidden_states), ("attention_mask", attention_mask)
        given, memory = checked(options, DecoderOptions), ("encoder_output", encoder_output)
        return run(self.blocks, self._norm.loaded, x, mask, given, cache, memory, memory_mask)


@differs_from_torch("num_heads", "hidden_act", "norm_first")
@dataclass(eq=False, repr=False)
class Transformer(NormSettings):
    """An encoder and, unless `decoder_layers` is 0, a decoder.

    To decode step by step, call `encoder` once and then `decoder` with its cache.
    """

    hidden_size: int
    ffn_hidden_size: int
    src_seq_length: int | None = None
    tgt_seq_length: int | None = None
    encoder_layers: int = 3
    decoder_layers: int = 3
    num_heads: int = 2
    attention_dropout_rate: float = 0.1
    hidden_dropout_rate: float = 0.1
    hidden_act: str = "gelu"
    post_layernorm_residual: bool = False
    lambda_func: object = None
    parallel_config: object = None

    def __post_init__(self) -> None:
        encoders = checks.integer("encoder_layers", self.encoder_layers, 1)
        decoders = checks.integer("decoder_layers", self.decoder_layers, 0)
        self.encoder = _part_of(self, TransformerEncoder, encoders)
        self.decoder = _part_of(self, TransformerDecoder, decoders) if decoders else None

    @documents(TransformerOptions)
    def __call__(
        self,
        encoder_inputs: ArrayLike,
        encoder_masks: ArrayLike | None = None,
        decoder_inputs: ArrayLike | None = None,
        decoder_masks: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        **options: Unpack[TransformerOptions],
    ) -> tuple[Array, Presents, Presents | None]:
        """Return (output, the encoder's presents, the decoder's or None).

        `lengths` divides the encoder's input. `causal` and `window` apply to the self-attention of
        the last stack: the decoder, if there is one.
        """
        encoder, decoder, given = self.encoder, self.decoder, checked(options, TransformerOptions)
        if (decoder is None) != (decoder_inputs is None):
            raise ValueError("decoder_inputs must be given exactly when there are decoder layers")
        x, mask = ("encoder_inputs", encoder_inputs), ("encoder_masks", encoder_masks)
        encoding = given if decoder is None else given | {"causal": False, "window": None}
        encoded, presents = run(encoder.blocks, encoder._norm.loaded, x, mask, encoding, None)
        if decoder is None:
            return encoded, presents, None
        target, mask = ("decoder_inputs", decoder_inputs), ("decoder_masks", decoder_masks)
        cross = ("encoder_inputs", encoded), memory_mask, ("decoder_", "")
        y, later = run(decoder.blocks, decoder._norm.loaded, target, mask, given, None, *cross)
        return y, presents, later

    def _parts(self, source: Source) -> Mapping[str, Module]:
        stacks = {"encoder.": self.encoder, "decoder.": self.decoder}
        return {name: stack for name, stack in stacks.items() if isinstance(stack, Module)}
