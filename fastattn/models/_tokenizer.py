"""Loading a checkpoint's tokenizer."""

from pathlib import Path

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from fastattn.models._architectures.base import Architecture
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._values import COLLECTION, FLAG, TEXT, Values, number, supported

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
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPECIAL_KEYS = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_BERT_SPECIALS = ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")
_MPNET_SPECIALS = ("<s>", "</s>", "[UNK]", "<pad>", "<mask>")
_CLASS_BY_MODEL_TYPE = {"bert": "Bert", "distilbert": "DistilBert", "mpnet": "MPNet"}
_REMEDY = (
    "; to write a complete tokenizer.json, load the tokenizer with transformers' AutoTokenizer, "
    "and call save_pretrained on a copy of the checkpoint"
)


def load_tokenizer(
    checkpoint: Checkpoint,
    settings: Values,
    max_length: int | None,
    architecture: Architecture,
    pairs: bool,
) -> tuple[Tokenizer, int]:
    """The tokenizer and its length limit. Nothing changes it later, so threads can share it."""
    path = checkpoint.find("tokenizer.json")
    config = checkpoint.values("tokenizer_config.json", optional=True)
    name = tokenizer_class(config, checkpoint.values("config.json"))
    tokenizer = _from_json(checkpoint, path) if path else _from_vocabulary(checkpoint, config, name)
    config.refuse("split_special_tokens", "fast_tokenizer_files", "fix_mistral_regex")
    if max_length is None:
        kind = number(shortest_length(tokenizer, pairs))
        key = "model_max_length" if "model_max_length" in config else "max_len"
        stated = settings.optional("max_seq_length", kind) or min(
            config.optional(key, kind) or architecture.context, architecture.context
        )
        max_length = int(min(stated, architecture.longest))
        # No library can run past a table of positions, but rotary ones could go on.
        if stated > max_length and not architecture.positions:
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

    rebuilt = _rebuild_as_class(tokenizer, name, config)
    if rebuilt and tokenizer.num_special_tokens_to_add(False) != 2:
        raise ValueError(f"{path}: post_processor must add the two special tokens that {name} does")
    if name not in _GENERIC_CLASSES:
        _apply_options(tokenizer, config)
    _match_added_tokens(tokenizer, checkpoint, config, rebuilt)
    if settings.flag("do_lower_case"):
        rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
    return tokenizer, max_length


def _from_json(checkpoint: Checkpoint, path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        checkpoint.values("tokenizer.json").choice("version", ["1.0"], "1.0")
        raise checkpoint.damaged(path, error) from error


def _from_vocabulary(checkpoint: Checkpoint, config: Values, name: str | None) -> Tokenizer:
    """BERT's tokenizer, from a vocab.txt whose line n holds token n."""
    name = name or _CLASS_BY_MODEL_TYPE.get(checkpoint.values("config.json")["model_type"])
    if name not in _WORDPIECE_CLASSES or not (path := checkpoint.find("vocab.txt")):
        raise FileNotFoundError(f"{checkpoint.name} has no tokenizer.json{_REMEDY}")
    try:
        read = models.WordPiece.read_file(str(path))
    except Exception as error:  # tokenizers raises no narrower class
        raise checkpoint.damaged(path, error) from error
    ids = {token if i else token.removeprefix("\ufeff"): i for token, i in read.items()}

    defaults = _MPNET_SPECIALS if name == "MPNet" else _BERT_SPECIALS
    stated = Values(str(path), dict(zip(_SPECIAL_KEYS, defaults, strict=True)))
    stated.override(config)
    if "added_tokens_decoder" not in config:
        stated.override(checkpoint.values("special_tokens_map.json", rare=True))
    entries = _special_entries(stated)
    specials = _contents(entries)
    for place, token in specials.items():
        if not isinstance(token, str) or token not in ids:
            raise ValueError(f"{place} {token!r} is not in vocab.txt{_REMEDY}")
    first, last, unknown = (
        str(specials.get(stated.place(key)) or stated.read(key, TEXT)) for key in _SPECIAL_KEYS[:3]
    )

    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    _rebuild_as_class(tokenizer, name, config)
    tokenizer.decoder = decoders.WordPiece()
    frame = processors.RobertaProcessing if name == "MPNet" else processors.BertProcessing
    tokenizer.post_processor = frame((last, ids[last]), (first, ids[first]))
    unique = {entry["content"]: entry for entry in reversed(entries.values())}  # the first wins
    tokenizer.add_special_tokens([_added_token(entry) for entry in unique.values()])
    return tokenizer


def shortest_length(tokenizer: Tokenizer, pairs: bool) -> int:
    """Room for the special tokens, and for one token of each text."""
    return int(tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs)


def tokenizer_class(config: Values, model_config: Values) -> str | None:
    """The transformers class that the checkpoint asks for, less "Tokenizer[Fast]"."""
    if model_config["model_type"] == "modernbert":
        return "TokenizersBackend"  # transformers ignores the class that ModernBERT names
    key = "tokenizer_class"
    name: str | None = config.optional(key, TEXT) or model_config.optional(key, TEXT)
    return name and name.removesuffix("Fast").removesuffix("Tokenizer")


def _rebuild_as_class(tokenizer: Tokenizer, name: str | None, config: Values) -> bool:
    """Replace steps of tokenizer.json, as transformers does for the class `name`.

    True if transformers takes only the vocabulary from the file, and not its special tokens.
    """
    if name in _PYTHON_CLASSES:
        raise ValueError(f"{config.place('tokenizer_class')} {name}Tokenizer is not supported")
    if name == "Llama" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "always" if config.optional("legacy", FLAG) else "first"
        scheme = scheme if config.read("add_prefix_space", FLAG, True) else "never"
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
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
        splitter.add_prefix_space = config.flag("add_prefix_space")


def _match_added_tokens(
    tokenizer: Tokenizer, checkpoint: Checkpoint, config: Values, rebuilt: bool
) -> None:
    """transformers never splits a token that these other files name, so tokenizer.json must not."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    listed = config.section("added_tokens_decoder")
    named = _contents(_special_entries(config))
    if "added_tokens_decoder" not in config:
        mapped = checkpoint.values("special_tokens_map.json", rare=True)
        named |= _contents(_special_entries(mapped))
        legacy = checkpoint.values("added_tokens.json", rare=True)
        named |= {legacy.place(content): content for content in legacy}
    named |= {listed.place(key): listed.section(key).read("content", TEXT) for key in listed}
    if rebuilt:  # transformers then puts these two around a text, whatever tokenizer.json says
        for key, used in zip(("cls_token", "sep_token"), tokenizer.encode("").tokens, strict=False):
            for place in (place for place in named if place.endswith(f": {key}")):
                supported(place, named[place], [used])
    for place, content in named.items():
        if not isinstance(content, str) or content not in added:
            raise ValueError(f"{place} must be among tokenizer.json's added tokens{_REMEDY}")
    if rebuilt and "added_tokens_decoder" in config:  # transformers would drop the others
        for content in sorted(added.keys() - named.values()):
            if not added[content].special:
                place = config.place("added_tokens_decoder")
                raise ValueError(f"{place} lacks {content!r}, which tokenizer.json adds")
    # These flags override those in tokenizer.json.
    tokenizer.add_tokens([_added_token(listed.section(key)) for key in listed])


def _added_token(entry: Values) -> AddedToken:
    return AddedToken(entry["content"], **{k: entry.flag(k) for k in _TOKEN_FLAGS if k in entry})


def _special_entries(values: Values) -> dict[str, Values]:
    """The content and flags of `mask_token` and every other special token, by their places."""
    tokens = {k: x for k, x in values.items() if k.endswith("_token") and isinstance(x, str | dict)}
    for key in "additional_special_tokens", "extra_special_tokens":
        more = values.optional(key, COLLECTION) or {}
        tokens |= more if isinstance(more, dict) else {f"{key}: {x}": x for x in more}
    entries = {k: x if isinstance(x, dict) else {"content": x} for k, x in tokens.items()}
    return {values.place(k): Values(values.place(k), x) for k, x in entries.items()}


def _contents(entries: dict[str, Values]) -> dict[str, object]:
    return {place: entry.get("content") for place, entry in entries.items()}
