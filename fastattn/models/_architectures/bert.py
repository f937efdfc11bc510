"""BERT (Devlin et al., 2018): learned positions, and a norm after each skip connection."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastattn._blocks import RaggedWorkspace, Workspace
from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._architectures.base import (
    EPS,
    LAYERS,
    Architecture,
    Classifier,
    Layer,
    Network,
    look_up,
    read_activation,
    read_heads,
)
from fastattn.models._loader import Loader
from fastattn.models._pooling import pool, sequence_starts
from fastattn.models._values import SIZE, Values, whole


class Bert(Architecture):
    prefix = "bert"
    names: Mapping[str, str] = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "first_norm": "embeddings.LayerNorm",
        "query": "encoder.layer.{}.attention.self.query",
        "key": "encoder.layer.{}.attention.self.key",
        "value": "encoder.layer.{}.attention.self.value",
        "attention_output": "encoder.layer.{}.attention.output.dense",
        "attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "up": "encoder.layer.{}.intermediate.dense",
        "down": "encoder.layer.{}.output.dense",
        "mlp_norm": "encoder.layer.{}.output.LayerNorm",
        "head": "pooler.dense",
        "classifier": "classifier",
    }

    def __init__(self, config: Values) -> None:
        config.choice("position_embedding_type", ["absolute"], "absolute")
        self.vocabulary = config.read("vocab_size", SIZE)
        self.hidden = config.read("hidden_size", SIZE)
        self.inner = config.read("intermediate_size", SIZE)
        self.heads = read_heads(config, "num_attention_heads", "hidden_size")
        self.longest = self.positions = config.read("max_position_embeddings", SIZE)
        self.layers = config.read("num_hidden_layers", LAYERS)
        self.activation = read_activation(config, "hidden_act")
        self.eps = config.read("layer_norm_eps", EPS, 1e-12)
        self.token_types = config.read("type_vocab_size", whole(0, 2**24), 2)

    def position_ids(self, ids: Array, split: Split) -> Array:
        rows = np.arange(len(ids))
        return rows if split.count == 1 else rows - sequence_starts(split)

    def layer(self, load: Loader) -> Layer:
        attention_norm = load.norm("attention_norm", self.hidden, self.eps)
        attention = load.attention(self.hidden, self.heads)
        mlp_norm = load.norm("mlp_norm", self.hidden, self.eps)
        mlp = load.mlp(self.hidden, self.inner, self.activation)

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(x, workspace, residual=x)
            x = attention_norm(x, out=x)
            x = mlp(x, residual=x, out=x)
            return mlp_norm(x, out=x)

        return forward

    def network(self, load: Loader) -> Network:
        words = load.table("words", self.vocabulary, self.hidden)
        positions = load.table("positions", self.positions, self.hidden)
        if self.token_types:
            token_types = load.table("token_types", self.token_types, self.hidden)
        first_norm = load.norm("first_norm", self.hidden, self.eps)
        layers = [self.layer(load.in_layer(i)) for i in range(self.layers)]

        def forward(ids: Array, types: Array | None, split: Split) -> Array:
            x = look_up(words, ids)
            if self.token_types:
                x += token_types[0] if types is None else look_up(token_types, types)
            x += look_up(positions, self.position_ids(ids, split))
            x = first_norm(x, out=x)
            workspace = RaggedWorkspace(self.heads, split)
            for layer in layers:
                x = layer(x, workspace)
            return x

        return forward

    def classifier(self, load: Loader, labels: int) -> Classifier:
        head = load.linear("head", self.hidden, self.hidden)
        classifier = load.linear("classifier", self.hidden, labels)

        def forward(x: Array, split: Split) -> Array:
            x = head(pool("cls", x, split))
            return classifier(np.tanh(x, out=x))

        return forward
