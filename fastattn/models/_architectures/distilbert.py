"""DistilBERT (Sanh et al., 2019): BERT under other names, with no token types and a ReLU head."""

from __future__ import annotations

from collections.abc import Mapping

from fastattn.models._architectures.base import LAYERS, Classifier, read_activation, read_heads
from fastattn.models._architectures.bert import Bert
from fastattn.models._loader import Loader
from fastattn.models._pooling import pool
from fastattn.models._values import SIZE, Values


class DistilBert(Bert):
    prefix = "distilbert"
    names: Mapping[str, str] = {
        **Bert.names,
        "query": "transformer.layer.{}.attention.q_lin",
        "key": "transformer.layer.{}.attention.k_lin",
        "value": "transformer.layer.{}.attention.v_lin",
        "attention_output": "transformer.layer.{}.attention.out_lin",
        "attention_norm": "transformer.layer.{}.sa_layer_norm",
        "up": "transformer.layer.{}.ffn.lin1",
        "down": "transformer.layer.{}.ffn.lin2",
        "mlp_norm": "transformer.layer.{}.output_layer_norm",
        "head": "pre_classifier",
    }

    def __init__(self, config: Values) -> None:
        self.vocabulary = config.read("vocab_size", SIZE)
        self.hidden = config.read("dim", SIZE)
        self.inner = config.read("hidden_dim", SIZE)
        self.heads = read_heads(config, "n_heads", "dim")
        self.longest = self.positions = config.read("max_position_embeddings", SIZE)
        self.layers = config.read("n_layers", LAYERS)
        self.activation = read_activation(config, "activation")
        self.eps = 1e-12

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        config.choice("num_attention_heads", [self.heads.count], self.heads.count)
        config.choice("num_hidden_layers", [self.layers], self.layers)

    def classifier(self, load: Loader, labels: int) -> Classifier:
        head = load.linear("head", self.hidden, self.hidden, "relu")
        classifier = load.linear("classifier", self.hidden, labels)
        return lambda x, batch: classifier(head(pool("cls", x, batch.split)))
