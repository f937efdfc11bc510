"""Which options each call of fused attention takes."""

from typing import Annotated, TypedDict

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn._core.options import Option
from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.fused._scoring import DenseScoreOptions, ScoreOptions
from fastattn.fused._visibility import DenseVisibilityOptions, VisibilityOptions


class DenseOptions(DenseScoreOptions, DenseVisibilityOptions):
    pass


class PackedOptions(ScoreOptions, VisibilityOptions, total=False):
    lengths: Annotated[ArrayLike | None, Option("How many queries each sequence has.")]
    offsets: Annotated[ArrayLike | None, Option("Or each one's first row, and then the total.")]


class RaggedOptions(PackedOptions, total=False):
    kv_lengths: Annotated[ArrayLike | None, Option("How many keys each has, if not as many.")]
    kv_offsets: Annotated[ArrayLike | None, Option("The same as offsets, for the keys.")]


class _Forward(TypedDict, total=False):
    quantize: Annotated[
        Quantize,
        Option("'int16' or 'int8' permits integer products.", lambda _, x: checked_quantize(x)),
    ]
    out: Annotated[Array | None, Option("Where to write the output.")]


class DenseForward(DenseOptions, _Forward):
    pass


class RaggedForward(RaggedOptions, _Forward):
    pass


class PagedForward(PackedOptions, _Forward):
    pass
