"""A checkpoint's tokenizer: loading it, and running it on no more of a text than is kept."""

from __future__ import annotations

from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers

from fastattn.models._checkpoint import Checkpoint
from fastattn.models._values import FLAG, Values, number

# A text with more characters than this for each token that is kept is not tokenized whole.
_CHARACTERS_PER_TOKEN = 16
# BertNormalizer's attributes, by their keys in tokenizer_config.json.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer(
    checkpoint: Checkpoint, settings: Values, max_length: int | None, longest: int, *, pairs: bool
) -> tuple[Tokenizer, int]:
    """The tokenizer and its length limit. Nothing changes it later, so threads can share it."""
    path = checkpoint.require("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        raise checkpoint.damaged(path, error) from error
    config = checkpoint.values("tokenizer_config.json", optional=True)
    shortest = tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs
    if max_length is None:
        kind = number(shortest)
        stated = settings.optional("max_seq_length", kind) or config.optional(
            "model_max_length", kind
        )
        max_length = int(min(stated or longest, longest))
    if max_length < shortest:
        raise ValueError(f"max_length must be at least {shortest}, got {max_length}")
    tokenizer.no_padding()
    side = config.choice("truncation_side", ["right", "left"], "right")
    tokenizer.enable_truncation(max_length, direction=side)

    # As in transformers, tokenizer_config.json overrides tokenizer.json.
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & config.keys():
            value = config.read(key, FLAG, None)
            if value is not None or key == "strip_accents":  # whose null means "if lower-casing"
                setattr(normalizer, _BERT_OPTIONS[key], None if value is None else bool(value))
    if isinstance(splitter, pre_tokenizers.ByteLevel) and "add_prefix_space" in config:
        splitter.add_prefix_space = bool(config.optional("add_prefix_space", FLAG))
    config.refuse("split_special_tokens")
    if settings.optional("do_lower_case", FLAG):
        rest = [] if normalizer is None else [normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return tokenizer, max_length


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
