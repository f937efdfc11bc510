"""Which keys a query sees. _loops/attention/visibility.pxd makes a range of it for each row."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, splits
from fastattn._core.checks import Array
from fastattn._kernels import AttentionProblem
from fastattn.fused._operands import Operands

Window: TypeAlias = "tuple[int | None, int | None] | None"
Chunk: TypeAlias = "int | tuple[int, int | None] | None"
QueryOffset: TypeAlias = "ArrayLike | Literal['end'] | None"

_AT_START = np.zeros(1, np.int64)
_FARTHEST = 2**60  # keeps the arithmetic on positions from overflowing


class Visibility:
    """A query sees the valid keys in the window and the chunks at its position, and in the mask.

    Values are checked here and shapes in `bind`, so one record can serve many calls. A ragged
    batch takes no `mask` or `kv_lengths`, and its `q_offset` is "end" by default.
    """

    __slots__ = ("chunk", "kv_lengths", "left", "mask", "q_offset", "right")

    def __init__(
        self,
        *,
        causal: bool = False,
        window: Window = None,
        chunk: Chunk = None,
        q_offset: QueryOffset = None,
        kv_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        # Truth is not enough: in other libraries, a string or a number here names a kind of mask.
        if type(causal) is not bool and checks.flag("causal", causal) != causal:
            raise TypeError(f"causal must be True or False, got {causal!r}")
        self.left, right = (None, None) if window is None else _checked_window(window)
        self.right = 0 if causal else right
        self.chunk = None if chunk is None else _checked_chunk(chunk)
        self.q_offset = None if q_offset is None else _checked_offset(q_offset)
        self.kv_lengths = kv_lengths
        self.mask = None if mask is None else _checked_mask(mask)

    def limit_left(self, keys: int) -> None:
        """Refuse a window or chunks that reach past the earlier keys which a cache keeps."""
        reaches = [] if self.left is None else [self.left]
        if self.chunk is not None and self.chunk[1] is not None:
            reaches.append(self.chunk[0] * (self.chunk[1] + 1) - 1)
        needed = min(reaches, default=None)
        if needed is None or needed > keys:
            raise ValueError(
                f"window and chunk must stay within the cache's window={keys}, "
                f"but these need a cache with window={needed}"
            )

    def bind(
        self, operands: Operands, problem: AttentionProblem, inputs: list[Array], positional: bool
    ) -> None:
        """Add any array that the kernel will read to `inputs`. `positional` is for the scoring."""
        keys, mask = operands.keys, self.mask
        if self.kv_lengths is not None:
            lengths = operands.per_entry("kv_lengths", self.kv_lengths)
            keys = splits.entry_lengths("kv_lengths", lengths, lengths.size, operands.k.shape[-2])
        if mask is not None:
            mask = checks.readable(operands.per_score("mask", mask), mask.dtype)
            inputs.append(mask)
        problem.set_visibility(
            queries=operands.queries,
            keys=keys,
            offsets=self._offsets(operands, positional or self.chunk is not None),
            left=self.left,
            right=self.right,
            chunk=self.chunk,
            mask=mask,
        )

    def _offsets(self, operands: Operands, positional: bool) -> Array | None:
        """Where each entry's first query stands, or None to put its last at the last key."""
        offset = self.q_offset
        if isinstance(offset, str) or (offset is None and operands.queries is not None):
            return None
        if offset is not None:
            if positional and ((offset < -_FARTHEST) | (offset > _FARTHEST)).any():
                raise ValueError(f"q_offset must be within 2**60 for these options, got {offset}")
            return operands.per_entry("q_offset", offset) if offset.ndim else offset.reshape(1)
        if positional or self.left is not None or self.right is not None:
            queries, keys = operands.scores_shape[-2:]
            if queries != keys:
                raise ValueError(
                    f"q_offset must be given to place {queries} queries among {keys} keys, as "
                    "causal, window, chunk, alibi_slopes and relative_bias need: 0 aligns the "
                    "first query with the first key, as PyTorch does, and 'end' the last with the "
                    "last, as a cache needs"
                )
        return _AT_START


def _checked_window(window: object) -> tuple[int | None, int | None]:
    hint = "window must be (left, right), the keys seen on each side, with None for no limit"
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"{hint}, got {window!r}")
    sides = [None if side is None else checks.integer("window", side) for side in window]
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{hint}, got {window!r}")
    return sides[0], sides[1]


def _checked_chunk(chunk: object) -> tuple[int, int | None]:
    if not isinstance(chunk, (tuple, list)):
        return checks.integer("chunk", chunk, 1), 0
    if len(chunk) != 2:
        raise ValueError(f"chunk must be a size, or (size, earlier chunks seen), got {chunk!r}")
    size, left = checks.integer("chunk's size", chunk[0], 1), chunk[1]
    return size, None if left is None else checks.integer("chunk's left", left, 0)


def _checked_offset(value: ArrayLike) -> Array | Literal["end"]:
    if not isinstance(value, str):
        return checks.integers("q_offset", value)
    if value != "end":
        raise ValueError(f"q_offset must be integers or 'end', got {value!r}")
    return "end"


def _checked_mask(value: ArrayLike) -> Array:
    mask = checks.as_array("mask", value)
    if mask.dtype != np.bool_:
        raise TypeError(
            f"mask must be boolean, with True to attend, got {mask.dtype.name}; "
            "pass mask != 0, or pass numbers to add to the scores as bias"
        )
    return mask
