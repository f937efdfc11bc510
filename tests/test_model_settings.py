"""Unusual settings that must load, and errors that say where the fault is."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from fastattn.models import Embedder, Reranker

from checkpoints import ARCHITECTURES, MAX_LENGTH, Reference, edit, tiny_embedder, tiny_reranker

TEXTS = ["Two words.", "far too long " * 20]
CONFIG, TOKENIZER, POOLING = "config.json", "tokenizer_config.json", "1_Pooling/config.json"
MODULE, PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
ROPE = {"full_attention": {"rope_theta": 900.0}, "sliding_attention": {"rope_theta": 50.0}}
KINDS = ["full_attention", "sliding_attention", "full_attention"]


def results(folder, kind, file, changes):
    """`kind` is "reranker", or an embedder's architecture."""
    if kind == "reranker":
        edit(tiny_reranker(folder) / file, **changes)
        return Reranker.from_pretrained(folder).predict([TEXTS])
    edit(tiny_embedder(folder, kind) / file, **changes)
    return Embedder.from_pretrained(folder).encode(TEXTS, prompt="query: ")


@pytest.mark.parametrize(
    ("kind", "file", "odd", "plain"),
    [
        ("modernbert", CONFIG, {"rope_parameters": ROPE, "global_rope_theta": None}, {}),
        ("modernbert", CONFIG, {"rope_parameters": ROPE, "local_rope_theta": "unused"}, {}),
        ("modernbert", CONFIG, {"local_rope_theta": 0}, {"local_rope_theta": 900}),
        ("modernbert", CONFIG, {"local_rope_theta": None}, {"local_rope_theta": 900}),
        ("modernbert", CONFIG, {"local_attention": 0}, {"local_attention": 1}),
        ("modernbert", CONFIG, {"local_attention": 2**31}, {"local_attention": 200}),
        ("modernbert", CONFIG, {"sliding_window": 2}, {"local_attention": 4}),
        ("modernbert", CONFIG, {"sliding_window": 0}, {"local_attention": 1}),
        ("modernbert", CONFIG, {"sliding_window": 4, "local_attention": -1}, {}),
        ("modernbert", CONFIG, {"sliding_window": None, "rope_scaling": [], "norm_eps": None}, {}),
        ("modernbert", CONFIG, {"layer_types": KINDS, "num_hidden_layers": None}, {}),
        ("modernbert", CONFIG, {"global_attn_every_n_layers": 2.0}, {}),
        ("bert", CONFIG, dict.fromkeys(["hidden_act", "position_embedding_type"]), {}),
        ("bert", MODULE, {"max_seq_length": 0}, {"max_seq_length": 1000}),
        ("bert", TOKENIZER, dict.fromkeys(["do_lower_case", "truncation_side"]), {}),
        ("bert", TOKENIZER, {"model_max_length": "overridden"}, {}),
        ("bert", POOLING, {"include_prompt": None}, {"include_prompt": False}),
        ("bert", POOLING, {"pooling_mode": "mean", "pooling_mode_max_tokens": "overridden"}, {}),
        ("bert", PROMPTS, {"prompts": []}, {}),
        ("bert", PROMPTS, {"prompts": {"unused": 3}}, {}),
        ("reranker", TOKENIZER, {"model_max_length": 0}, {"model_max_length": 1000}),
        ("reranker", CONFIG, {"id2label": ["score"], "num_labels": "overridden"}, {}),
    ],
)
def test_settings_that_mean_the_same(tmp_path, kind, file, odd, plain):
    expected = results(tmp_path / "plain", kind, file, plain)
    assert_array_equal(results(tmp_path / "odd", kind, file, odd), expected)


def test_max_length_overrides_the_checkpoints(tmp_path):
    edit(tiny_embedder(tmp_path) / MODULE, max_seq_length=-1)
    assert Embedder.from_pretrained(tmp_path, max_length=MAX_LENGTH).max_length == MAX_LENGTH


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_layers(tmp_path, monkeypatch, architecture):
    edit(tiny_embedder(tmp_path, architecture) / CONFIG, num_hidden_layers=0, n_layers=0)
    monkeypatch.setattr("checkpoints.LAYERS", 0)
    got = Embedder.from_pretrained(tmp_path).encode(TEXTS[0], normalize=False)
    assert_allclose(got, Reference(tmp_path).hidden(TEXTS[0]).mean(axis=0), atol=2e-5)


@pytest.mark.parametrize("table", ["word", "position", "token_type"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_unused_row_need_not_be_finite(tmp_path, table, value):
    expected = Embedder.from_pretrained(tiny_embedder(tmp_path)).encode(TEXTS)
    weights = load_file(tmp_path / "model.safetensors")
    weights[f"embeddings.{table}_embeddings.weight"][-1] = value
    save_file(weights, tmp_path / "model.safetensors")
    assert_array_equal(Embedder.from_pretrained(tmp_path).encode(TEXTS), expected)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (CONFIG, {"hidden_size": None}, " has no hidden_size"),
        (CONFIG, {"num_attention_heads": 3}, ": num_attention_heads must divide"),
        (MODULE, {"max_seq_length": 2}, ": max_seq_length must be"),
        (PROMPTS, {"max_seq_length": "9"}, ": max_seq_length must be"),
        (MODULE, {"do_lower_case": "no"}, ": do_lower_case must be"),
        (TOKENIZER, {"do_lower_case": "no"}, ": do_lower_case must be"),
        (PROMPTS, {"truncate_dim": 8}, ": truncate_dim 8 is not supported"),
        (PROMPTS, {"default_prompt_name": "absent"}, ": default_prompt_name must be"),
        (PROMPTS, {"default_prompt_name": "a", "prompts": {"a": 3}}, ": prompts: a must be"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, file, changes, message):
    edit(tiny_embedder(tmp_path) / file, **changes)
    with pytest.raises(ValueError, match=re.escape(file + message)):
        Embedder.from_pretrained(tmp_path).encode("a")


@pytest.mark.parametrize("file", [CONFIG, "modules.json", "tokenizer.json"])
def test_a_syntax_error_is_located(tmp_path, file):
    (tiny_embedder(tmp_path) / file).write_text('{\n  "version": "1.0"\n  "b": 2\n}')
    with pytest.raises(ValueError, match=f"{file} .* line 3,? column 3.*; correct or replace it$"):
        Embedder.from_pretrained(tmp_path)
