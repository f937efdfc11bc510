"""BERT and its descendants, which have a norm after each skip connection."""

from collections.abc import Mapping

import numpy as np

from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.layers import Rope, Workspace
from fastattn.models._architectures import base
from fastattn.models._architectures.base import Architecture, Head, Layer, Network
from fastattn.models._loader import Loader
from fastattn.models._pooling import bounds, pool, sequence_starts
from fastattn.models._values import EPS, FACTOR, LAYERS, POSITIONS, SIZE, THETA, Values, whole

# The least distance in each of MPNet's 16 buckets a side: exact below 8, then 8 * sqrt(2) ** i.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)
_BUCKETS = 2 * len(_BUCKET_STARTS)
_NOMIC_LONGEST = 8192  # tokens that Nomic BERT's authors allow, beyond the 2,048 of training
# The keys that their own config.json has in place of transformers'.
_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}


class Bert(Architecture):
    """Devlin et al., 2018."""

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
        super().__init__(config)
        self.layers = [(None, {})] * config.read(self.key("num_hidden_layers"), LAYERS)
        self.read_settings(config)

    def read_settings(self, config: Values) -> None:
        config.choice("position_embedding_type", ["absolute"], "absolute")
        self.longest = self.positions = config.read("max_position_embeddings", SIZE)
        self.activation = base.read_activation(config, "hidden_act")
        self.eps = config.read("layer_norm_eps", EPS, 1e-12)
        self.token_types = config.read("type_vocab_size", whole(0, 2**24), 2)

    def layer(self, load: Loader) -> Layer:
        attention, attention_norm = self.attention(load), self.norm(load, "attention_norm")
        mlp, mlp_norm = self.mlp(load), self.norm(load, "mlp_norm")

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(x, workspace, residual=x)
            x = attention_norm(x, out=x)
            x = mlp(x, residual=x, out=x)
            return mlp_norm(x, out=x)

        return forward

    def classifier(self, load: Loader, labels: int) -> Head:
        head = load.linear("head", self.hidden, self.hidden)
        classifier = load.linear("classifier", self.hidden, labels)
        return lambda x, batch: classifier(np.tanh(head(pool("cls", x, batch.split))))


class DistilBert(Bert):
    """Sanh et al., 2019: BERT under other names, with no token types and a ReLU head."""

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
    aliases: Mapping[str, str] = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }

    def read_settings(self, config: Values) -> None:
        self.longest = self.positions = config.read("max_position_embeddings", SIZE)
        self.activation, self.eps = base.read_activation(config, "activation"), 1e-12

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        config.choice("num_attention_heads", [self.heads.count], self.heads.count)
        config.choice("num_hidden_layers", [len(self.layers)], len(self.layers))

    def classifier(self, load: Loader, labels: int) -> Head:
        head = load.linear("head", self.hidden, self.hidden, "relu")
        classifier = load.linear("classifier", self.hidden, labels)
        return lambda x, batch: classifier(head(pool("cls", x, batch.split)))


class Roberta(Bert):
    """Liu et al., 2019, and XLM-RoBERTa: BERT, with positions that pass over padding."""

    names: Mapping[str, str] = {
        **Bert.names,
        "head": "classifier.dense",
        "classifier": "classifier.out_proj",
    }

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.padding_id = config.read("pad_token_id", whole(-1, self.positions - 2), 1)
        self.longest = self.positions - self.padding_id - 1

    def position_ids(self, ids: Array, split: Split) -> Array:
        """Padding stands at its own id, and the other tokens count on from there."""
        counted = ids != self.padding_id
        before = counted.cumsum() - counted
        before -= before[sequence_starts(split)]
        positions: Array = np.where(counted, self.padding_id + 1 + before, self.padding_id)
        return positions


class MPNet(Roberta):
    """Song et al., 2020: RoBERTa, with T5's bias by distance, which all layers share."""

    names: Mapping[str, str] = {
        **Roberta.names,
        "bucket_biases": "encoder.relative_attention_bias",
        "query": "encoder.layer.{}.attention.attn.q",
        "key": "encoder.layer.{}.attention.attn.k",
        "value": "encoder.layer.{}.attention.attn.v",
        "attention_output": "encoder.layer.{}.attention.attn.o",
        "attention_norm": "encoder.layer.{}.attention.LayerNorm",
    }

    def __init__(self, config: Values) -> None:
        config.choice("relative_attention_num_buckets", [_BUCKETS], _BUCKETS)
        config.choice("pad_token_id", [1], 1)
        super().__init__(config)
        self.token_types = 0

    def network(self, load: Loader) -> Network:
        biases = load.table("bucket_biases", _BUCKETS, self.heads.count)
        distances = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)  # key less query
        buckets = np.digitize(abs(distances), _BUCKET_STARTS[1:]) + _BUCKETS // 2 * (distances > 0)
        table = np.ascontiguousarray(biases[buckets].T)
        self.layers = [(None, {"relative_bias": table})] * len(self.layers)
        return super().network(load)


class NomicBert(Bert):
    """Nussbaum et al., 2024: BERT with rope and SwiGLU, and no bias in its linear layers."""

    is_rotary, attention_bias, mlp_bias = True, False, False
    names: Mapping[str, str] = {
        **Bert.names,
        "first_norm": "emb_ln",
        **dict.fromkeys(["query", "key", "value"], "encoder.layers.{}.attn.Wqkv"),
        "attention_output": "encoder.layers.{}.attn.out_proj",
        "attention_norm": "encoder.layers.{}.norm1",
        "up": "encoder.layers.{}.mlp.fc11",
        "gate": "encoder.layers.{}.mlp.fc12",
        "down": "encoder.layers.{}.mlp.fc2",
        "mlp_norm": "encoder.layers.{}.norm2",
    }
    # `auto_map` is allowed, as it names the authors' own code. These keys choose variants of it.
    refused = (
        *("is_decoder", "is_causal", "causal", "prenorm", "parallel_block", "use_rms_norm"),
        *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"),
        *("rotary_emb_interleaved", "rotary_emb_scale_base", "scale_attn_by_inverse_layer_idx"),
    )

    def __init__(self, config: Values) -> None:
        self.aliases = {key: alias for key, alias in _NOMIC_KEYS.items() if key not in config}
        super().__init__(config)

    def read_settings(self, config: Values) -> None:
        config.choice("activation_function", ["swiglu"], "swiglu")
        config.choice("rotary_emb_fraction", [1], 1)
        config.choice("head_dim", [self.heads.size], self.heads.size)
        self.activation = base.read_activation(config, "hidden_act", "silu")
        self.eps = config.read(self.key("layer_norm_eps"), EPS, 1e-12)
        self.token_types = config.read("type_vocab_size", whole(0, 2**24), 2)
        theta = config.read(self.key("rope_theta"), THETA, 1000.0)
        self.trained = config.read("max_position_embeddings", POSITIONS, 2048)
        self.longest = max(self.trained, _NOMIC_LONGEST)
        rope = base.rope_section(config)
        is_dynamic = rope.get("rope_type") == "dynamic"
        if is_dynamic:
            rope["rope_type"] = "default"
        rotation = base.read_rope(rope, self.heads.size, theta)
        if is_dynamic and (factor := rope.optional("factor", FACTOR)):
            theta = rope.read("rope_theta", THETA, theta)
            rotation = DynamicRope(self.heads.size, theta, factor, self.trained)
        elif is_dynamic or config.get("rotary_scaling_factor"):
            self.longest = self.trained  # past this, the authors' code and transformers disagree
        self.layers = [(rotation, {})] * len(self.layers)


class DynamicRope(Rope):
    """Dynamic NTK scaling: a sequence longer than the `trained` length gets a larger theta."""

    def __init__(self, head_size: int, theta: float, factor: float, trained: int) -> None:
        super().__init__(Rope.frequencies(head_size, theta))
        self._size, self._theta, self._factor, self._trained = head_size, theta, factor, trained

    def __call__(self, x: Array, split: Split) -> None:
        if split.longest <= self._trained:
            super().__call__(x, split)
            return
        for start, end in zip(*bounds(split), strict=True):
            stretch = 1 + self._factor * max(0, (end - start) / self._trained - 1)
            theta = self._theta * stretch ** (self._size / (self._size - 2))
            alone = Split("lengths", np.array([end - start]), True)
            Rope(Rope.frequencies(self._size, theta))(x[start:end], alone)
