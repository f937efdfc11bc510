"""Text to batches of token ids, and the batches' results to one array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fastattn._core.checks import FLOAT32, Array, flag, integer
from fastattn._kernels import Split
from fastattn.models._truncation import encoded

# Tokens in a batch: enough to pay for reading the weights, and few enough to stay in cache.
TOKEN_BUDGET = 1024


class Batch(NamedTuple):
    ids: Array
    types: Array | None
    split: Split


def checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, got {type(text).__name__}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{name} must be valid Unicode, got a lone surrogate at character {error.start}"
            ) from None
    return text


def numbered(name: str, items: Any, expected: str) -> Iterator[tuple[int, Any]]:
    """Enumerate a collection or a stream that has an order."""
    if not isinstance(items, (str, bytes, bytearray, Mapping, set, frozenset)):
        try:
            return enumerate(items)
        except TypeError:
            pass
    raise TypeError(f"{name} must be {expected}, got {type(items).__name__}")


def batches(
    name: str, tokenizer: Tokenizer, items: Iterable[tuple[str, ...]], *, typed: bool
) -> Iterator[Batch]:
    """Consecutive items up to the budget. One that exceeds it is a batch of its own."""
    ids: list[int] = []
    types: list[int] = []
    lengths: list[int] = []

    def batch() -> Batch:
        split = Split("lengths", np.array(lengths, np.int64), True)
        return Batch(np.array(ids, np.int64), np.array(types, np.int64) if typed else None, split)

    for index, item in enumerate(items):
        try:
            encoding = encoded(tokenizer, item)
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
        except Exception as error:
            if type(error) is not Exception:  # which is what tokenizers raises
                raise
            raise ValueError(f"tokenizer.json cannot encode {name}[{index}]: {error}") from error
        if not len(encoding):
            raise ValueError(f"{name}[{index}] has no tokens, and the tokenizer adds none")
        if ids and len(ids) + len(encoding) > TOKEN_BUDGET:
            yield batch()
            ids, types, lengths = [], [], []
        ids += encoding.ids
        lengths.append(len(encoding))
        if typed:
            types += encoding.type_ids
    if ids:
        yield batch()


def reported(
    work: Iterable[Batch],
    items: object,
    *,
    progress: bool = False,
    show_progress_bar: bool | None = None,
    batch_size: int = 32,
    convert_to_numpy: bool = True,
) -> Iterable[Batch]:
    """`work`, with any progress bar. It checks the arguments that change no result."""
    integer("batch_size", batch_size, 1)
    if not flag("convert_to_numpy", convert_to_numpy):
        raise ValueError("convert_to_numpy must be True: results are always NumPy arrays")
    has_bar = show_progress_bar is not None and flag("show_progress_bar", show_progress_bar)
    if flag("progress", progress) or has_bar:
        return _with_progress(work, operator.length_hint(items) or None)
    return work


def gathered(compute: Callable[[Batch], Array], work: Iterable[Batch], width: int) -> Array:
    """The rows of all batches, in a buffer that grows in place: joining would need them twice."""
    rows = bytearray()
    for batch in work:
        rows += compute(batch).tobytes()
    return np.frombuffer(rows, FLOAT32).reshape(-1, width)


def _with_progress(work: Iterable[Batch], total: int | None) -> Iterator[Batch]:
    from tqdm import tqdm

    with tqdm(total=total, unit="text") as bar:
        for batch in work:
            yield batch
            bar.update(batch.split.count)
