"""Loading a checkpoint's tokenizer."""

from __future__ import annotations

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from fastattn.models._added_tokens import add_declared_tokens
from fastattn.models._architectures.base import Architecture
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._values import FLAG, TEXT, Values, number

BERT_CLASSES = (
    *("Bert", "ConvBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"),
    *("DPRContextEncoder", "DPRQuestionEncoder"),
)
_WORDPIECE_CLASSES = (*BERT_CLASSES, "DistilBert", "MPNet")
_GENERIC_CLASSES = ("PreTrained", "TokenizersBackend")
# These split words in Python, and never read tokenizer.json.
_PYTHON_CLASSES = ("BertJapanese", "Bertweet", "Phobert")
# BertNormalizer's attributes, by their keys in tokenizer_config.json.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer(
    checkpoint: Checkpoint,
    settings: Values,
    max_length: int | None,
    architecture: Architecture,
    *,
    pairs: bool,
) -> tuple[Tokenizer, int]:
    """The tokenizer and its length limit. Nothing changes it later, so threads can share it."""
    path = checkpoint.require("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        checkpoint.values("tokenizer.json").choice("version", ["1.0"], "1.0")
        raise checkpoint.damaged(path, error) from error
    config = checkpoint.values("tokenizer_config.json", optional=True)
    config.refuse("split_special_tokens", "fast_tokenizer_files", "fix_mistral_regex")
    if max_length is None:
        kind = number(shortest_length(tokenizer, pairs))
        key = "model_max_length" if "model_max_length" in config else "max_len"
        stated = settings.optional("max_seq_length", kind) or min(
            config.optional(key, kind) or architecture.context, architecture.context
        )
        max_length = int(min(stated, architecture.longest))
        if stated > max_length and not architecture.has_position_table:
            raise ValueError(
                f"{settings.place('max_seq_length')} {stated} is not supported; "
                f"pass max_length={max_length} to cut texts there instead"
            )
    if max_length < (shortest := shortest_length(tokenizer, pairs)):
        raise ValueError(f"max_length must be at least {shortest}, got {max_length}")
    tokenizer.no_padding()
    saved_side = (tokenizer.truncation or {}).get("direction", "right")
    side = config.choice("truncation_side", ["right", "left"], saved_side)
    tokenizer.enable_truncation(max_length, direction=side)

    name = tokenizer_class(config, checkpoint.values("config.json"))
    if name in _PYTHON_CLASSES:
        raise ValueError(f"{config.place('tokenizer_class')} {name}Tokenizer is not supported")
    rebuilt = _rebuild_as_class(tokenizer, name, config)
    if rebuilt and tokenizer.num_special_tokens_to_add(False) != 2:
        raise ValueError(f"{path}: post_processor must add the two special tokens that {name} does")
    if name == "Llama" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "always" if config.optional("legacy", FLAG) else "first"
        scheme = scheme if config.read("add_prefix_space", FLAG, True) else "never"
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    if name not in _GENERIC_CLASSES:
        _apply_options(tokenizer, config)
    add_declared_tokens(tokenizer, checkpoint, config, rebuilt=rebuilt)
    if settings.optional("do_lower_case", FLAG):
        rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return tokenizer, max_length


def shortest_length(tokenizer: Tokenizer, pairs: bool) -> int:
    """Room for the special tokens, and for one token of each text."""
    return int(tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs)


def with_max_length(tokenizer: Tokenizer, max_length: int) -> Tokenizer:
    """A copy, since other threads may be using the original."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.enable_truncation(max_length, direction=tokenizer.truncation["direction"])
    return copy


def tokenizer_class(config: Values, model_config: Values) -> str | None:
    """The transformers class that the checkpoint asks for, less "Tokenizer[Fast]"."""
    if model_config["model_type"] == "modernbert":
        return "TokenizersBackend"  # transformers ignores the class that ModernBERT names
    key = "tokenizer_class"
    name: str | None = config.optional(key, TEXT) or model_config.optional(key, TEXT)
    return name and name.removesuffix("Fast").removesuffix("Tokenizer")


def _rebuild_as_class(tokenizer: Tokenizer, name: str | None, config: Values) -> bool:
    """Replace the steps of tokenizer.json, if transformers does so for the class `name`."""
    if name in _WORDPIECE_CLASSES and isinstance(tokenizer.model, models.WordPiece):
        tokenizer.model.max_input_chars_per_word = 100
        tokenizer.model.continuing_subword_prefix = "##"
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif name == "Roberta" and isinstance(tokenizer.model, models.BPE):
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif name == "XLMRoberta" and isinstance(tokenizer.model, models.Unigram):
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
    else:
        return False
    return True


def _apply_options(tokenizer: Tokenizer, config: Values) -> None:
    """As in transformers, tokenizer_config.json overrides tokenizer.json."""
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & config.keys():
            value = config.read(key, FLAG, None)
            if value is not None or key == "strip_accents":  # null: strip when lower-casing
                setattr(normalizer, _BERT_OPTIONS[key], None if value is None else bool(value))
    if isinstance(splitter, pre_tokenizers.ByteLevel) and "add_prefix_space" in config:
        splitter.add_prefix_space = bool(config.optional("add_prefix_space", FLAG))
