"""What a checkpoint's sentence-transformers files ask for, as plain values."""

from __future__ import annotations

from fastattn.models._checkpoint import Checkpoint, Json, supported
from fastattn.models._pooling import MODES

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
        pooling = checkpoint.json(f"{modules[1]['path']}/config.json")
    for key, value in pooling.items():
        if key.startswith("pooling_mode_") and value:
            supported("pooling mode", key, _POOLING_FLAGS)
    flagged = [mode for mode, flag in zip(MODES, _POOLING_FLAGS, strict=True) if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    include_prompt = pooling.get("include_prompt", True)
    for mode in modes:
        supported("pooling mode", mode, MODES)
        if not include_prompt and mode in ("cls", "weightedmean"):
            raise ValueError(f"include_prompt false is not supported with pooling mode {mode!r}")
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    return _text_settings(settings) | {
        "pooling": modes,
        "include_prompt": include_prompt,
        "normalize": len(modules) == 3,
        "prompts": prompts,
        "default_prompt_name": settings.get("default_prompt_name"),
    }


def reranker_settings(checkpoint: Checkpoint, config: Json) -> Json:
    for name in config.get("architectures") or []:
        if not name.endswith("ForSequenceClassification"):
            raise ValueError(
                f"a Reranker needs a ...ForSequenceClassification checkpoint, got {name}"
            )
    settings = _common(checkpoint, _modules(checkpoint, ["Transformer"]), "sequence-classification")
    supported("a reranker's default_prompt_name", settings.get("default_prompt_name"), [None])
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    activation = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or ("Sigmoid" if labels == 1 else "Identity")
    )
    if activation.startswith("torch.nn."):
        activation = activation.rpartition(".")[2]
    supported("activation_fn", activation, ["Identity", "Sigmoid", "Tanh"])
    inputs = checkpoint.json("tokenizer_config.json", optional=True).get("model_input_names")
    typed = inputs is None or "token_type_ids" in inputs
    return _text_settings(settings) | {"labels": labels, "activation": activation, "typed": typed}


def _modules(checkpoint: Checkpoint, order: list[str]) -> list[Json]:
    """The entries of modules.json, which must be the first few of `order`."""
    modules: list[Json] = checkpoint.json("modules.json", list, optional=True)
    for index, module in enumerate(modules):
        path = module.get("type", "")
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
    return {key: settings.get(key) for key in ("max_seq_length", "do_lower_case")}
