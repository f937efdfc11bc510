"""Running a tokenizer on no more of a text than is kept.

A tokenizer reads all of a text before it truncates, at hundreds of bytes a character and deaf to
Ctrl-C. But it splits the text into words first and encodes each alone, so an excerpt that ends
past the last kept word gives the same tokens.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

# In the first excerpt, for each token wanted. Prose has about half as many.
_CHARACTERS_PER_TOKEN = 8
# How far a cut can reach: more than a special token, or WordPiece's longest word (100).
_CONTEXT = 128
_LONGEST_TOKEN = 1024
# How far the end of the last kept word is looked for. On the right the word is then cut there. On
# the left it is refused, since BPE's merges run from a word's start.
_LONGEST_WORD = {"right": 50_000, "left": 100_000}
# Two texts that both have this many tokens are compared by their characters.
_MOST_TOKENS_COMPARED = 1 << 15


class _Token(NamedTuple):
    """Its span counts characters from the end of the text that is kept."""

    id: int
    word: int
    start: int
    end: int


def encoded(tokenizer: Tokenizer, item: tuple[str, ...]) -> Encoding:
    """The tokens of `tokenizer.encode(*item)`, for a text or a pair of any length."""
    limit, side = tokenizer.truncation["max_length"], tokenizer.truncation["direction"]
    # That call joins each piece that it cuts from a query with each that it cuts from the passage.
    if math.prod(1 + len(text) // limit for text in item) <= 2 * _CHARACTERS_PER_TOKEN:
        return tokenizer.encode(*item)  # encode_batch's thread pool does not survive a fork
    parts = [_read(tokenizer, text, limit)[0] for text in item]
    has_odd_token = (limit - tokenizer.num_special_tokens_to_add(True)) % 2
    both_are_cut = [len(part) for part in parts] == [limit, limit]
    if has_odd_token and both_are_cut and _first_is_longer(tokenizer, item, limit):
        parts[1].truncate(limit - 1, direction=side)  # the longer text gets it, or else the second
    return tokenizer.post_process(*parts)


def _first_is_longer(tokenizer: Tokenizer, pair: tuple[str, ...], wanted: int) -> bool:
    while wanted < _MOST_TOKENS_COMPARED:
        wanted = min(4 * wanted, _MOST_TOKENS_COMPARED)
        first, second = (len(_read(tokenizer, text, wanted)[1]) for text in pair)
        if min(first, second) < wanted:
            return first > second
    return len(pair[0]) > len(pair[1])


def _read(tokenizer: Tokenizer, text: str, wanted: int) -> tuple[Encoding, list[_Token]]:
    """Tokenize a growing excerpt until the rest of `text` cannot change its `wanted` tokens."""
    side = tokenizer.truncation["direction"]
    if side == "left":
        text = text[::-1]  # so that what is kept comes first; _tokenize turns an excerpt back
    excerpt, position = "", 0
    while True:
        step = max(len(excerpt), _CHARACTERS_PER_TOKEN * wanted, 4 * _CONTEXT)
        excerpt += text[position : position + step]
        position += step
        encoding, tokens = _tokenize(tokenizer, excerpt)
        if position >= len(text) or _is_settled(tokenizer, excerpt, tokens, wanted):
            return encoding, tokens

        shorter, filler = _without_filler(excerpt, tokens)
        # A very long token looks like filler, until it is shortened.
        if len(shorter) < len(excerpt) and _ids(_tokenize(tokenizer, shorter)[1]) == _ids(tokens):
            excerpt = shorter
            position = max(position, _past(filler, text, position) - _CONTEXT)

        kept = tokens[wanted - 1].end if len(tokens) >= wanted else wanted * _LONGEST_TOKEN
        if len(excerpt) - kept > _LONGEST_WORD[side]:
            if side == "left":
                raise ValueError(
                    f"cannot truncate on the left inside a word or a run of more than "
                    f"{_LONGEST_WORD[side]:,} characters; shorten the text first"
                )
            return encoding, tokens


def _tokenize(tokenizer: Tokenizer, excerpt: str) -> tuple[Encoding, list[_Token]]:
    """The truncated encoding, and all the tokens in the order of `excerpt`."""
    is_reversed, size = tokenizer.truncation["direction"] == "left", len(excerpt)
    encoding = tokenizer.encode(excerpt[::-1] if is_reversed else excerpt, add_special_tokens=False)
    tokens: list[_Token] = []
    for piece in [encoding, *encoding.overflowing]:
        rows = list(zip(piece.ids, piece.word_ids, piece.offsets, strict=True))
        if is_reversed:
            rows = [(id_, word, (size - end, size - start)) for id_, word, (start, end) in rows]
            rows.reverse()
        tokens += (_Token(id_, word, *span) for id_, word, span in rows)
    return encoding, tokens


def _ids(tokens: list[_Token]) -> list[int]:
    return [token.id for token in tokens]


def _is_settled(tokenizer: Tokenizer, excerpt: str, tokens: list[_Token], wanted: int) -> bool:
    """Whether another word follows the wanted tokens, well clear of the cut."""
    following = next((t for t in tokens[wanted:] if t.word != tokens[wanted - 1].word), None)
    # A special token beyond the cut may swallow all the white space before it.
    if following is None or following.start >= len(excerpt[:-_CONTEXT].rstrip()):
        return False
    if tokenizer.truncation["direction"] == "right":
        return True
    # Some tokenizers split a run of spaces or digits into words by counting from its start.
    return _ids(_tokenize(tokenizer, excerpt[:-1])[1][:wanted]) == _ids(tokens[:wanted])


def _without_filler(excerpt: str, tokens: list[_Token]) -> tuple[str, set[str]]:
    """Shorten each long stretch in which no token starts or ends.

    Such a stretch is white space that the tokenizer drops, or a word that is one unknown token.
    If the excerpt ends in one, the set holds its characters.
    """
    edges = sorted({0, len(excerpt), *(t.start for t in tokens), *(t.end for t in tokens)})
    pieces, filler = [], set[str]()
    for start, end in pairwise(edges):
        stretch = excerpt[start:end]
        if middle := set(stretch[_CONTEXT:-_CONTEXT]):
            stretch = stretch[:_CONTEXT] + "".join(sorted(middle)) + stretch[-_CONTEXT:]
            if end >= len(excerpt) - 1:  # a word-start marker may claim the last character
                filler = middle
        pieces.append(stretch)
    return "".join(pieces), filler


def _past(filler: set[str], text: str, position: int) -> int:
    """Skip the blocks of `text` that hold nothing but `filler`."""
    while (block := text[position : position + 4 * _CONTEXT]) and filler.issuperset(block):
        position += len(block)
    return position
