"""Running a tokenizer on no more of a text than is kept."""

from tokenizers import Encoding, Tokenizer

# A text with more characters than this for each token that is kept is not tokenized whole.
_CHARACTERS_PER_TOKEN = 16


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
