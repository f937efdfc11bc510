"""Each architecture, as a mapping of its config.json and its weights' names onto fastattn.nn."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fastattn._core.checks import FLOAT32, Array
from fastattn.models._values import FLAG, SIZE, TEXTS, Values, number, supported, whole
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
_TABLES = ("words", "positions", "token_types")
_LAYERS, _WINDOW = whole(0, 1024), whole(0, 2**63 - 1)
_ROTARY_POSITIONS = whole(1, 2**20)  # no tensor bounds them, and each has its angles stored
_EPS, _THETA = number(0, 1e30), number(1e-30, 1e38)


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
            return weights.read(theirs, shape, table=part in _TABLES)

        return fetch


def architecture_of(config: Values) -> Architecture:
    """Read config.json, refusing whatever would change the result and is not implemented."""
    mapping = _MAPPINGS[config.choice("model_type", _MAPPINGS)]
    config.refuse("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "auto_map")
    config.choice("quantization_config", [None])
    return mapping(config)


def check_overrides(config: Values) -> None:
    """Refuse keys that transformers reads otherwise. Old pickles may hold them, and must open."""
    config.choice("transformers_weights", ["model.safetensors"], "model.safetensors")
    if config["model_type"] == "modernbert":  # transformers reads it only by the kind of layer
        config.section("rope_parameters").refuse("rope_theta")
    if config["model_type"] == "distilbert":
        for alias, key in ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"):
            config.choice(alias, [config[key]], config[key])


def _activation(config: Values, key: str) -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, "gelu")]


def _heads(config: Values, key: str, hidden_key: str, *, rotary: bool = False) -> int:
    heads: int = config.read(key, SIZE)
    hidden = config.read(hidden_key, SIZE)
    if hidden % (2 * heads if rotary else heads):
        evenly = ", into heads of even size for rotary positions" if rotary else ""
        raise ValueError(
            f"{config.place(key)} must divide {hidden_key}, {hidden}{evenly}, got {heads}"
        )
    return heads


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


def _bert(config: Values) -> Architecture:
    config.choice("position_embedding_type", ["absolute"], "absolute")
    layer = _layer_names(
        "encoder.layer.{}.",
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    return Architecture(
        vocabulary=config.read("vocab_size", SIZE),
        hidden=config.read("hidden_size", SIZE),
        inner=config.read("intermediate_size", SIZE),
        heads=_heads(config, "num_attention_heads", "hidden_size"),
        positions=config.read("max_position_embeddings", SIZE),
        layers=(Reach(),) * config.read("num_hidden_layers", _LAYERS),
        activation=_activation(config, "hidden_act"),
        eps=config.read("layer_norm_eps", _EPS, 1e-12),
        names=_EMBEDDING_NAMES | layer | {"head": "pooler.dense", "classifier": "classifier"},
        token_types=config.read("type_vocab_size", whole(0, 2**24), 2),
    )


def _roberta(config: Values) -> Architecture:
    bert = _bert(config)
    head = {"head": "classifier.dense", "classifier": "classifier.out_proj"}
    padding_id = config.read("pad_token_id", whole(-1, bert.positions - 2), 1)
    return replace(bert, names=bert.names | head, padding_id=padding_id)


def _distilbert(config: Values) -> Architecture:
    layer = _layer_names(
        "transformer.layer.{}.",
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    return Architecture(
        vocabulary=config.read("vocab_size", SIZE),
        hidden=config.read("dim", SIZE),
        inner=config.read("hidden_dim", SIZE),
        heads=_heads(config, "n_heads", "dim"),
        positions=config.read("max_position_embeddings", SIZE),
        layers=(Reach(),) * config.read("n_layers", _LAYERS),
        activation=_activation(config, "activation"),
        eps=1e-12,
        names=_EMBEDDING_NAMES | layer | {"head": "pre_classifier", "classifier": "classifier"},
        head_activation="relu",
    )


def _modernbert(config: Values) -> Architecture:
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
    absent = [key for key in biases if not config.optional(key, FLAG)]
    return Architecture(
        vocabulary=config.read("vocab_size", SIZE),
        hidden=config.read("hidden_size", SIZE),
        inner=config.read("intermediate_size", SIZE),
        heads=_heads(config, "num_attention_heads", "hidden_size", rotary=True),
        positions=config.read("max_position_embeddings", _ROTARY_POSITIONS),
        layers=tuple(_modernbert_reach(config, kind) for kind in _modernbert_kinds(config)),
        activation=_GATED[_activation(config, "hidden_activation")],
        eps=config.read("norm_eps", _EPS, 1e-5),
        names=names,
        norm_first=True,
        unbiased=tuple(part for key in absent for part in biases[key]),
        head_activation=_activation(config, "classifier_activation"),
        head_pooling=config.choice("classifier_pooling", ["cls", "mean"], "cls"),
    )


def _modernbert_kinds(config: Values) -> list[str]:
    kinds: list[str] | None = config.optional("layer_types", TEXTS)
    if not kinds:
        count = config.read("num_hidden_layers", _LAYERS)
        every = config.read("global_attn_every_n_layers", number(1, 2**63), 3)
        return ["sliding_attention" if i % every else "full_attention" for i in range(count)]
    count, place = (
        config.read("num_hidden_layers", _LAYERS, len(kinds)),
        config.place("layer_types"),
    )
    if len(kinds) != count:
        raise ValueError(f"{place} must have one entry per layer, {count}, got {len(kinds)}")
    return [supported(place, kind, ["full_attention", "sliding_attention"]) for kind in kinds]


def _modernbert_reach(config: Values, kind: str) -> Reach:
    if kind == "full_attention":
        return Reach(None, _modernbert_theta(config, kind))
    window = config.read("sliding_window", _WINDOW, None)  # each way; local_attention is both
    if window is None:
        window = config.read("local_attention", _WINDOW, 128) // 2
    return Reach(window, _modernbert_theta(config, kind))


def _modernbert_theta(config: Values, kind: str) -> float:
    """transformers 4 writes `global_rope_theta` and `local_rope_theta`; 5, `rope_parameters`."""
    rope = config.section("rope_parameters")
    if kind in rope:
        rope = rope.section(kind)
    rope.override(config.section("rope_scaling"))
    rope.choice("type" if rope.get("type") else "rope_type", ["default"], "default")
    theta: float | None = rope.read("rope_theta", _THETA, None)
    if theta is None and kind == "sliding_attention":  # null or 0 here means the global one
        key = "local_rope_theta"
        theta = config.optional(key, _THETA) if key in config else 10000.0
    return theta or float(config.read("global_rope_theta", _THETA, 160000.0))


_MAPPINGS = {
    "bert": _bert,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
