"""Unusual settings that must load, and errors that say where the fault is."""

import json
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from fastattn.models import Embedder, Reranker

from checkpoints import (
    ARCHITECTURES,
    MAX_LENGTH,
    Reference,
    edit,
    tiny_embedder,
    tiny_reranker,
    tokenizer_for,
)
from support import path_pattern

TEXTS = ["Two words.", "far too long " * 20]
CONFIG, TOKENIZER, POOLING = "config.json", "tokenizer_config.json", "1_Pooling/config.json"
MODULE, PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
ROPE = {"full_attention": {"rope_theta": 900.0}, "sliding_attention": {"rope_theta": 50.0}}
NORMALIZE = "2_Normalize/config.json"
INNER_STATE = {"method": "forward", "method_output_name": ["hidden_states", 1]}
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
        ("reranker", TOKENIZER, {"model_max_length": 9, "max_len": 20}, {"model_max_length": 9}),
        ("bert", TOKENIZER, {"tokenizer_class": "BertTokenizer"}, {"do_lower_case": True}),
        ("bert", TOKENIZER, {"tokenizer_class": "TokenizersBackend", "do_lower_case": True}, {}),
        ("modernbert", TOKENIZER, {"tokenizer_class": "BertTokenizer"}, {}),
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
    monkeypatch.setattr("checkpoints.LAYERS", 0)
    model = Embedder.from_pretrained(tiny_embedder(tmp_path, architecture))
    got = model.encode(TEXTS[0], normalize=False)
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
        (MODULE, {"max_seq_length": "9"}, ": max_seq_length must be"),
        (MODULE, {"modality_config": {"text": INNER_STATE}}, ": modality_config {"),
        (MODULE, {"module_output_name": "sentence_embedding"}, ": module_output_name 'sen"),
        (MODULE, {"query_expansion": {"length": 32}}, ": query_expansion {"),
        (PROMPTS, {"model_type": "SparseEncoder"}, ": model_type 'SparseEncoder' is not"),
        (NORMALIZE, {"module_input_name": "token_embeddings"}, ": module_input_name 'token"),
        (NORMALIZE, {"module_output_name": "unit"}, ": module_output_name 'unit' is not"),
        (CONFIG, {"transformers_weights": "other.safetensors"}, ": transformers_weights 'other"),
        ("adapter_config.json", {"peft_type": "LORA"}, " is not supported"),
        ("added_tokens.json", {"ab": 4}, ": ab must be among"),
        (TOKENIZER, {"fast_tokenizer_files": ["tokenizer.4.json"]}, ": fast_tokenizer_files ["),
        (TOKENIZER, {"tokenizer_class": "BertTokenizer", "cls_token": "a"}, ": cls_token 'a' is"),
        (TOKENIZER, {"tokenizer_class": "PhobertTokenizer"}, ": tokenizer_class PhobertToken"),
        (MODULE, {"do_lower_case": "no"}, ": do_lower_case must be"),
        (TOKENIZER, {"do_lower_case": "no"}, ": do_lower_case must be"),
        (PROMPTS, {"truncate_dim": -8}, ": truncate_dim must be"),
        (PROMPTS, {"default_prompt_name": "absent"}, ": default_prompt_name must be"),
        (PROMPTS, {"default_prompt_name": "a", "prompts": {"a": 3}}, ": prompts: a must be"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, file, changes, message):
    edit(tiny_embedder(tmp_path) / file, **changes)
    with pytest.raises(ValueError, match=path_pattern(file) + re.escape(message)):
        Embedder.from_pretrained(tmp_path).encode("a")


@pytest.mark.parametrize("file", [CONFIG, "modules.json", "tokenizer.json"])
def test_a_syntax_error_is_located(tmp_path, file):
    (tiny_embedder(tmp_path) / file).write_text('{\n  "version": "1.0"\n  "b": 2\n}')
    message = f"{path_pattern(file)} .* line 3,? column 3.*; correct or replace it$"
    with pytest.raises(ValueError, match=message):
        Embedder.from_pretrained(tmp_path)


@pytest.mark.parametrize("file", [MODULE, PROMPTS, POOLING, NORMALIZE])
@pytest.mark.parametrize("value", [1, False])
def test_an_unknown_key_is_refused(tmp_path, file, value):
    with pytest.raises(ValueError, match=f"{path_pattern(file)}: novelty is unknown"):
        results(tmp_path, "bert", file, {"novelty": value})


def test_a_key_in_the_wrong_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=f"{PROMPTS}: max_seq_length is unknown"):
        results(tmp_path, "bert", PROMPTS, {"max_seq_length": 5})


def test_rotary_positions_are_not_cut_short_of_the_stated_length(tmp_path):
    edit(tiny_embedder(tmp_path, "modernbert") / MODULE, max_seq_length=100)
    with pytest.raises(ValueError, match=r"max_seq_length 100 .* pass max_length=66"):
        Embedder.from_pretrained(tmp_path)
    assert Embedder.from_pretrained(tmp_path, max_length=66).max_length == 66


def test_token_types_that_depend_on_the_release_of_transformers_must_be_stated(tmp_path):
    expected = results(tmp_path, "reranker", CONFIG, {"transformers_version": "4.40.0"})
    edit(tmp_path / TOKENIZER, tokenizer_class="PreTrainedTokenizerFast")
    with pytest.raises(ValueError, match="model_input_names must be set"):
        Reranker.from_pretrained(tmp_path)
    edit(tmp_path / TOKENIZER, model_input_names=["input_ids", "token_type_ids"])
    assert_array_equal(Reranker.from_pretrained(tmp_path).predict([TEXTS]), expected)


def test_an_unpooled_prompt_that_ends_in_a_special_token(tmp_path):
    edit(tiny_embedder(tmp_path) / POOLING, include_prompt=False)
    got = Embedder.from_pretrained(tmp_path).encode("b c", prompt="a [SEP]", normalize=False)
    assert_allclose(got, Reference(tmp_path).hidden("a [SEP]b c")[3:].mean(axis=0), atol=2e-5)
    edit(tmp_path / "tokenizer.json", post_processor=None)
    with pytest.raises(ValueError, match=r"ends in the special token '\[SEP\]'"):
        Embedder.from_pretrained(tmp_path).encode("b c", prompt="a [SEP]")


@pytest.mark.parametrize(
    ("architecture", "changes", "tensor"),
    [
        ("bert", {"num_hidden_layers": 2}, "encoder.layer.2"),
        ("bert", {"type_vocab_size": 0}, "token_type_embeddings"),
        ("distilbert", {"n_layers": 2}, "transformer.layer.2"),
        ("modernbert", {"num_hidden_layers": 2}, "layers.2"),
    ],
)
def test_unused_weights_are_refused(tmp_path, architecture, changes, tensor):
    with pytest.raises(ValueError, match=f"config.json .* unused, such as .*{tensor}"):
        results(tmp_path, architecture, CONFIG, changes)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("bert", {"transformers_weights": "other.safetensors"}),
        ("distilbert", {"num_attention_heads": 4}),
        ("modernbert", {"rope_parameters": {"rope_theta": 900.0}}),
    ],
)
def test_a_config_that_loading_refuses_still_unpickles(tmp_path, architecture, changes):
    model = Embedder.from_pretrained(tiny_embedder(tmp_path, architecture))
    model._description["config"] |= changes
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)
    with pytest.raises(ValueError, match=next(iter(changes))):
        results(tmp_path, architecture, CONFIG, changes)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (TOKENIZER, {"chat_template": "{{ messages }}"}, "chat_template"),
        ("chat_template.jinja", {}, "chat_template.jinja"),
    ],
)
def test_a_chat_template_is_refused(tmp_path, file, changes, message):
    edit(tiny_embedder(tmp_path, "roberta") / file, **changes)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(ValueError, match=message):
        Embedder.from_pretrained(tmp_path)


def test_the_truncation_side_of_tokenizer_json_is_the_default(tmp_path):
    right, left = (
        results(tmp_path / side, "bert", TOKENIZER, {"truncation_side": side})
        for side in ("right", "left")
    )
    saved = json.loads((tmp_path / "left/tokenizer.json").read_bytes())["truncation"]
    changes = {"truncation": saved | {"direction": "Left"}}
    assert_array_equal(results(tmp_path / "unset", "bert", "tokenizer.json", changes), left)
    assert_array_equal(results(tmp_path / "right", "bert", "tokenizer.json", changes), right)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (TOKENIZER, {"added_tokens_decoder": {"8": {"content": "a"}}}),
        (TOKENIZER, {"additional_special_tokens": ["a"]}),
        (TOKENIZER, {"extra_special_tokens": {"image_token": "a"}}),
        (TOKENIZER, {"mask_token": {"content": "a", "__type": "AddedToken"}}),
        ("special_tokens_map.json", {"mask_token": "a"}),
    ],
)
def test_a_declared_token_must_be_added_in_tokenizer_json(tmp_path, file, changes):
    expected = Embedder.from_pretrained(tiny_embedder(tmp_path)).encode("c a t")
    edit(tmp_path / file, **changes)
    with pytest.raises(ValueError, match=f"{file}: .* must be among tokenizer.json's added tokens"):
        Embedder.from_pretrained(tmp_path)
    tokenizer = tokenizer_for("bert")
    tokenizer.add_special_tokens(["a"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_array_equal(Embedder.from_pretrained(tmp_path).encode("cat"), expected)


def test_the_flags_of_an_added_token_are_those_of_tokenizer_config(tmp_path):
    expected = Embedder.from_pretrained(tiny_embedder(tmp_path)).encode("cat")
    tokenizer = tokenizer_for("bert")
    tokenizer.add_tokens(["a"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert not np.array_equal(Embedder.from_pretrained(tmp_path).encode("cat"), expected)
    edit(tmp_path / TOKENIZER, added_tokens_decoder={"8": {"content": "a", "single_word": True}})
    assert_array_equal(Embedder.from_pretrained(tmp_path).encode("cat"), expected)


def test_an_added_token_that_transformers_would_drop_is_refused(tmp_path):
    tokenizer = tokenizer_for("bert")
    tokenizer.add_tokens(["a"])
    tokenizer.save(str(tiny_embedder(tmp_path) / "tokenizer.json"))
    edit(tmp_path / TOKENIZER, tokenizer_class="BertTokenizer", added_tokens_decoder={})
    with pytest.raises(ValueError, match="added_tokens_decoder lacks 'a'"):
        Embedder.from_pretrained(tmp_path)


def test_berts_class_sets_the_longest_word(tmp_path):
    edit(tiny_embedder(tmp_path) / TOKENIZER, tokenizer_class="BertTokenizer")
    expected = Embedder.from_pretrained(tmp_path).encode(TEXTS)
    saved = tmp_path / "tokenizer.json"
    edit(saved, model=json.loads(saved.read_text())["model"] | {"max_input_chars_per_word": 2})
    assert_array_equal(Embedder.from_pretrained(tmp_path).encode(TEXTS), expected)


def test_a_class_whose_special_tokens_the_file_omits_is_refused(tmp_path):
    edit(tiny_embedder(tmp_path) / TOKENIZER, tokenizer_class="BertTokenizer")
    edit(tmp_path / "tokenizer.json", post_processor=None)
    with pytest.raises(ValueError, match="post_processor"):
        Embedder.from_pretrained(tmp_path)
