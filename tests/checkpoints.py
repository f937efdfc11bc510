"""Tiny checkpoints with random weights, and a float64 forward pass that reads the same files."""

import json
import math
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert")
HIDDEN, INNER, HEADS, LAYERS, POSITIONS, MAX_LENGTH = 32, 40, 2, 3, 66, 48
LETTERS = string.ascii_letters + string.digits + "éü中文"
VOCABULARY = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *".,?:", *LETTERS, *("##" + c for c in LETTERS)]

# Of a post-norm layer: q, k, v, the projection and its norm, then the same for the feed-forward.
BERT_LAYER = [
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]
DISTILBERT_LAYER = [
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
]
HEAD = {
    "bert": ("pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "classifier"),
    "modernbert": ("head.dense", "classifier"),
}


def tiny_embedder(folder, architecture="bert"):
    """Mean pooling, normalised, of at most MAX_LENGTH tokens, with a prompt named "query"."""
    folder = _write(folder, architecture, 0)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    entries = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules]
    (folder / "modules.json").write_text(json.dumps(entries))
    for module in "1_Pooling", "2_Normalize":
        (folder / module).mkdir(exist_ok=True)
    edit(folder / "1_Pooling/config.json", pooling_mode_mean_tokens=True)
    edit(folder / "sentence_bert_config.json", max_seq_length=MAX_LENGTH, do_lower_case=False)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "query: "})
    return folder


def add_dense(folder, inputs, outputs, **settings):
    """A Dense module before the last one. Gives its weights."""
    modules, rng = json.loads((folder / "modules.json").read_text()), np.random.default_rng(outputs)
    path = f"{len(modules) - 1}_Dense"
    modules.insert(-1, {"path": path, "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / path).mkdir()
    edit(folder / path / "config.json", in_features=inputs, out_features=outputs, **settings)
    weights = {"linear.weight": rng.standard_normal((outputs, inputs), "f") / inputs**0.5}
    if settings.get("bias", True):
        weights["linear.bias"] = rng.standard_normal(outputs, "f")
    save_file(weights, folder / path / "model.safetensors")
    return weights


def tiny_reranker(folder, architecture="bert", labels=1):
    """With one label its scores go through a sigmoid."""
    folder = _write(folder, architecture, labels)
    edit(folder / "config.json", id2label={str(i): f"LABEL_{i}" for i in range(labels)})
    edit(folder / "tokenizer_config.json", model_max_length=MAX_LENGTH)
    return folder


def edit(path, **changes):
    """Set keys of a JSON file, which is made if need be."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def tokenizer_for(architecture):
    """A token a letter."""
    vocabulary = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    second = "$B:1 [SEP]:1" if architecture == "bert" else "$B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {second}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.add_special_tokens(VOCABULARY[:4])
    tokenizer.enable_truncation(MAX_LENGTH)
    return tokenizer


def _write(folder, architecture, labels):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_config(architecture)))
    save_file(_weights(architecture, labels), folder / "model.safetensors")
    tokenizer = tokenizer_for(architecture)
    tokenizer.enable_truncation(16)  # as in real files, neither of these is the model's setting
    tokenizer.enable_padding(length=16, pad_id=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _config(architecture):
    keys = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"]
    if architecture == "distilbert":
        keys = ["dim", "hidden_dim", "n_heads", "n_layers"]
    config = dict(zip(keys, (HIDDEN, INNER, HEADS, LAYERS), strict=True))
    config |= {"model_type": architecture, "vocab_size": len(VOCABULARY), "pad_token_id": 1}
    config["max_position_embeddings"] = POSITIONS
    if "roberta" in architecture:
        config["type_vocab_size"] = 1
    if architecture == "modernbert":
        config |= {"global_attn_every_n_layers": 2, "local_attention": 8}
        config |= {"global_rope_theta": 900.0, "local_rope_theta": 50.0}
        config["classifier_pooling"] = "mean"
    return config


def _layer_names(architecture, i):
    if architecture == "distilbert":
        return [f"transformer.layer.{i}.{name}" for name in DISTILBERT_LAYER]
    return [f"encoder.layer.{i}.{name}" for name in BERT_LAYER]


def _weights(architecture, labels):
    rng, weights = np.random.default_rng(0), {}
    square, vector = (HIDDEN, HIDDEN), (HIDDEN,)

    def add(name, shape, bias=architecture != "modernbert"):
        noise = rng.standard_normal(shape) / math.sqrt(shape[-1])
        weights[name + ".weight"] = (noise + (len(shape) == 1)).astype(np.float32)
        if bias:
            weights[name + ".bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)

    if architecture == "modernbert":
        add("embeddings.tok_embeddings", (len(VOCABULARY), HIDDEN))
        for name in ("embeddings.norm", "final_norm", "head.norm"):
            add(name, vector)
        shapes = {"attn.Wqkv": (3 * HIDDEN, HIDDEN), "attn.Wo": square, "mlp_norm": vector}
        shapes |= {"mlp.Wi": (2 * INNER, HIDDEN), "mlp.Wo": (HIDDEN, INNER)}
        for i in range(LAYERS):
            for name, shape in (shapes | {"attn_norm": vector} if i else shapes).items():
                add(f"layers.{i}.{name}", shape)
    else:
        add("embeddings.word_embeddings", (len(VOCABULARY), HIDDEN), bias=False)
        add("embeddings.position_embeddings", (POSITIONS, HIDDEN), bias=False)
        if architecture != "distilbert":
            types = 2 if architecture == "bert" else 1
            add("embeddings.token_type_embeddings", (types, HIDDEN), bias=False)
        add("embeddings.LayerNorm", vector)
        shapes = [*[square] * 4, vector, (INNER, HIDDEN), (HIDDEN, INNER), vector]
        for i in range(LAYERS):
            for name, shape in zip(_layer_names(architecture, i), shapes, strict=True):
                add(name, shape)
    if labels:
        add(HEAD[architecture][0], square)
        add(HEAD[architecture][1], (labels, HIDDEN), bias=True)
    return weights


class Reference:
    """One sequence at a time, in float64."""

    def __init__(self, folder):
        self.architecture = json.loads((folder / "config.json").read_text())["model_type"]
        self.tokenizer = tokenizer_for(self.architecture)
        weights = load_file(folder / "model.safetensors")
        self.weights = {name: value.astype(np.float64) for name, value in weights.items()}

    def hidden(self, *texts):
        encoding = self.tokenizer.encode(*texts)
        ids = np.array(encoding.ids)
        if self.architecture == "modernbert":
            return self._modernbert(ids)
        positions = np.arange(len(ids))
        if "roberta" in self.architecture:
            positions = np.cumsum(ids != 1) * (ids != 1) + 1
        x = self.weights["embeddings.word_embeddings.weight"][ids]
        x = x + self.weights["embeddings.position_embeddings.weight"][positions]
        if self.architecture != "distilbert":
            x = x + self.weights["embeddings.token_type_embeddings.weight"][encoding.type_ids]
        x = self._norm("embeddings.LayerNorm", x)
        for i in range(LAYERS):
            *qkv, out, norm1, up, down, norm2 = _layer_names(self.architecture, i)
            mixed = _attention(*(self._linear(name, x) for name in qkv))
            x = self._norm(norm1, x + self._linear(out, mixed))
            x = self._norm(norm2, x + self._linear(down, _gelu(self._linear(up, x))))
        return x

    def logits(self, query, passage):
        x, (dense, classifier) = self.hidden(query, passage), HEAD[self.architecture]
        if self.architecture == "modernbert":
            x = self._norm("head.norm", _gelu(self._linear(dense, x.mean(axis=0))))
        else:
            x = self._linear(dense, x[0])
            x = np.maximum(x, 0) if self.architecture == "distilbert" else np.tanh(x)
        return self._linear(classifier, x)

    def _modernbert(self, ids):
        x = self._norm("embeddings.norm", self.weights["embeddings.tok_embeddings.weight"][ids])
        for i in range(LAYERS):
            at = f"layers.{i}."
            y = self._norm(at + "attn_norm", x) if i else x
            q, k, v = np.split(self._linear(at + "attn.Wqkv", y), 3, axis=1)
            theta, window = (50, 4) if i % 2 else (900, np.inf)
            mixed = _attention(_rotated(q, theta), _rotated(k, theta), v, window)
            x = x + self._linear(at + "attn.Wo", mixed)
            y = self._linear(at + "mlp.Wi", self._norm(at + "mlp_norm", x))
            x = x + self._linear(at + "mlp.Wo", _gelu(y[:, :INNER]) * y[:, INNER:])
        return self._norm("final_norm", x)

    def _linear(self, name, x):
        return x @ self.weights[name + ".weight"].T + self.weights.get(name + ".bias", 0)

    def _norm(self, name, x):
        eps = 1e-5 if self.architecture == "modernbert" else 1e-12
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x * self.weights[name + ".weight"] + self.weights.get(name + ".bias", 0)


def _gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _rotated(x, theta):
    first, second = np.split(x.reshape(len(x), HEADS, -1), 2, axis=2)
    half = first.shape[2]
    angles = np.arange(len(x))[:, None, None] * theta ** (-np.arange(half) / half)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=2).reshape(x.shape)


def _attention(q, k, v, window=np.inf):
    q, k, v = (x.reshape(len(x), HEADS, -1) for x in (q, k, v))
    places = np.arange(len(q))
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[2]))
    weights *= abs(places[:, None] - places) <= window
    weights /= weights.sum(axis=2, keepdims=True)
    return np.einsum("hij,jhd->ihd", weights, v).reshape(len(q), HIDDEN)
