"""Running a tokenizer on little more of a text than is kept.

A tokenizer reads all of a text before it truncates, which takes hundreds of bytes a character and
cannot be interrupted. But it splits the text into words first and encodes each alone, so a prefix
that ends past the last kept word gives the same tokens.
"""

import math

from tokenizers import Encoding, Tokenizer, models

_CHARACTERS_PER_TOKEN = 8  # of the first prefix tried: twice what prose needs
# A cut may change the tokens of this many characters before it. That is more than a special
# token, or WordPiece's longest word (100).
_CONTEXT = 128
_LONGEST_PREFIX = 100_000  # characters, for a limit of up to 3,000 tokens or so
_MOST_TOKENS_COMPARED = 1 << 15


def encoded(tokenizer: Tokenizer, item: tuple[str, ...]) -> Encoding:
    """The tokens of `tokenizer.encode(*item)`, for a text or a pair of any length."""
    limit, side = tokenizer.truncation["max_length"], tokenizer.truncation["direction"]
    # That call cuts each text into pieces of `limit` tokens, and builds every pair of pieces.
    if math.prod(1 + len(text) // limit for text in item) <= 2 * _CHARACTERS_PER_TOKEN:
        return tokenizer.encode(*item)  # encode_batch's thread pool does not survive a fork
    parts = [_read(tokenizer, text, limit)[0] for text in item]
    # Two long texts share the limit equally. An odd token goes to the longer, or else the second.
    has_odd_token = (limit - tokenizer.num_special_tokens_to_add(True)) % 2
    both_are_cut = [len(part) for part in parts] == [limit, limit]
    if has_odd_token and both_are_cut and _first_is_longer(tokenizer, item, limit):
        parts[1].truncate(limit - 1, direction=side)
    return tokenizer.post_process(*parts)


def _first_is_longer(tokenizer: Tokenizer, pair: tuple[str, ...], wanted: int) -> bool:
    while pair[0] != pair[1]:
        wanted *= 4
        first, second = (sum(map(len, _read(tokenizer, text, wanted))) for text in pair)
        if min(first, second) < wanted:
            return first > second
        if wanted >= _MOST_TOKENS_COMPARED:
            raise ValueError(f"both texts have {wanted:,} tokens or more; shorten one")
    return False


def _read(tokenizer: Tokenizer, text: str, wanted: int) -> list[Encoding]:
    """The kept piece of tokens and the further ones, of a prefix that settles the `wanted`."""
    most = max(_LONGEST_PREFIX, 4 * _CHARACTERS_PER_TOKEN * wanted)
    size = max(_CHARACTERS_PER_TOKEN * wanted, 4 * _CONTEXT)
    if tokenizer.truncation["direction"] == "left":
        size = most = _LONGEST_PREFIX
        if len(text) > most:
            raise ValueError(f"cannot cut over {most:,} characters on the left")
    while True:
        kept = tokenizer.encode(text[:size], add_special_tokens=False)
        pieces = [kept, *kept.overflowing]
        if size >= len(text) or _settles(tokenizer, text[:size], pieces, wanted):
            return pieces
        if size == most:
            raise ValueError(f"cannot cut it: its kept tokens depend on over {most:,} characters")
        size = min(2 * size, most)


def _settles(tokenizer: Tokenizer, prefix: str, pieces: list[Encoding], wanted: int) -> bool:
    """Whether nothing that follows `prefix` can change its first `wanted` tokens."""
    words = [word for piece in pieces for word in piece.word_ids]
    starts = [start for piece in pieces for start, _ in piece.offsets]
    end = len(prefix[:-_CONTEXT].rstrip())  # a special token may swallow the spaces before it
    if any(words[i] != words[wanted - 1] and starts[i] < end for i in range(wanted, len(words))):
        return True
    # The last kept word goes on. BPE merges from a word's start, so a distant end does not matter.
    goes_far = len(words) > wanted + _CONTEXT and end - starts[wanted] > _LONGEST_PREFIX // 2
    if not goes_far or not isinstance(tokenizer.model, models.Unigram):
        return goes_far
    # Unigram picks the best split of the whole word. Its tokens have at most 16 characters, so one
    # of them ends at one of any 16 places in a row. Each of those must give the same kept tokens.
    cuts = (prefix[: starts[wanted] + 1024 + i] for i in range(16))
    return all(tokenizer.encode(x, add_special_tokens=False).ids == pieces[0].ids for x in cuts)
