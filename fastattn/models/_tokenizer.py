"""Loading a checkpoint's tokenizer."""

from __future__ import annotations

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from fastattn.models._checkpoint import Checkpoint
from fastattn.models._values import FLAG, Values, number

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
