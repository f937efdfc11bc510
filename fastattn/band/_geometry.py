"""Where things lie in a frame and in time, which the layer and its streams share."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._kernels import BandLayout, Split

Edges: TypeAlias = Literal["repeat", "zeros", "valid"]
# A stream's ring, its frames so far and new, and the time and number of the outputs that are due.
Push: TypeAlias = tuple[Array, int, int, int, int]


@dataclass(frozen=True, init=False)
class Geometry:
    """The settings of a `RestrictedAttention`, and the sizes and views that follow from them."""

    num_heads: int
    key_dim: int
    value_dim: int
    left: int
    right: int
    _: KW_ONLY
    dilation: int
    output_context: bool
    scale: float

    @property
    def input_dim(self) -> int:
        """The width of an input frame."""
        return self.num_heads * (2 * self.key_dim + self.value_dim + self._taps)

    @property
    def output_dim(self) -> int:
        """The width of an output frame."""
        return self.num_heads * (self.value_dim + (self._taps if self.output_context else 0))

    @property
    def _taps(self) -> int:
        return self.left + 1 + self.right

    @property
    def _span(self) -> int:
        return (self.left + self.right) * self.dilation

    @property
    def _delay(self) -> int:
        return self.right * self.dilation

    def _frames(self, name: str, value: ArrayLike) -> Array:
        frames = checks.floats(name, value)
        if frames.ndim not in (2, 3) or frames.shape[-1] != self.input_dim:
            form = f"(time, {self.input_dim}) or (time, batch, {self.input_dim})"
            raise checks.wrong_shape(name, frames, form)
        return frames

    def _outputs(self, time: int, edges: Edges) -> tuple[int, int]:
        """The first frame that has an output, and how many do."""
        if not isinstance(edges, str) or edges not in ("repeat", "zeros", "valid"):
            raise ValueError(f"edges must be 'repeat', 'zeros' or 'valid', got {edges!r}")
        if edges == "valid":
            return self.left * self.dilation, max(time - self._span, 0)
        return 0, time

    def _columns(self, heads: Array) -> tuple[Array, Array, Array]:
        values, queries = self.key_dim, self.key_dim + self.value_dim
        return heads[..., queries:], heads[..., :values], heads[..., values:queries]

    def _layout(
        self,
        first: int,
        edges: Edges,
        lengths: Split | None,
        dtype: DType,
        frames: int = 1,
        packed: Split | None = None,
    ) -> BandLayout:
        zero_frame = np.zeros(frames * self.input_dim, dtype) if edges == "zeros" else None
        origin = first - self.left * self.dilation
        return BandLayout(self._taps, self.dilation, origin, lengths, zero_frame, packed)

    def _advance(self, pushes: list[Push], frames: Array, y: Array, edges: Edges) -> None:
        """The streams' kernel call. A row may hold several frames, which count as more heads."""
        entries = frames.shape[1] // self.input_dim
        heads = entries * self.num_heads
        row = np.empty((1, heads, self.input_dim // self.num_heads), frames.dtype)
        output = y.reshape(len(y), heads, self.output_dim // self.num_heads)
        layout = self._layout(0, edges, None, frames.dtype, entries)
        layout.advance(self.scale, pushes, frames, *self._columns(row), output)
