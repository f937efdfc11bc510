"""Small models with random weights, which transformers writes and runs."""

import json
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tokenizers import Tokenizer, models, normalizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from fastattn.models import Classifier, Embedder, Encoder, Reranker

from checkpoints import VOCABULARY, edit, tokenizer_for

SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 48, "intermediate_size": 40}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 300}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "num_labels": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 20}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"num_key_value_heads": 1, "head_dim": 20, "query_pre_attn_scalar": 30, "sliding_window": 9}
GEMMA["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0}
MODELS = {
    "mpnet": ("mpnet", {}),
    "nomic": ("nomic_bert", {}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": None}),
    "llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3}),
    "bidirectional-llama": ("llama", GROUPED | {"is_causal": False}),
    "qwen3": ("qwen3", GROUPED | {"pad_token_id": 2}),
    "gemma": ("gemma3_text", GEMMA | {"rope_parameters": {"full_attention": LINEAR}}),
    "embedding-gemma": ("gemma3_text", GEMMA | {"use_bidirectional_attention": True}),
}
LENGTHS = [1, 7, 0, 260, 33]
IDS = np.random.default_rng(0).integers(len(VOCABULARY), size=sum(LENGTHS))
TEXTS = ["", "Two words.", "before [PAD] after", "far too long " * 20]
every_model = pytest.mark.parametrize("name", MODELS)


def saved(folder, name):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings)))
    model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    for key, tensor in model.requires_grad_(False).eval().named_parameters():
        tensor.normal_(float("norm" in key.lower()), tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer_for(kind).save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    return model


def hidden_states(folder):
    return Encoder.from_pretrained(folder)(IDS, lengths=LENGTHS)


@every_model
def test_hidden_states_and_logits(tmp_path, name):
    model = saved(tmp_path, name)
    sequences = [ids[None] for ids in torch.from_numpy(IDS).split(LENGTHS) if len(ids)]
    expected = torch.cat([model.base_model(ids).last_hidden_state[0] for ids in sequences])
    assert_allclose(hidden_states(tmp_path), expected, atol=1e-4 * expected.abs().max())

    reranker, pairs = Reranker.from_pretrained(tmp_path), [("why?", text) for text in TEXTS]
    sequences = [torch.tensor([reranker._tokenizer.encode(*pair).ids]) for pair in pairs]
    expected = torch.cat([model(ids).logits for ids in sequences])
    assert_allclose(reranker.predict(pairs), expected, atol=1e-4 * expected.abs().max())

    results = pipeline("text-classification", str(tmp_path), device="cpu")(TEXTS, top_k=None)
    expected = [[x["score"] for x in sorted(hits, key=lambda x: x["label"])] for hits in results]
    assert_allclose(Classifier(tmp_path).predict(TEXTS), expected, atol=1e-4)


@every_model
@pytest.mark.parametrize(
    ("quantize", "cosine"), [(None, 0.999999), ("int16", 0.9999), ("int8", 0.99)]
)
def test_each_precision_has_one_result_for_a_text(tmp_path, small_int16, name, quantize, cosine):
    saved(tmp_path, name)
    exact = Embedder.from_pretrained(tmp_path).encode(TEXTS, normalize=True)
    model = Embedder.from_pretrained(tmp_path, quantize=quantize)
    alone = [model.encode(text, normalize=True) for text in TEXTS]
    assert (exact * alone).sum(axis=1).min() > cosine
    for same in model, pickle.loads(pickle.dumps(model)):
        assert_array_equal(same.encode(TEXTS[::-1] * 7, normalize=True), alone[::-1] * 7)


NOMIC = {"n_embd": 48, "n_inner": 40, "n_layer": 3, "n_head": 4, "rotary_emb_base": 1000}
NOMIC |= {"activation_function": "swiglu", "auto_map": {"AutoModel": "a.B"}, "prenorm": False}
RENAMED = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("nomic", [*RENAMED, "rope_parameters", "hidden_act", "head_dim"], NOMIC),
        ("llama3", ["rope_parameters"], {"rope_scaling": LLAMA3}),
        ("qwen3", ["rope_parameters", "layer_types"], {"rope_theta": 10000, "rope_scaling": None}),
        (
            "gemma",
            ["rope_parameters", "layer_types"],
            {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 1e4},
        ),
    ],
)
def test_older_spellings_of_a_config(tmp_path, name, removed, added):
    saved(tmp_path, name)
    expected, path = hidden_states(tmp_path), tmp_path / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: config[key] for key in config.keys() - removed} | added))
    assert_array_equal(hidden_states(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("nomic", {"moe_every_n_layers": 2}),
        ("llama", {"auto_map": {"AutoModel": "a.B"}}),
        ("llama", {"rope_scaling": {"type": "yarn"}}),
        ("llama", {"num_key_value_heads": 3}),
        ("llama", {"is_causal": None}),
        ("gemma", {"is_causal": None}),
        ("llama3", {"original_max_position_embeddings": 32}),
        ("qwen3", {"use_sliding_window": True}),
        ("qwen3", {"head_dim": 5}),
        ("gemma", {"attn_logit_softcapping": 50.0}),
    ],
)
def test_another_form_is_refused_by_its_key(tmp_path, name, setting):
    saved(tmp_path, name)
    edit(tmp_path / "config.json", **setting)
    with pytest.raises(ValueError, match=f"config.json: {next(iter(setting))}"):
        Encoder.from_pretrained(tmp_path)


def test_dynamic_rope_scales_by_the_length_of_each_sequence(tmp_path):
    saved(tmp_path, "nomic")
    plain = hidden_states(tmp_path)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1000.0}
    edit(tmp_path / "config.json", rope_parameters=rope, max_position_embeddings=30)
    sequences = [ids[None] for ids in torch.from_numpy(IDS).split(LENGTHS) if len(ids)]
    # A fresh model for each, since transformers keeps the scale of the longest that it has seen.
    with torch.no_grad():
        expected = torch.cat([AutoModel.from_pretrained(tmp_path)(ids)[0][0] for ids in sequences])
    encoder = Encoder.from_pretrained(tmp_path, max_length=300)
    got = pickle.loads(pickle.dumps(encoder))(IDS, lengths=LENGTHS)
    assert_allclose(got, expected, atol=1e-4 * expected.abs().max())
    assert_array_equal(got[:8], plain[:8])
    assert abs(got - plain).max() > 0.01


def test_nomic_runs_to_its_stated_length_unless_the_scaling_is_in_doubt(tmp_path):
    saved(tmp_path, "nomic")
    kinds = {"": "Transformer", "1": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.{x}"} for path, x in kinds.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1").mkdir()
    edit(tmp_path / "1/config.json")
    edit(tmp_path / "sentence_bert_config.json", max_seq_length=8192)
    assert Embedder.from_pretrained(tmp_path).max_length == 8192
    edit(tmp_path / "config.json", rotary_scaling_factor=2)
    with pytest.raises(ValueError, match=r"max_seq_length 8192 .* pass max_length=300"):
        Embedder.from_pretrained(tmp_path)
    edit(tmp_path / "config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert Embedder.from_pretrained(tmp_path).max_length == 8192


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_tokenizer_class_marks_the_starts_of_words(tmp_path, settings):
    saved(tmp_path, "llama")
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    ours, theirs = Embedder.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in "a a", " a", "a</s>a":
        assert ours._tokenizer.encode(text).ids == theirs(text).input_ids
