"""The keyword arguments of fused attention, for the overloads that type checkers read."""

from typing import TypedDict

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn._core.quantize import Quantize
from fastattn.fused._visibility import Chunk, QueryOffset, Window


class _SharedOptions(TypedDict, total=False):
    causal: bool
    window: Window
    chunk: Chunk
    scale: float | None
    softcap: float | None
    alibi_slopes: ArrayLike | None
    relative_bias: ArrayLike | None
    sinks: ArrayLike | None
    dropout: float
    seed: int | None
    quantize: Quantize
    out: Array | None


class DenseOptions(_SharedOptions, total=False):
    kv_lengths: ArrayLike | None
    mask: ArrayLike | None
    bias: ArrayLike | None
    q_offset: QueryOffset


class PackedOptions(_SharedOptions, total=False):
    lengths: ArrayLike | None
    offsets: ArrayLike | None


class RaggedOptions(PackedOptions, total=False):
    kv_lengths: ArrayLike | None
    kv_offsets: ArrayLike | None
