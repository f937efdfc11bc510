"""Text to batches of token ids, and the batches' results to one array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers

from fastattn._checks import FLOAT32, Array
from fastattn._kernels import Split
from fastattn.models._checkpoint import Checkpoint, Json, damaged, supported

# Tokens in a batch: enough to pay for reading the weights, and few enough to stay in cache.
TOKEN_BUDGET = 1024
# A text with more characters than this for each token that is kept is not tokenized whole.
_CHARACTERS_PER_TOKEN = 16
# BertNormalizer's attributes, by their keys in tokenizer_config.json.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class Batch(NamedTuple):
    ids: Array
    types: Array | None
    split: Split


def load_tokenizer(
    checkpoint: Checkpoint, settings: Json, max_length: int | None, longest: int, *, pairs: bool
) -> tuple[Tokenizer, int]:
    """The tokenizer and its length limit. Nothing changes it later, so threads can share it."""
    path = checkpoint.require("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        raise damaged(path, error) from error
    config = checkpoint.json("tokenizer_config.json", optional=True)
    if max_length is None:
        stated = settings.get("max_seq_length") or config.get("model_max_length") or longest
        max_length = int(min(stated, longest))
    shortest = tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs
    if max_length < shortest:
        raise ValueError(f"max_length must be at least {shortest}, got {max_length}")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, direction=config.get("truncation_side", "right"))

    # As in transformers, tokenizer_config.json overrides tokenizer.json.
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & config.keys():
            setattr(normalizer, _BERT_OPTIONS[key], config[key])
    if isinstance(splitter, pre_tokenizers.ByteLevel) and "add_prefix_space" in config:
        splitter.add_prefix_space = bool(config["add_prefix_space"])
    supported("split_special_tokens", config.get("split_special_tokens") or False, [False])
    if settings.get("do_lower_case"):
        rest = [] if normalizer is None else [normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return tokenizer, max_length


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


def encoded(tokenizer: Tokenizer, item: tuple[str, ...]) -> Encoding:
    """The tokens of `tokenizer.encode(*item)`, without its cost on over-long texts.

    That call reads all of a text, deaf to Ctrl-C, and joins each piece that it cuts from a query
    with each piece that it cuts from the passage.
    """
    limit, side = tokenizer.truncation["max_length"], tokenizer.truncation["direction"]
    if max(map(len, item)) <= _CHARACTERS_PER_TOKEN * limit:
        return tokenizer.encode(*item)  # encode_batch's thread pool does not survive a fork
    parts = [_kept_tokens(tokenizer, text, limit, side) for text in item]
    if [len(part) for part in parts] == [limit, limit]:
        # The longer text of the two gets the odd token, so it has to stay the longer.
        wholes = (tokenizer.encode(text, add_special_tokens=False) for text in item)
        first, second = (sum(map(len, whole.overflowing)) for whole in wholes)
        if first != second:
            parts[first > second].truncate(limit - 1, direction=side)
    return tokenizer.post_process(*parts)


def _kept_tokens(tokenizer: Tokenizer, text: str, limit: int, side: str) -> Encoding:
    """Up to `limit` tokens, from as few whole words as give that many."""
    size = _CHARACTERS_PER_TOKEN * limit
    while side == "right" and size < len(text):
        words = text[:size].rpartition(" ")[0].rstrip()
        encoding = tokenizer.encode(words, add_special_tokens=False)
        if len(encoding) == limit:
            return encoding
        size *= 4
    return tokenizer.encode(text, add_special_tokens=False)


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
        encoding = encoded(tokenizer, item)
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


def gathered(
    compute: Callable[[Batch], Array],
    work: Iterable[Batch],
    width: int,
    items: object,
    *,
    progress: bool,
) -> Array:
    """The rows of all batches, in a buffer that grows in place: joining would need them twice."""
    if progress:
        work = _with_progress(work, operator.length_hint(items) or None)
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
