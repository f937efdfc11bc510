"""The input of an attention layer, padded or packed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastattn import _kernels
from fastattn._core import checks, splits
from fastattn._core.checks import Array
from fastattn.nn._rows import activations, as_rows


@dataclass(slots=True)
class Tokens:
    """An input: (batch, length, width), or (tokens, width) with a split."""

    name: str
    rows: Array
    shape: tuple[int, ...]
    split: _kernels.Split | None

    @classmethod
    def of(
        cls, name: str, value: Any, width: int, lengths: Any, offsets: Any, prefix: str = ""
    ) -> Tokens:
        array = activations(name, value, width)
        is_ragged = lengths is not None or offsets is not None
        if array.ndim != (2 if is_ragged else 3):
            packed = f"(tokens, {width}) with {prefix}lengths or {prefix}offsets"
            raise checks.wrong_shape(name, array, f"(batch, length, {width}), or {packed}")
        split = splits.split_rows(len(array), lengths, offsets, prefix) if is_ragged else None
        return cls(name, as_rows(array), array.shape, split)

    @property
    def count(self) -> int:
        return self.shape[0] if self.split is None else self.split.count

    def shaped(self, rows: Array) -> Array:
        return np.ascontiguousarray(rows).reshape(self.shape)
