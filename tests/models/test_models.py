"""fastattn.models, on tiny generated checkpoints."""

import json
import pickle
import shutil
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from fastattn._core.quantize import arithmetic_for
from fastattn.models import Embedder, Encoder, Reranker, _text

from checkpoints import (
    ARCHITECTURES,
    HIDDEN,
    Reference,
    edit,
    tiny_embedder,
    tiny_reranker,
    tokenizer_for,
)
from fresh_process import run_python
from support import not_on_windows, path_pattern

TEXTS = ["", "a", "Two words.", "é 中文 🙂", "before [PAD] after", "far too long " * 20]
PAIRS = [(query, text) for query in ("why?", "") for text in TEXTS]
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)
both_precisions = pytest.mark.parametrize("quantize", [None, "int16", "int8"])


@pytest.fixture
def folder(tmp_path):
    return tiny_embedder(tmp_path / "model")


def embed(folder, texts=TEXTS, **options):
    return Embedder.from_pretrained(folder).encode(texts, **options)


@every_architecture
def test_hidden_states_and_embeddings(tmp_path, architecture):
    reference = Reference(tiny_embedder(tmp_path, architecture))
    hidden = [reference.hidden(text) for text in TEXTS]
    ids = [reference.tokenizer.encode(text).ids for text in TEXTS]
    got = Encoder.from_pretrained(tmp_path)(np.concatenate(ids), lengths=[0, *map(len, ids), 0])
    assert_allclose(got, np.concatenate(hidden), atol=2e-5)
    means = np.array([x.mean(axis=0) for x in hidden])
    assert_allclose(embed(tmp_path, normalize=False), means, atol=2e-5)
    assert_allclose(embed(tmp_path), means / np.linalg.norm(means, axis=1)[:, None], atol=1e-5)


@every_architecture
@pytest.mark.parametrize("labels", [1, 3])
def test_scores(tmp_path, architecture, labels):
    reference = Reference(tiny_reranker(tmp_path, architecture, labels))
    logits = np.array([reference.logits(*pair) for pair in PAIRS])
    expected = 1 / (1 + np.exp(-logits[:, 0])) if labels == 1 else logits
    assert_allclose(Reranker.from_pretrained(tmp_path).predict(PAIRS), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("cls", lambda x: x[0]),
        ("lasttoken", lambda x: x[-1]),
        ("max", lambda x: x.max(axis=0)),
        ("mean_sqrt_len_tokens", lambda x: x.sum(axis=0) / len(x) ** 0.5),
        ("weightedmean", lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
        (["cls", "mean"], lambda x: np.r_[x[0], x.mean(axis=0)]),
    ],
)
def test_pooling(folder, mode, pool):
    edit(folder / "1_Pooling/config.json", pooling_mode=mode)
    expected = [pool(Reference(folder).hidden(text)) for text in TEXTS]
    assert_allclose(embed(folder, normalize=False), expected, atol=5e-5)


def test_prompts_case_and_length(folder):
    plain, prompted = embed(folder, ["abc", "query: abc"])
    assert_array_equal(embed(folder, "abc", prompt_name="query"), prompted)
    assert_array_equal(Embedder.from_pretrained(folder, max_length=5).encode("abcde"), plain)
    with pytest.raises(ValueError, match=r"one of \['query'\], got 'other'"):
        embed(folder, prompt_name="other")
    edit(folder / "config_sentence_transformers.json", default_prompt_name="query")
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    assert_array_equal(embed(folder, "ABC"), prompted)
    assert_array_equal(embed(folder, "abc", prompt=""), plain)
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    expected = Reference(folder).hidden("query: abc")[len("query:") + 1 :].mean(axis=0)
    assert_allclose(embed(folder, "abc", normalize=False), expected, atol=2e-5)


@both_precisions
@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
def test_same_bits_in_any_batch_and_after_pickling(
    tmp_path, monkeypatch, small_int16, architecture, quantize
):
    tiny_reranker(tmp_path / "model", architecture)
    models = [
        kind.from_pretrained(tmp_path / "model", quantize=quantize)
        for kind in (Embedder, Reranker, Encoder)
    ]
    shutil.rmtree(tmp_path / "model")
    data = pickle.dumps(models)
    assert b"fastattn.models._" not in data
    assert b"fastattn._" not in data
    assert b"fastattn.nn" not in data
    vectors = [models[0].encode(text, normalize=True) for text in TEXTS]
    scores = [models[1].predict(pair) for pair in PAIRS]
    hidden = models[2]([4, 5], lengths=[2])
    for budget, (embedder, reranker, encoder) in [(20, models), (900, pickle.loads(data))]:
        monkeypatch.setattr(_text, "TOKEN_BUDGET", budget)
        assert_array_equal(embedder.encode(TEXTS * 9, normalize=True), vectors * 9)
        assert_array_equal(reranker.predict(PAIRS[::-1] * 3), scores[::-1] * 3)
        assert_array_equal(encoder([4, 5], offsets=[0, 2]), hidden)


def test_tokenizer_config_overrides_the_tokenizer(folder):
    plain = embed(folder, ["e", "[UNK]"])
    edit(folder / "tokenizer_config.json", strip_accents=True, tokenize_chinese_chars=False)
    assert_array_equal(embed(folder, ["é", "中国"]), plain)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": splitter}))
    spaced = embed(folder, " a")
    edit(folder / "tokenizer_config.json", add_prefix_space=True)
    assert_array_equal(embed(folder, "a"), spaced)
    edit(folder / "tokenizer_config.json", split_special_tokens=True)
    with pytest.raises(ValueError, match="split_special_tokens"):
        embed(folder)


def test_the_settings_file_under_an_early_name(folder):
    expected = embed(folder)
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    assert_array_equal(embed(folder), expected)


@pytest.mark.parametrize(
    ("config", "typed"),
    [
        ({"tokenizer_class": "BertTokenizer"}, True),
        ({"model_input_names": ["input_ids", "attention_mask"]}, False),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, False),
        ({"tokenizer_class": "TokenizersBackend"}, False),
        ({"tokenizer_class": "TokenizersBackend", "model_input_names": ["token_type_ids"]}, True),
        ({"tokenizer_class": "ElectraTokenizerFast", "model_input_names": None}, True),
        ({"tokenizer_class": "DistilBertTokenizer"}, False),
        ({"tokenizer_class": "XLMRobertaTokenizerFast"}, False),
        ({"tokenizer_class": "UnknownTokenizer"}, False),
        ({"tokenizer_class": None}, True),
    ],
)
def test_a_reranker_has_token_types_if_its_tokenizer_gives_them(tmp_path, config, typed):
    reference = Reference(tiny_reranker(tmp_path, labels=2))
    reference.tokenizer = tokenizer_for("bert" if typed else "distilbert")
    edit(tmp_path / "tokenizer_config.json", **config, do_lower_case=False)
    expected = [reference.logits(*pair) for pair in PAIRS]
    assert_allclose(Reranker.from_pretrained(tmp_path).predict(PAIRS), expected, atol=2e-5)


def test_the_tokenizer_class_may_be_in_the_models_config(tmp_path):
    def scores(file, name):
        edit(tmp_path / file, tokenizer_class=name)
        return Reranker.from_pretrained(tmp_path).predict(PAIRS)

    edit(tiny_reranker(tmp_path) / "tokenizer_config.json", do_lower_case=False)
    typed, untyped = scores("config.json", None), scores("config.json", "DistilBertTokenizer")
    assert (typed != untyped).all()
    assert_array_equal(scores("tokenizer_config.json", "BertTokenizer"), typed)
    assert_array_equal(scores("tokenizer_config.json", "MPNetTokenizer"), untyped)


def test_a_later_pickle_is_refused():
    with pytest.raises(ValueError, match="later release"):
        Embedder.__new__(Embedder).__setstate__({"format": 4})


def test_a_pickle_with_a_misshapen_tensor_is_refused(folder):
    state = Embedder.from_pretrained(folder).__getstate__()
    state["params"]["layers.1.layernorm2.gamma"] = np.ones(HIDDEN - 1, "f")
    with pytest.raises(ValueError, match=r"layers\.1\.layernorm2\.gamma must have shape"):
        Embedder.__new__(Embedder).__setstate__(state)


@every_architecture
@pytest.mark.parametrize(("quantize", "cosine"), [("int16", 0.99999), ("int8", 0.998)])
def test_integers_are_close(tmp_path, isa, small_int16, architecture, quantize, cosine):
    exact = embed(tiny_embedder(tmp_path, architecture))
    rounded = Embedder.from_pretrained(tmp_path, quantize=quantize).encode(TEXTS)
    assert (exact != rounded).any() == (arithmetic_for(quantize).kind == "i")
    assert (exact * rounded).sum(axis=1).min() > cosine


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_narrow_types_and_old_names(folder, dtype):
    single = folder / "model.safetensors"
    narrow = {name: value.astype(dtype) for name, value in load_file(single).items()}
    save_file({name: value.astype(np.float32) for name, value in narrow.items()}, single)
    expected = embed(folder)
    single.unlink()
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in narrow.items()
    }
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(old)}
    for shard in set(places.values()):
        save_file({name: old[name] for name in old if places[name] == shard}, folder / shard)
    edit(folder / "model.safetensors.index.json", weight_map=places)
    assert_array_equal(embed(folder), expected)


def test_both_forms_of_rotary_settings(tmp_path):
    expected, path = embed(tiny_embedder(tmp_path, "modernbert")), tmp_path / "config.json"
    config = json.loads(path.read_text())
    del config["global_attn_every_n_layers"]
    config["layer_types"] = ["full_attention", "sliding_attention", "full_attention"]
    config["rope_parameters"] = {
        "full_attention": {"rope_type": "default", "rope_theta": config.pop("global_rope_theta")},
        "sliding_attention": {"rope_type": "default", "rope_theta": config.pop("local_rope_theta")},
    }
    path.write_text(json.dumps(config))
    assert_array_equal(embed(tmp_path), expected)
    edit(path, rope_parameters={"full_attention": {"rope_type": "yarn"}})
    with pytest.raises(ValueError, match="yarn"):
        embed(tmp_path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "deberta-v2"}, "deberta-v2"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"hidden_act": "mish"}, "mish"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_hidden_layers": 4}, "no encoder.layer.3"),
        ("config.json", {"vocab_size": 7}, "word_embeddings.weight .* must have shape"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
    ],
)
def test_unimplemented_settings_are_refused_by_name(folder, file, changes, message):
    edit(folder / file, **changes)
    with pytest.raises(ValueError, match=message):
        embed(folder)


def test_unimplemented_modules_and_heads_are_refused_by_name(folder, tmp_path):
    path = folder / "modules.json"
    path.write_text(path.read_text().replace("Normalize", "Router"))
    with pytest.raises(ValueError, match="Router"):
        embed(folder)
    path = tiny_reranker(tmp_path) / "config.json"
    edit(path, sbert_ce_default_activation_function="torch.nn.ReLU")
    with pytest.raises(ValueError, match="ReLU"):
        Reranker.from_pretrained(tmp_path)
    edit(path, architectures=["BertForMaskedLM"])
    with pytest.raises(ValueError, match="BertForMaskedLM"):
        Reranker.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json"]
)
def test_cut_off_and_missing_files_are_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{path_pattern(file)} is cut off"):
        embed(folder)
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {path_pattern(file)}"):
        embed(folder)


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"max_length": 2}, {"max_length": 99}])
def test_bad_options(folder, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        Embedder.from_pretrained(folder, **options)


def test_invalid_items_are_refused_by_index(tmp_path):
    embedder, reranker, encoder = (
        kind.from_pretrained(tiny_reranker(tmp_path)) for kind in (Embedder, Reranker, Encoder)
    )
    for item in (None, b"bytes", float("nan"), "lone \ud800"):
        with pytest.raises((TypeError, ValueError), match=r"texts\[1\]"):
            embedder.encode(["fine", item])
        with pytest.raises((TypeError, ValueError), match=r"pairs\[1\]\[0\]"):
            reranker.predict([("a", "b"), (item, "b")])
    for item in ("ab", ("a", "b", "c")):
        with pytest.raises((TypeError, ValueError), match=r"pairs\[1\]"):
            reranker.predict([("a", "b"), item])
    for token in (-1, 10**6):
        with pytest.raises(ValueError, match=r"token_ids\[1\]"):
            encoder([0, token], lengths=[2])
    with pytest.raises(ValueError, match="at most 66 tokens"):
        encoder([0] * 67, lengths=[67])
    assert embedder.encode([]).shape == encoder([], lengths=[]).shape == (0, HIDDEN)
    assert reranker.predict([]).shape == (0,)


def test_progress_goes_to_stderr(folder, capsys):
    assert_array_equal(embed(folder, progress=True), embed(folder))
    assert "6/6" in capsys.readouterr().err


def test_a_stream_is_not_held(folder):
    model = Embedder.from_pretrained(folder)
    tracemalloc.start()
    try:
        vectors = model.encode(f"{i}{' ' * 4000}" for i in range(1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(vectors) == 1000
    assert peak < 1000 * 4000 * 0.75


def test_ctrl_c_ends_a_stream_within_a_batch_and_leaves_the_model_whole(folder, monkeypatch):
    model = Embedder.from_pretrained(folder)
    expected = model.encode(TEXTS)
    forward, started = model._network, []

    def interrupted(*arguments):
        started.append(None)
        if len(started) == 3:
            signal.raise_signal(signal.SIGINT)
        return forward(*arguments)

    monkeypatch.setattr(model, "_network", interrupted)
    texts = iter([TEXTS[-1]] * 10_000)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.encode(texts)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(started) <= 4
    assert 10_000 - len(list(texts)) <= 4 * _text.TOKEN_BUDGET // model.max_length
    assert model.encode(TEXTS).tobytes() == expected.tobytes()


def test_threads_share_a_model(folder):
    model = Embedder.from_pretrained(folder)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(model.encode, TEXTS * 20)), model.encode(TEXTS * 20))


@not_on_windows("fork")
def test_both_sides_of_a_fork(folder):
    run_python(f"""
        import os, signal
        from fastattn.models import Embedder
        model, texts = Embedder.from_pretrained({str(folder)!r}), ["some words " * 9] * 50
        expected = model.encode(texts)
        child = os.fork()
        signal.alarm(60)
        assert (model.encode(texts) == expected).all()
        assert not child or os.waitpid(child, 0)[1] == 0
    """)


def test_the_extra_is_optional_and_named():
    script = """
        import sys, fastattn
        assert not {"huggingface_hub", "safetensors", "tokenizers", "tqdm"} & set(sys.modules)
        sys.modules["tokenizers"] = None
        import fastattn.models
    """
    assert "pip install '.[models]'" in run_python(script, succeeds=False)
