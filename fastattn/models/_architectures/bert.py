"""BERT (Devlin et al., 2018): learned positions, and a norm after each skip connection."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from fastattn._blocks import Attention, Mlp, RaggedWorkspace, Workspace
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
from fastattn.models._text import Batch
from fastattn.models._values import SIZE, Values, whole


class Bert(Architecture):
    prefix = "bert"
    has_position_table = True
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

    def attention_for_layers(self, load: Loader) -> Callable[[Loader], Attention]:
        """How a layer makes its attention. What all layers share is loaded here, once."""
        return lambda layer: layer.attention(self.hidden, self.heads)

    def mlp(self, load: Loader) -> Mlp:
        return load.mlp(self.hidden, self.inner, self.activation)

    def layer(self, load: Loader, attention_for: Callable[[Loader], Attention]) -> Layer:
        attention_norm = load.norm("attention_norm", self.hidden, self.eps)
        attention = attention_for(load)
        mlp_norm = load.norm("mlp_norm", self.hidden, self.eps)
        mlp = self.mlp(load)

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(x, workspace, residual=x)
            x = attention_norm(x, out=x)
            x = mlp(x, residual=x, out=x)
            return mlp_norm(x, out=x)

        return forward

    def network(self, load: Loader) -> Network:
        words = load.table("words", self.vocabulary, self.hidden)
        if self.positions:
            positions = load.table("positions", self.positions, self.hidden)
        if self.token_types:
            token_types = load.table("token_types", self.token_types, self.hidden)
        first_norm = load.norm("first_norm", self.hidden, self.eps)
        attention_for = self.attention_for_layers(load)
        layers = [self.layer(load.in_layer(i), attention_for) for i in range(self.layers)]

        def forward(ids: Array, types: Array | None, split: Split) -> Array:
            x = look_up(words, ids)
            if self.token_types:
                x += token_types[0] if types is None else look_up(token_types, types)
            if self.positions:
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

        def forward(x: Array, batch: Batch) -> Array:
            x = head(pool("cls", x, batch.split))
            return classifier(np.tanh(x, out=x))

        return forward
