"""Each architecture, as a mapping of its config.json and its weights' names onto fastattn.nn."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fastattn._checks import FLOAT32, Array
from fastattn.models._values import (
    FLAG,
    OBJECT,
    SIZE,
    TEXTS,
    Json,
    number,
    setting,
    supported,
    whole,
)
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
_LAYERS = whole(1, 1024)
_ROTARY_POSITIONS = whole(1, 2**20)  # no tensor bounds them, and each has its angles stored
_EPS, _THETA = number(0, 1), number(1, 1e30)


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
    return mapping(config)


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
        vocabulary=setting(config, "vocab_size", SIZE),
        hidden=setting(config, "hidden_size", SIZE),
        inner=setting(config, "intermediate_size", SIZE),
        heads=setting(config, "num_attention_heads", SIZE),
        positions=setting(config, "max_position_embeddings", SIZE),
        layers=(Reach(),) * setting(config, "num_hidden_layers", _LAYERS),
        activation=_activation(config, "hidden_act"),
        eps=setting(config, "layer_norm_eps", _EPS, 1e-12),
        names=_EMBEDDING_NAMES | layer | {"head": "pooler.dense", "classifier": "classifier"},
        token_types=setting(config, "type_vocab_size", SIZE, 2),
    )


def _roberta(config: Json) -> Architecture:
    bert = _bert(config)
    head = {"head": "classifier.dense", "classifier": "classifier.out_proj"}
    padding_id = setting(config, "pad_token_id", whole(0, bert.positions - 2), 1)
    return replace(bert, names=bert.names | head, padding_id=padding_id)


def _distilbert(config: Json) -> Architecture:
    layer = _layer_names(
        "transformer.layer.{}.",
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    return Architecture(
        vocabulary=setting(config, "vocab_size", SIZE),
        hidden=setting(config, "dim", SIZE),
        inner=setting(config, "hidden_dim", SIZE),
        heads=setting(config, "n_heads", SIZE),
        positions=setting(config, "max_position_embeddings", SIZE),
        layers=(Reach(),) * setting(config, "n_layers", _LAYERS),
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
    hidden, heads = (setting(config, key, SIZE) for key in ("hidden_size", "num_attention_heads"))
    if hidden % (2 * heads):
        raise ValueError(
            f"num_attention_heads must divide hidden_size, {hidden}, into heads of even size "
            f"for rotary positions, got {heads}"
        )
    absent = [key for key in biases if not setting(config, key, FLAG, None)]
    pooling = config.get("classifier_pooling", "cls")
    return Architecture(
        vocabulary=setting(config, "vocab_size", SIZE),
        hidden=hidden,
        inner=setting(config, "intermediate_size", SIZE),
        heads=heads,
        positions=setting(config, "max_position_embeddings", _ROTARY_POSITIONS),
        layers=tuple(_modernbert_reach(config, kind) for kind in _modernbert_kinds(config)),
        activation=_GATED[_activation(config, "hidden_activation")],
        eps=setting(config, "norm_eps", _EPS, 1e-5),
        names=names,
        norm_first=True,
        unbiased=tuple(part for key in absent for part in biases[key]),
        head_activation=_activation(config, "classifier_activation"),
        head_pooling=supported("classifier_pooling", pooling, ["cls", "mean"]),
    )


def _modernbert_kinds(config: Json) -> list[str]:
    count = setting(config, "num_hidden_layers", _LAYERS)
    kinds: list[str] | None = setting(config, "layer_types", TEXTS, None)
    if not kinds:
        every = setting(config, "global_attn_every_n_layers", SIZE, 3)
        return ["sliding_attention" if i % every else "full_attention" for i in range(count)]
    if len(kinds) != count:
        raise ValueError(f"layer_types must have one entry per layer, {count}, got {len(kinds)}")
    return kinds


def _modernbert_reach(config: Json, kind: str) -> Reach:
    """transformers 4 writes `global_rope_theta` and `local_rope_theta`; 5, `rope_parameters`."""
    supported("layer type", kind, ["full_attention", "sliding_attention"])
    window, theta = None, setting(config, "global_rope_theta", _THETA, 160000.0)
    if kind == "sliding_attention":
        window = setting(config, "local_attention", SIZE, 128) // 2
        if config.get("local_rope_theta", ...) is not None:  # null means the global one
            theta = setting(config, "local_rope_theta", _THETA, 10000.0)
    parameters = setting(config, "rope_parameters", OBJECT, None) or {}
    if kind in parameters:
        parameters = setting(parameters, kind, OBJECT, None) or {}
    rope = parameters | (setting(config, "rope_scaling", OBJECT, None) or {})
    supported("rope_type", rope.get("type", rope.get("rope_type", "default")), ["default"])
    return Reach(window, setting(rope, "rope_theta", _THETA, theta))


_MAPPINGS = {
    "bert": _bert,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
