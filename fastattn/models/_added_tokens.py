"""Tokens that are never split. transformers reads them from three files besides tokenizer.json."""

from __future__ import annotations

from tokenizers import AddedToken, Tokenizer

from fastattn.models._checkpoint import Checkpoint
from fastattn.models._values import COLLECTION, FLAG, TEXT, Values, supported

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


def add_declared_tokens(
    tokenizer: Tokenizer, checkpoint: Checkpoint, config: Values, *, rebuilt: bool
) -> None:
    """`rebuilt` says that transformers takes nothing from tokenizer.json but its vocabulary."""
    named = _named(config)
    if "added_tokens_decoder" in config:
        decoder = config.section("added_tokens_decoder")
        ids = sorted(decoder, key=lambda digits: (len(digits), digits))  # as numbers
        listed = [_token(decoder.place(key), decoder[key]) for key in ids]
        tokenizer.add_tokens(listed)
        declared = {token.content for token in (*listed, *named.values())}
        for token in tokenizer.get_added_tokens_decoder().values():
            if rebuilt and not token.special and token.content not in declared:
                place = config.place("added_tokens_decoder")
                raise ValueError(f"{place} lacks {token.content!r}, which tokenizer.json adds")
    else:
        named |= _named(checkpoint.values("special_tokens_map.json", rare=True))
        legacy = checkpoint.values("added_tokens.json", rare=True)
        for content in sorted(legacy.keys() - _added(tokenizer)):
            raise ValueError(f"{legacy.place(content)} must be among tokenizer.json's added tokens")
    added = _added(tokenizer)
    tokenizer.add_tokens([token for token in named.values() if token.content not in added])

    if rebuilt:  # transformers then puts these two around a text, whatever tokenizer.json says
        for key, used in zip(("cls_token", "sep_token"), tokenizer.encode("").tokens, strict=False):
            if key in named:
                supported(config.place(key), named[key].content, [used])


def _added(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _named(values: Values) -> dict[str, AddedToken]:
    """The special tokens: `mask_token` and its like, then the lists of further ones."""
    entries = {
        key: value
        for key, value in values.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    for key in _LISTS:
        more = values.optional(key, COLLECTION) or {}
        entries |= more if isinstance(more, dict) else {f"{key}: {x}": x for x in more}
    return {key: _token(values.place(key), entry) for key, entry in entries.items()}


def _token(place: str, entry: object) -> AddedToken:
    fields = Values(
        place, entry if isinstance(entry, dict) else {"content": entry, "special": True}
    )
    flags = {flag: bool(fields.optional(flag, FLAG)) for flag in _FLAGS if flag in fields}
    return AddedToken(fields.read("content", TEXT), **flags)
