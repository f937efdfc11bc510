"""What a checkpoint's sentence-transformers files ask for, as plain values."""

import re

from fastattn.models._architectures.base import Architecture
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._pooling import ACTIVATIONS, MODES
from fastattn.models._tokenizer import BERT_CLASSES, tokenizer_class
from fastattn.models._values import (
    COLLECTION,
    FLAG,
    SIZE,
    TEXT,
    TEXTS,
    Json,
    Kind,
    Values,
    supported,
)

_POOLING_FLAGS = (  # the older way to choose among MODES, in their order
    *("pooling_mode_cls_token", "pooling_mode_max_tokens", "pooling_mode_mean_tokens"),
    *("pooling_mode_mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens"),
    "pooling_mode_lasttoken",
)
# Early releases of sentence-transformers named the settings file after the architecture.
_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The tokenizer classes that give token types by default in transformers 5.
_TYPED_TOKENIZERS = (*BERT_CLASSES, "Deberta", "DebertaV2", "FNet")
# The keys that each file may have. Some are never read, since they cannot change the result.
_ENTRY_KEYS = ("idx", "name", "path", "type", "kwargs")
_UNIMPLEMENTED = (
    *("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)
_TRANSFORMER_KEYS = (
    *("transformer_task", "modality_config", "module_output_name", "max_seq_length"),
    *("do_lower_case", "unpad_inputs", "backend", *_UNIMPLEMENTED),
)
_MODEL_KEYS = (
    *("model_type", "prompts", "default_prompt_name", "activation_fn", "truncate_dim"),
    *("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
)
_POOLING_KEYS = (
    *("pooling_mode", *_POOLING_FLAGS, "include_prompt"),
    *("embedding_dimension", "word_embedding_dimension"),
)
_ROUTING_KEYS = ("module_input_name", "module_output_name")
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
# For each kind of model, the lists of modules that are implemented: as a pattern, and in words.
_MODULES = {
    "SentenceTransformer": (
        "Transformer (Pooling (Dense )*(Normalize )?)?",
        "Transformer, Pooling, any Dense, then perhaps Normalize",
    ),
    "CrossEncoder": ("Transformer ", "Transformer"),
}
# What the Transformer module of each kind of model must state: its task, which of the network's
# outputs it reads, and the name under which it passes that on.
_TASKS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}
# A classifier's activation, by its `problem_type`.
_PROBLEM_TYPES = {
    None: "Softmax",
    "single_label_classification": "Softmax",
    "multi_label_classification": "Sigmoid",
    "regression": "Identity",
}
_LABEL = Kind("a string or a number", lambda x: isinstance(x, str | int | float))


def embedder_settings(
    checkpoint: Checkpoint, config: Values, architecture: Architecture
) -> tuple[Json, Values]:
    modules, settings = _modules(checkpoint, "SentenceTransformer")
    if len(modules) == 1:
        raise ValueError(f"modules.json of {checkpoint.name} has no Pooling module")
    if modules:
        pooling = checkpoint.values(modules[1].read("path", TEXT) + "/config.json")
    else:  # as sentence-transformers chooses it
        first, *_ = config.optional("architectures", TEXTS) or [""]
        is_causal = first.endswith("ForCausalLM") and config.get("is_causal", True)
        pooling = Values("", {"pooling_mode": "lasttoken" if is_causal else "mean"})
    modes = _pooling_modes(pooling)
    pooling.only(*_POOLING_KEYS)

    width, dense = architecture.hidden * len(modes), list[Json]()
    normalize = bool(modules) and modules[-1]["type"].endswith(".Normalize")
    for module in modules[2 : len(modules) - normalize]:
        dense.append(_dense(checkpoint, module, f"dense{len(dense)}", width))
        width = dense[-1]["outputs"]
    if normalize and (folder := modules[-1].optional("path", TEXT)):
        _check_routing(checkpoint.values(f"{folder}/config.json", rare=True))
    include_prompt = "include_prompt" not in pooling or pooling.flag("include_prompt")
    for mode in modes:
        if not include_prompt and mode in ("cls", "weightedmean"):
            place = pooling.place("include_prompt")
            raise ValueError(f"{place} false is not supported with pooling mode {mode!r}")
    return {
        "pooling": modes,
        "include_prompt": include_prompt,
        "dense": dense,
        "normalize": normalize,
        "truncate_dim": settings.optional("truncate_dim", SIZE),
        "similarity": settings.get("similarity_fn_name") or "cosine",
        "prompts": dict(settings.section("prompts")),
        "default_prompt_name": settings.get("default_prompt_name"),
    }, settings


def _dense(checkpoint: Checkpoint, module: Values, name: str, inputs: int) -> Json:
    folder = module.read("path", TEXT)
    dense = checkpoint.values(f"{folder}/config.json")
    _check_routing(dense, *_DENSE_KEYS)
    dense.refuse("use_residual")
    if dense.read("in_features", SIZE) != inputs:
        place = dense.place("in_features")
        raise ValueError(f"{place} must be {inputs}, as the module before it gives")
    return {
        "name": name,
        "folder": folder,
        "inputs": inputs,
        "outputs": dense.read("out_features", SIZE),
        "bias": bool(dense.read("bias", FLAG, True)),
        "activation": _activation(dense, "activation_function") or "Tanh",
    }


def _check_routing(module: Values, *other_keys: str) -> None:
    """A module after pooling must take and give the sentence embedding."""
    module.only(*_ROUTING_KEYS, *other_keys)
    for key in _ROUTING_KEYS:
        module.choice(key, ["sentence_embedding"], "sentence_embedding")


def _pooling_modes(pooling: Values) -> list[str]:
    if modes := pooling.get("pooling_mode"):
        modes = modes if isinstance(modes, list) else [modes]
        return [supported(pooling.place("pooling_mode"), mode, MODES) for mode in modes]
    flags = zip(_POOLING_FLAGS, MODES, strict=True)
    return [mode for flag, mode in flags if pooling.flag(flag)] or ["mean"]


def reranker_settings(
    checkpoint: Checkpoint, config: Values, architecture: Architecture
) -> tuple[Json, Values]:
    labels = _label_count(config)
    _, settings = _modules(checkpoint, "CrossEncoder")
    settings.refuse("truncate_dim")
    settings.choice("default_prompt_name", [None])
    activation = (
        _activation(settings, "activation_fn")
        or _activation(config.section("sentence_transformers"), "activation_fn")
        or _activation(config, "sbert_ce_default_activation_function")
        or ("Sigmoid" if labels == 1 else "Identity")
    )
    typed = architecture.token_types > 1 and _gives_token_types(checkpoint, config)
    return {"labels": labels, "activation": activation, "typed": typed}, settings


def classifier_settings(
    checkpoint: Checkpoint, config: Values, architecture: Architecture
) -> tuple[Json, Values]:
    """As transformers' pipeline has them. It reads no file of sentence-transformers."""
    labels, named = _label_count(config), config.section("id2label")
    names = [named.read(str(i), _LABEL) if named else f"LABEL_{i}" for i in range(labels)]
    activation = _PROBLEM_TYPES[config.choice("problem_type", _PROBLEM_TYPES)]
    return {
        "labels": labels,
        "label_names": list(map(str, names)),
        "activation": "Sigmoid" if activation == "Softmax" and labels == 1 else activation,
        "typed": architecture.token_types > 1 and _gives_token_types(checkpoint, config),
    }, Values("", {})


def is_classifier(config: Json, labels: int) -> bool:
    """A reranker has one label, which it does not name, and states no kind of problem."""
    is_named = config.get("id2label") not in (None, {}, {"0": "LABEL_0"})
    return labels > 1 or is_named or bool(config.get("problem_type"))


def _label_count(config: Values) -> int:
    for name in config.optional("architectures", TEXTS) or []:
        if not name.endswith("ForSequenceClassification"):
            raise ValueError(
                f"{config.place('architectures')} has {name}, "
                "but scoring needs a ...ForSequenceClassification checkpoint"
            )
    names = config.optional("id2label", COLLECTION)
    return len(names) if names else int(config.read("num_labels", SIZE, 2))


def _activation(values: Values, key: str) -> str | None:
    name = values.optional(key, TEXT)
    if name and name.startswith("torch.nn."):
        name = name.rpartition(".")[2]
    return supported(values.place(key), name, ACTIVATIONS) if name else None


def _gives_token_types(checkpoint: Checkpoint, config: Values) -> bool:
    """As transformers 5 decides it. A class that it does not know is generic, and gives none."""
    tokenizer = checkpoint.values("tokenizer_config.json", optional=True)
    if (inputs := tokenizer.read("model_input_names", TEXTS, None)) is not None:
        return "token_type_ids" in inputs
    name = tokenizer_class(tokenizer, config)
    if name == "PreTrained" and str(config.get("transformers_version")).startswith("4."):
        raise ValueError(
            f"{tokenizer.place('model_input_names')} must be set: this class of tokenizer gave "
            "token_type_ids in transformers 4, which saved the model, and gives none in 5"
        )
    return name in _TYPED_TOKENIZERS if name else config.get("model_type") in ("bert", "nomic_bert")


def _modules(checkpoint: Checkpoint, model_type: str) -> tuple[list[Values], Values]:
    """The entries of modules.json, and the settings of the first one and of the whole model."""
    modules, kinds = [], ""
    pattern, description = _MODULES[model_type]
    for index, entry in enumerate(checkpoint.json("modules.json", list, optional=True)):
        if not isinstance(entry, dict):
            raise ValueError(f"modules.json must list objects, got {entry!r} at place {index}")
        modules.append(Values(f"place {index} of modules.json", entry))
        modules[index].only(*_ENTRY_KEYS)
        path = modules[index].read("type", TEXT, "")
        is_standard = path.startswith("sentence_transformers.")
        kinds += path.rpartition(".")[2] + " "
        if not is_standard or not re.fullmatch(pattern, kinds):
            raise ValueError(
                f"module {path!r} at place {index} of modules.json is not supported; "
                f"fastattn implements {description}"
            )
    if not modules:  # sentence-transformers then puts texts through any chat template
        config = checkpoint.values("tokenizer_config.json", optional=True)
        file = checkpoint.find("chat_template.jinja", rare=True)
        if file or config.get("chat_template"):
            raise ValueError(
                f"{file or config.place('chat_template')} is not supported; to format the texts "
                "yourself, as the model's card says, load a copy of the checkpoint without it"
            )
        return [], Values("", {})
    modules[0].choice("path", ["", "."], "")

    model = checkpoint.values("config_sentence_transformers.json", optional=True)
    model.only(*_MODEL_KEYS)
    model.choice("model_type", [model_type], "SentenceTransformer")

    files = (checkpoint.values(f"sentence_{kind}_config.json", optional=True) for kind in _KINDS)
    settings = next(filter(None, files), Values("", {}))
    settings.only(*_TRANSFORMER_KEYS)
    settings.refuse(*_UNIMPLEMENTED)
    task, output, name = _TASKS[model_type]
    text = {"text": {"method": "forward", "method_output_name": output}}
    implemented = {"transformer_task": task, "modality_config": text, "module_output_name": name}
    for key, value in implemented.items():
        settings.choice(key, [value], value)
    settings.override(model)
    return modules, settings
