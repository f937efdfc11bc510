"""Text to batches of token ids, and the batches' results to one array."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from tokenizers import Tokenizer

from fastattn._core.checks import FLOAT32, Array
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


def checked_pair(name: str, pair: Sequence[object]) -> tuple[str, str]:
    if len(pair) != 2:
        raise ValueError(f"{name} must be a pair of texts, got {len(pair)} items")
    return checked_text(f"{name}[0]", pair[0]), checked_text(f"{name}[1]", pair[1])


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def numbered(name: str, items: Any, expected: str) -> Iterator[tuple[int, Any]]:
    """Enumerate a collection or a stream that has an order."""
    is_table = hasattr(items, "columns")  # a DataFrame would yield the names of its columns
    if not is_table and not isinstance(items, (str, bytes, bytearray, Mapping, set, frozenset)):
        try:
            return enumerate(items)
        except TypeError:
            pass
    raise TypeError(f"{name} must be {expected}, got {type(items).__name__}")


def batches(
    name: str, tokenizer: Tokenizer, items: Iterable[tuple[str, ...]], typed: bool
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


def with_progress(work: Iterable[Batch], items: object) -> Iterator[Batch]:
    from tqdm import tqdm

    with tqdm(total=operator.length_hint(items) or None, unit="text") as bar:
        for batch in work:
            yield batch
            bar.update(batch.split.count)


def gathered(compute: Callable[[Batch], Array], work: Iterable[Batch], width: int) -> Array:
    """The rows of all batches, in a buffer that grows in place: joining would need them twice."""
    rows = bytearray()
    for batch in work:
        rows += compute(batch).tobytes()
    return np.frombuffer(rows, FLOAT32).reshape(-1, width)
