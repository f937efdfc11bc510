"""Recognising the mask functions of transformers as ranges of keys."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Ranges(NamedTuple):
    """The sides of a window, and the size of a chunk. None sets no limit."""

    left: int | None = None
    right: int | None = None
    chunk: int | None = None

    def visible(self, queries: int, keys: int, offset: int) -> Tensor:
        """(queries, keys), where the first query stands at key `offset`."""
        visible = torch.ones(queries, keys, dtype=torch.bool)
        if self.left is not None:
            visible = visible.triu(offset - self.left)
        if self.right is not None:
            visible = visible.tril(offset + self.right)
        if self.chunk is not None:
            positions = torch.arange(offset, offset + queries)[:, None]
            visible &= positions // self.chunk == torch.arange(keys) // self.chunk
        return visible


def ranges_of(function: Any, first_key: int) -> Ranges | None:
    """What a mask function amounts to, or None for any other pattern."""
    if function is masking_utils.causal_mask_function:
        return Ranges(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Ranges()
    read = _readers().get(getattr(function, "__code__", None))
    return read and read(first_key, **inspect.getclosurevars(function).nonlocals)


# Each takes the variables of one kind of closure, by their private names.


def _left_window(_: int, sliding_window: int) -> Ranges | None:
    return Ranges(sliding_window - 1) if _is_size(sliding_window) else None


def _both_windows(_: int, sliding_window: int) -> Ranges | None:
    return Ranges(sliding_window, sliding_window) if _is_size(sliding_window) else None


def _chunks(first_key: int, chunk_size: int, left_padding: Tensor) -> Ranges | None:
    """Theirs start after an entry's padding, and ours at the first key."""
    return None if ((left_padding - first_key) % chunk_size).any() else Ranges(chunk=chunk_size)


def _intersection(first_key: int, mask_functions: Any) -> Ranges | None:
    parts = [ranges for part in mask_functions if (ranges := ranges_of(part, first_key))]
    lefts, rights, chunks = ({n for part in parts if (n := part[i]) is not None} for i in range(3))
    if len(parts) != len(mask_functions) or len(chunks) > 1:
        return None
    return Ranges(*(min(limits, default=None) for limits in (lefts, rights, chunks)))


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value >= 1


@cache
def _readers() -> dict[CodeType | None, Callable[..., Any]]:
    """By the code that a factory's closures share. A reader that fails on a sample is left out."""
    samples: list[tuple[Callable[..., Any], str, tuple[Any, ...]]] = [
        (_left_window, "sliding_window_overlay", (3,)),
        (_both_windows, "sliding_window_bidirectional_overlay", (3,)),
        (_chunks, "chunked_overlay", (3, torch.tensor([6]))),
        (_intersection, "and_masks", (masking_utils.causal_mask_function,)),
    ]
    readers, places, zero = {}, torch.arange(12), torch.tensor(0)
    for read, factory, arguments in samples:
        with suppress(Exception):
            sample = getattr(masking_utils, factory)(*arguments)
            ranges = read(0, **inspect.getclosurevars(sample).nonlocals)
            if torch.equal(ranges.visible(12, 12, 0), sample(zero, zero, places[:, None], places)):
                readers[sample.__code__] = read
    return readers
