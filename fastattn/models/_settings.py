"""What a checkpoint's sentence-transformers files ask for, as plain values."""

from __future__ import annotations

from fastattn.models._checkpoint import Checkpoint
from fastattn.models._pooling import MODES
from fastattn.models._values import (
    FLAG,
    OBJECT,
    SIZE,
    TEXT,
    TEXTS,
    Json,
    number,
    setting,
    supported,
)

_POOLING_FLAGS = (
    "pooling_mode_cls_token",
    "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",
    "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens",
    "pooling_mode_lasttoken",
)
# Early releases of sentence-transformers named the settings file after the architecture.
_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_GENERIC_TOKENIZERS = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")
_UNIMPLEMENTED = (
    *("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
    *("query_length", "document_length", "truncate_dim"),
)


def embedder_settings(checkpoint: Checkpoint) -> Json:
    """Without these files a checkpoint gets mean pooling, as in sentence-transformers."""
    modules = _modules(checkpoint, ["Transformer", "Pooling", "Normalize"])
    settings = _common(checkpoint, modules, "feature-extraction")
    pooling = {}
    if modules:
        if len(modules) < 2:
            raise ValueError(f"modules.json of {checkpoint.name} has no Pooling module")
        pooling = checkpoint.json(setting(modules[1], "path", TEXT) + "/config.json")
    for key in pooling:
        if key.startswith("pooling_mode_") and setting(pooling, key, FLAG, None):
            supported("pooling mode", key, _POOLING_FLAGS)
    flagged = [mode for mode, flag in zip(MODES, _POOLING_FLAGS, strict=True) if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    include_prompt = setting(pooling, "include_prompt", FLAG, True)
    for mode in modes:
        supported("pooling mode", mode, MODES)
        if not include_prompt and mode in ("cls", "weightedmean"):
            raise ValueError(f"include_prompt false is not supported with pooling mode {mode!r}")
    given = setting(settings, "prompts", OBJECT, None) or {}
    prompts = {name: setting(given, name, TEXT, None) or "" for name in given}
    return _text_settings(settings) | {
        "pooling": modes,
        "include_prompt": include_prompt,
        "normalize": len(modules) == 3,
        "prompts": prompts,
        "default_prompt_name": setting(settings, "default_prompt_name", TEXT, None),
    }


def reranker_settings(checkpoint: Checkpoint, config: Json) -> Json:
    for name in setting(config, "architectures", TEXTS, None) or []:
        if not name.endswith("ForSequenceClassification"):
            raise ValueError(
                f"a Reranker needs a ...ForSequenceClassification checkpoint, got {name}"
            )
    settings = _common(checkpoint, _modules(checkpoint, ["Transformer"]), "sequence-classification")
    supported("a reranker's default_prompt_name", settings.get("default_prompt_name"), [None])
    names = setting(config, "id2label", OBJECT, None)
    labels = len(names) if names else setting(config, "num_labels", SIZE, 2)
    nested = setting(config, "sentence_transformers", OBJECT, None) or {}
    activation = (
        setting(settings, "activation_fn", TEXT, None)
        or setting(nested, "activation_fn", TEXT, None)
        or setting(config, "sbert_ce_default_activation_function", TEXT, None)
        or ("Sigmoid" if labels == 1 else "Identity")
    )
    if activation.startswith("torch.nn."):
        activation = activation.rpartition(".")[2]
    supported("activation_fn", activation, ["Identity", "Sigmoid", "Tanh"])
    typed = _gives_token_types(checkpoint.json("tokenizer_config.json", optional=True))
    return _text_settings(settings) | {"labels": labels, "activation": activation, "typed": typed}


def _gives_token_types(config: Json) -> bool:
    """As in transformers 5, where the generic tokenizer gives them only if they are listed."""
    if (inputs := setting(config, "model_input_names", TEXTS, None)) is not None:
        return "token_type_ids" in inputs
    return setting(config, "tokenizer_class", TEXT, None) not in _GENERIC_TOKENIZERS


def _modules(checkpoint: Checkpoint, order: list[str]) -> list[Json]:
    """The entries of modules.json, which must be the first few of `order`."""
    modules: list[Json] = checkpoint.json("modules.json", list, optional=True)
    for index, module in enumerate(modules):
        if not isinstance(module, dict):
            raise ValueError(f"modules.json must list objects, got {module!r} at place {index}")
        path = setting(module, "type", TEXT, "")
        is_standard = path.startswith("sentence_transformers.")
        if not is_standard or [path.rpartition(".")[2]] != order[index : index + 1]:
            raise ValueError(
                f"module {path!r} at place {index} of modules.json is not supported; "
                f"fastattn implements {', then '.join(order)}"
            )
    if modules:
        supported("the Transformer module's path", modules[0].get("path", ""), ["", "."])
    return modules


def _common(checkpoint: Checkpoint, modules: list[Json], task: str) -> Json:
    if not modules:
        return {}
    files = (checkpoint.json(f"sentence_{kind}_config.json", optional=True) for kind in _KINDS)
    settings: Json = next(filter(None, files), {})
    settings |= checkpoint.json("config_sentence_transformers.json", optional=True)
    supported("transformer_task", settings.get("transformer_task", task), [task])
    for key in _UNIMPLEMENTED:
        if settings.get(key):
            raise ValueError(f"the setting {key} {settings[key]!r} is not supported")
    return settings


def _text_settings(settings: Json) -> Json:
    return {
        "max_seq_length": setting(settings, "max_seq_length", number(1), None),
        "do_lower_case": setting(settings, "do_lower_case", FLAG, None),
    }
