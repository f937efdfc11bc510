"""The options that say which keys a query sees. _loops/fused/visibility.pxd applies them."""

from typing import Annotated, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, splits
from fastattn._core.checks import Array
from fastattn._core.options import Option, Options
from fastattn._kernels import AttentionProblem
from fastattn.fused._operands import Operands
from fastattn.fused._scoring import RELATIVE_TABLES

Window: TypeAlias = tuple[int | None, int | None] | None
Chunk: TypeAlias = int | tuple[int, int | None] | None

# These use positions as numbers.
_POSITIONAL = frozenset(["chunk", "alibi_slopes", "relative_bias", *RELATIVE_TABLES])
_AT_START = np.zeros(1, np.int64)
_FARTHEST = 2**60  # keeps the arithmetic on positions from overflowing


def _causal(name: str, value: object) -> bool:
    # Truth is not enough: in other libraries, a string or a number here names a kind of mask.
    if (causal := checks.flag(name, value)) != value:
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return causal


def _window(name: str, window: object) -> Window:
    hint = f"{name} must be (left, right), the keys seen on each side, with None for no limit"
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"{hint}, got {window!r}")
    sides = [None if side is None else checks.integer(name, side) for side in window]
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{hint}, got {window!r}")
    return sides[0], sides[1]


def _chunk(name: str, chunk: object) -> Chunk:
    if not isinstance(chunk, (tuple, list)):
        return checks.integer(name, chunk, 1), 0
    if len(chunk) != 2:
        raise ValueError(f"{name} must be a size, or (size, earlier chunks seen), got {chunk!r}")
    size, left = checks.integer("chunk's size", chunk[0], 1), chunk[1]
    return size, None if left is None else checks.integer("chunk's left", left, 0)


def _offset(name: str, value: ArrayLike) -> Array | str:
    if not isinstance(value, str):
        return checks.integers(name, value)
    if value != "end":
        raise ValueError(f"{name} must be integers or 'end', got {value!r}")
    return value


def _mask(name: str, value: ArrayLike) -> Array:
    mask = checks.as_array(name, value)
    if mask.dtype != np.bool_:
        raise TypeError(
            f"{name} must be boolean, with True to attend, got {mask.dtype.name}; "
            "pass mask != 0, or pass numbers to add to the scores as bias"
        )
    return mask


class VisibilityOptions(TypedDict, total=False):
    """A query sees a key unless one of these hides it."""

    causal: Annotated[bool, Option("Hide the keys after each query's position.", _causal, False)]
    window: Annotated[
        Window, Option("(left, right), the keys seen on each side. None is no limit.", _window)
    ]
    chunk: Annotated[
        Chunk,
        Option("C or (C, left): see one's own C keys, and `left` chunks before them.", _chunk),
    ]


class DenseVisibilityOptions(VisibilityOptions, total=False):
    mask: Annotated[
        ArrayLike | None,
        Option("True to attend: (queries, keys), or with the axes of q, any of size 1.", _mask),
    ]
    q_offset: Annotated[
        ArrayLike | Literal["end"] | None,
        Option(
            "The first query's position among the keys: an int, one per entry, or 'end' to align "
            "the last query with the last valid key.",
            _offset,
        ),
    ]
    kv_lengths: Annotated[ArrayLike | None, Option("How many keys of each entry are valid.")]


def bind(
    options: Options, operands: Operands, problem: AttentionProblem, inputs: list[Array]
) -> None:
    """Give the problem its visibility, and add any array that it will read to `inputs`."""
    if (keys := operands.keys) is None and "kv_lengths" in options:
        lengths = operands.per_entry("kv_lengths", options["kv_lengths"])
        keys = splits.entry_lengths("kv_lengths", lengths, lengths.size, operands.k.shape[-2])
    if (mask := options.get("mask")) is not None:
        mask = checks.readable(operands.per_score("mask", mask), mask.dtype)
        inputs.append(mask)
    left, right = options.get("window", (None, None))
    right = 0 if options.get("causal") else right
    offsets = _offsets(options, operands, left is not None or right is not None)
    problem.set_visibility(operands.queries, keys, offsets, left, right, options.get("chunk"), mask)


def _offsets(options: Options, operands: Operands, has_window: bool) -> Array | None:
    """Where each entry's first query stands, or None to put its last at the last key."""
    offset: Array | str | None = options.get("q_offset")
    if isinstance(offset, str) or (offset is None and operands.queries is not None):
        return None
    is_positional = not _POSITIONAL.isdisjoint(options)
    if offset is not None:
        if is_positional and ((offset < -_FARTHEST) | (offset > _FARTHEST)).any():
            raise ValueError(f"q_offset must be within 2**60 for these options, got {offset}")
        return operands.per_entry("q_offset", offset) if offset.ndim else offset.reshape(1)
    if is_positional or has_window:
        queries, keys = operands.scores_shape[-2:]
        if queries != keys:
            raise ValueError(
                f"q_offset must be given to place {queries} queries among {keys} keys, as "
                "causal, window, chunk, alibi_slopes and relative positions need: 0 aligns the "
                "first query with the first key, as PyTorch does, and 'end' the last with the "
                "last, as a cache needs"
            )
    return _AT_START
