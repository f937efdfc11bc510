"""Running a tokenizer on no more of a text than is kept.

A tokenizer reads all of a text before it truncates, which takes hundreds of bytes a character and
cannot be interrupted. But it splits the text into words first and encodes each alone, so an
excerpt that ends past the last kept word gives the same tokens.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer, models

# The first excerpt has this many for each token wanted, which is twice what prose needs.
_CHARACTERS_PER_TOKEN = 8
# A cut may change the tokens of this many characters before it. That is more than a special
# token, or WordPiece's longest word (100).
_CONTEXT = 128
_LONGEST_TOKEN, _LONGEST_UNIGRAM_TOKEN = 1024, 16  # in characters
_LONGEST_WORD = 50_000  # characters that are read past the kept tokens, to find their word's end
_LONGEST_CUT_ON_LEFT = 100_000  # characters; such a text is tokenized whole
_MOST_TOKENS_COMPARED = 1 << 15


class _Token(NamedTuple):
    id: int
    word: int
    span: tuple[int, int]  # of characters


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
        first, second = (len(_read(tokenizer, text, wanted)[1]) for text in pair)
        if min(first, second) < wanted:
            return first > second
        if wanted >= _MOST_TOKENS_COMPARED:
            raise ValueError(f"both texts have {wanted:,} tokens or more; shorten one")
    return False


def _read(tokenizer: Tokenizer, text: str, wanted: int) -> tuple[Encoding, list[_Token]]:
    """Tokenize a growing excerpt until the rest of `text` cannot change its `wanted` tokens."""
    if tokenizer.truncation["direction"] == "left":
        if len(text) > _LONGEST_CUT_ON_LEFT:
            raise ValueError(f"cannot cut over {_LONGEST_CUT_ON_LEFT:,} characters on the left")
        return _tokenize(tokenizer, text)
    excerpt, position = "", 0
    while True:
        step = max(len(excerpt), _CHARACTERS_PER_TOKEN * wanted, 4 * _CONTEXT)
        excerpt += text[position : position + step]
        position += step
        encoding, tokens = _tokenize(tokenizer, excerpt)
        if position >= len(text) or _another_word_follows(excerpt, tokens, wanted):
            return encoding, tokens

        shorter, filler = _without_filler(excerpt, tokens)
        ids = [token.id for token in tokens]
        # A very long token looks like filler too, but shortening it changes the ids.
        if len(shorter) < len(excerpt) and _ids(tokenizer, shorter) == ids:
            excerpt = shorter
            position = max(position, _past(filler, text, position) - _CONTEXT)

        kept = tokens[wanted - 1].span[1] if len(tokens) >= wanted else wanted * _LONGEST_TOKEN
        if len(excerpt) - kept > _LONGEST_WORD:
            # BPE merges from a word's start, but Unigram picks the best split of the whole word.
            # That has a token's end among any 16 places in a row, so each of those is tried.
            tries = _LONGEST_UNIGRAM_TOKEN if isinstance(tokenizer.model, models.Unigram) else 0
            cuts = (excerpt[: kept + _LONGEST_TOKEN + i] for i in range(tries))
            if len(ids) < wanted or any(_ids(tokenizer, x)[:wanted] != ids[:wanted] for x in cuts):
                raise ValueError(f"cannot cut a word of over {_LONGEST_WORD:,} characters")
            return encoding, tokens


def _tokenize(tokenizer: Tokenizer, text: str) -> tuple[Encoding, list[_Token]]:
    """The truncated encoding, and all the tokens."""
    encoding = tokenizer.encode(text, add_special_tokens=False)
    pieces = [encoding, *encoding.overflowing]
    return encoding, [t for x in pieces for t in map(_Token, x.ids, x.word_ids, x.offsets)]


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return [token.id for token in _tokenize(tokenizer, text)[1]]


def _another_word_follows(excerpt: str, tokens: list[_Token], wanted: int) -> bool:
    """Whether a word starts after the wanted tokens, and well before the excerpt's end."""
    # A special token just past the end may swallow all the white space before it.
    end = len(excerpt[:-_CONTEXT].rstrip())
    return any(t.word != tokens[wanted - 1].word and t.span[0] < end for t in tokens[wanted:])


def _without_filler(excerpt: str, tokens: list[_Token]) -> tuple[str, set[str]]:
    """Shorten the filler: each long stretch in which no token starts or ends.

    Such a stretch is white space that the tokenizer drops, or a word that is one unknown token.
    If the excerpt ends in one, the set holds its characters.
    """
    edges = sorted({0, len(excerpt), *(edge for token in tokens for edge in token.span)})
    pieces, filler = [], set[str]()
    for start, end in pairwise(edges):
        stretch = excerpt[start:end]
        if middle := set(stretch[_CONTEXT:-_CONTEXT]):
            stretch = stretch[:_CONTEXT] + "".join(sorted(middle)) + stretch[-_CONTEXT:]
            if end >= len(excerpt) - 1:  # a last space may be a token, which marks a word's start
                filler = middle
        pieces.append(stretch)
    return "".join(pieces), filler


def _past(filler: set[str], text: str, position: int) -> int:
    """Skip the blocks of `text` that hold nothing but `filler`."""
    while (block := text[position : position + 4 * _CONTEXT]) and filler.issuperset(block):
        position += len(block)
    return position
