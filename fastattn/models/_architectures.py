"""Each architecture, as a mapping of its config.json and its weights' names onto fastattn.nn."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fastattn._checks import FLOAT32, Array
from fastattn.models._checkpoint import Json, supported
from fastattn.models._weights import Weights

Fetch: TypeAlias = Callable[[str, tuple[int, ...]], Array]  # a parameter, by our name and shape

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_GATED = {"gelu_erf": "geglu_erf", "gelu": "geglu", "relu": "reglu", "silu": "swiglu"}
_QKV = ("attention.dense1", "attention.dense2", "attention.dense3")


@dataclass(frozen=True)
class Reach:
    """A layer's attention: how far it sees each way, and the base of its rotary positions."""

    window: int | None = None
    theta: float | None = None


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    positions: int
    layers: tuple[Reach, ...]
    activation: str
    eps: float
    names: dict[str, str]  # the checkpoint's, by ours; "{}" is a layer's number
    token_types: int = 0
    padding_id: int | None = None  # RoBERTa counts positions from it
    norm_first: bool = False
    unbiased: tuple[str, ...] = ()
    head_activation: str = "tanh"
    head_pooling: str = "cls"

    @property
    def longest(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def reader(self, weights: Weights) -> Fetch:
        def fetch(name: str, shape: tuple[int, ...]) -> Array:
            match = re.fullmatch(r"(?:layers\.(\d+)\.)?(.+)\.(\w+)", name)
            assert match
            layer, part, kind = match.groups()
            is_bias = kind in ("bias", "beta")
            if is_bias and part in self.unbiased:
                return np.zeros(shape, FLOAT32)
            theirs = self.names[part].format(layer) + (".bias" if is_bias else ".weight")
            if part in _QKV and self.names[_QKV[0]] == self.names[_QKV[1]]:
                return weights.read(theirs, shape, _QKV.index(part), len(_QKV))
            return weights.read(theirs, shape)

        return fetch


def architecture_of(config: Json) -> Architecture:
    """Read config.json, refusing whatever would change the result and is not implemented."""
    mapping = _MAPPINGS[supported("model_type", config.get("model_type"), _MAPPINGS)]
    for key in ("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "auto_map"):
        if config.get(key):
            raise ValueError(f"{key} {config[key]!r} in config.json is not supported")
    supported("quantization_config", config.get("quantization_config"), [None])
    try:
        return mapping(config)
    except KeyError as error:
        raise ValueError(f"config.json has no {error}") from None


def _activation(config: Json, key: str) -> str:
    return _ACTIVATIONS[supported(key, config.get(key, "gelu"), _ACTIVATIONS)]


def _layer_names(prefix: str, *names: str) -> dict[str, str]:
    attention = (*_QKV, "attention.projection", "layernorm1")
    ours = (*attention, "output.mapping", "output.projection", "layernorm2")
    return {part: prefix + name for part, name in zip(ours, names, strict=True)}


_EMBEDDING_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "first_norm": "embeddings.LayerNorm",
}


def _bert(config: Json) -> Architecture:
    key = "position_embedding_type"
    supported(key, config.get(key, "absolute"), ["absolute"])
    layer = _layer_names(
        "encoder.layer.{}.",
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    return Architecture(
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        inner=config["intermediate_size"],
        heads=config["num_attention_heads"],
        positions=config["max_position_embeddings"],
        layers=(Reach(),) * config["num_hidden_layers"],
        activation=_activation(config, "hidden_act"),
        eps=config.get("layer_norm_eps", 1e-12),
        names=_EMBEDDING_NAMES | layer | {"head": "pooler.dense", "classifier": "classifier"},
        token_types=config.get("type_vocab_size", 2),
    )


def _roberta(config: Json) -> Architecture:
    bert = _bert(config)
    head = {"head": "classifier.dense", "classifier": "classifier.out_proj"}
    return replace(bert, names=bert.names | head, padding_id=config.get("pad_token_id", 1))


def _distilbert(config: Json) -> Architecture:
    layer = _layer_names(
        "transformer.layer.{}.",
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    return Architecture(
        vocabulary=config["vocab_size"],
        hidden=config["dim"],
        inner=config["hidden_dim"],
        heads=config["n_heads"],
        positions=config["max_position_embeddings"],
        layers=(Reach(),) * config["n_layers"],
        activation=_activation(config, "activation"),
        eps=1e-12,
        names=_EMBEDDING_NAMES | layer | {"head": "pre_classifier", "classifier": "classifier"},
        head_activation="relu",
    )


def _modernbert(config: Json) -> Architecture:
    names = _layer_names(
        "layers.{}.", *["attn.Wqkv"] * 3, "attn.Wo", "attn_norm", "mlp.Wi", "mlp.Wo", "mlp_norm"
    ) | {
        "words": "embeddings.tok_embeddings",
        "first_norm": "embeddings.norm",
        "last_norm": "final_norm",
        "head": "head.dense",
        "head_norm": "head.norm",
        "classifier": "classifier",
    }
    biases = {
        "attention_bias": (*_QKV, "attention.projection"),
        "mlp_bias": ("output.mapping", "output.projection"),
        "norm_bias": ("first_norm", "layernorm1", "layernorm2", "last_norm", "head_norm"),
        "classifier_bias": ("head",),
    }
    every = config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [
        "sliding_attention" if i % every else "full_attention"
        for i in range(config["num_hidden_layers"])
    ]
    pooling = config.get("classifier_pooling", "cls")
    return Architecture(
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        inner=config["intermediate_size"],
        heads=config["num_attention_heads"],
        positions=config["max_position_embeddings"],
        layers=tuple(_modernbert_reach(config, kind) for kind in kinds),
        activation=_GATED[_activation(config, "hidden_activation")],
        eps=config.get("norm_eps", 1e-5),
        names=names,
        norm_first=True,
        unbiased=tuple(part for key in biases if not config.get(key) for part in biases[key]),
        head_activation=_activation(config, "classifier_activation"),
        head_pooling=supported("classifier_pooling", pooling, ["cls", "mean"]),
    )


def _modernbert_reach(config: Json, kind: str) -> Reach:
    """transformers 4 writes `global_rope_theta` and `local_rope_theta`; 5, `rope_parameters`."""
    supported("layer type", kind, ["full_attention", "sliding_attention"])
    window, theta = None, config.get("global_rope_theta", 160000.0)
    if kind == "sliding_attention":
        window = config.get("local_attention", 128) // 2
        theta = config.get("local_rope_theta", 10000.0) or theta
    parameters = config.get("rope_parameters") or {}
    rope = (parameters.get(kind, parameters) or {}) | (config.get("rope_scaling") or {})
    supported("rope_type", rope.get("type", rope.get("rope_type", "default")), ["default"])
    return Reach(window, rope.get("rope_theta", theta))


_MAPPINGS = {
    "bert": _bert,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
