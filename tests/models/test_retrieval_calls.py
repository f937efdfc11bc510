"""The calls and modules that fastattn.models shares with sentence-transformers."""

import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from fastattn._cli import main
from fastattn.models import Classifier, Embedder, Encoder, Reranker, _text

from checkpoints import HIDDEN, POSITIONS, add_dense, edit, tiny_embedder, tiny_reranker

TEXTS = ["", "a", "Two words.", "é 中文 🙂", "far too long " * 20]
SETTINGS = "config_sentence_transformers.json"


@pytest.fixture
def folder(tmp_path):
    return tiny_embedder(tmp_path / "model")


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("name", ["sentences", "inputs"])
def test_texts_by_their_keywords_in_sentence_transformers(folder, tmp_path, name):
    embedder, scorer = Embedder(folder), tiny_reranker(tmp_path / "scorer")
    encoders = embedder.encode, embedder.encode_query, embedder.encode_document
    calls = dict.fromkeys([*encoders, Classifier(scorer).predict], TEXTS)
    for call, items in (calls | {Reranker(scorer).predict: [TEXTS[1:3]]}).items():
        assert_array_equal(call(**{name: items}), call(items))
        with pytest.raises(TypeError, match="multiple values"):
            call(items, **{name: items})
        with pytest.raises(TypeError, match="given twice"):
            call(sentences=items, inputs=items)


def test_other_keywords_of_sentence_transformers(folder, tmp_path):
    model, (a, b) = Embedder(folder), np.random.default_rng(0).random((2, 3, 4))
    for call in model.similarity, model.similarity_pairwise:
        assert_array_equal(call(embeddings2=b, embeddings1=a), call(a, b))
    rank = Reranker(tiny_reranker(tmp_path / "scorer")).rank
    assert rank(query="a", documents=TEXTS, activation_fct=None) == rank("a", TEXTS)


def test_dense_modules(folder):
    pooled = Embedder.from_pretrained(folder).encode(TEXTS, normalize=False)
    first = add_dense(folder, HIDDEN, 50)
    identity = "torch.nn.modules.linear.Identity"
    second = add_dense(folder, 50, 7, bias=False, activation_function=identity)
    x = np.tanh(pooled @ first["linear.weight"].T + first["linear.bias"])
    model = Embedder.from_pretrained(folder)
    assert_allclose(model.encode(TEXTS), unit(x @ second["linear.weight"].T), atol=1e-5)
    assert model.get_embedding_dimension() == 7
    twin = pickle.loads(pickle.dumps(model))
    assert_array_equal([twin.encode(text) for text in TEXTS], model.encode(TEXTS))


@pytest.mark.parametrize(
    "setting",
    [
        {"in_features": 5},
        {"use_residual": True},
        {"activation_function": "torch.nn.modules.activation.GELU"},
        {"module_input_name": "token_embeddings"},
    ],
)
def test_another_dense_is_refused_by_its_key(folder, setting):
    add_dense(folder, HIDDEN, 8)
    edit(folder / "2_Dense/config.json", **setting)
    with pytest.raises(ValueError, match=f"2_Dense.config.json: {next(iter(setting))}"):
        Embedder.from_pretrained(folder)


def test_normalize_then_truncate_then_normalize_embeddings(folder):
    model = Embedder.from_pretrained(folder)
    whole = model.encode(TEXTS)
    assert_array_equal(model.encode(TEXTS, normalize_embeddings=False, truncate_dim=999), whole)
    assert_array_equal(model.encode(TEXTS, truncate_dim=9), whole[:, :9])
    got = model.encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
    assert_allclose(got, unit(whole[:, :9]), atol=1e-6)
    assert_array_equal(model.encode(TEXTS[2], truncate_dim=9, normalize_embeddings=True), got[2])
    edit(folder / SETTINGS, truncate_dim=5)
    model = Embedder.from_pretrained(folder)
    assert model.get_embedding_dimension() == 5
    assert_array_equal(model.encode(TEXTS), whole[:, :5])
    assert_array_equal(model.encode(TEXTS, truncate_dim=9), whole[:, :9])


def test_the_prompts_of_queries_and_documents(folder):
    plain, query, other = Embedder.from_pretrained(folder).encode(["a", "query: a", "b: a"])
    edit(folder / SETTINGS, default_prompt_name="query")
    model = Embedder.from_pretrained(folder)
    assert_array_equal(model.encode_query("a"), query)
    assert_array_equal(model.encode_query("a", prompt="b: "), other)
    assert_array_equal(model.encode_document("a"), plain)
    assert_array_equal(model.encode_document("a", prompt_name="query"), query)
    edit(folder / SETTINGS, prompts={"document": "b: "})
    assert_array_equal(Embedder.from_pretrained(folder).encode_document("a"), other)


@pytest.mark.parametrize(
    ("name", "expected"),
    [(None, [0.6, 0]), ("dot", [6, 0]), ("euclidean", [-(17**0.5), -5]), ("manhattan", [-5, -7])],
)
def test_similarity(folder, name, expected):
    edit(folder / SETTINGS, similarity_fn_name=name)
    model = Embedder.from_pretrained(folder)
    got = model.similarity([3, 4], np.array([[2.0, 0], [0, 0]]))
    assert_allclose(got, np.array([expected], "f"), rtol=1e-6, strict=True)
    with pytest.raises(ValueError, match="b must have shape"):
        model.similarity([3, 4], [1, 2, 3])


@pytest.mark.parametrize(
    ("kind", "call", "item"),
    [(Embedder, "encode", TEXTS[-1]), (Reranker, "predict", TEXTS[2::2])],
)
def test_max_seq_length_can_be_set(tmp_path, kind, call, item):
    model = kind.from_pretrained(tiny_reranker(tmp_path))
    for length in 16, POSITIONS:
        model.max_seq_length = length
        expected = getattr(kind.from_pretrained(tmp_path, max_length=length), call)(item)
        for same in model, pickle.loads(pickle.dumps(model)):
            assert same.max_length == same.max_seq_length == length
            assert_array_equal(getattr(same, call)(item), expected)
    for wrong in 2, POSITIONS + 1, None:
        with pytest.raises((TypeError, ValueError), match="max_seq_length must"):
            model.max_seq_length = wrong
    assert model.max_length == POSITIONS


@pytest.mark.parametrize(
    ("name", "value", "wrong"),
    [
        ("truncate_dim", 8, 0),
        ("prompts", {"query": "b: "}, {"query": 3}),
        ("default_prompt_name", "query", 3),
        ("similarity_fn_name", "manhattan", "maxsim"),
    ],
)
def test_an_attribute_acts_as_the_checkpoints_setting(folder, name, value, wrong):
    def results(model):
        a, b = model.encode(TEXTS), model.encode_query(TEXTS)
        return [a.tolist(), b.tolist(), model.similarity(a, b).tolist()]

    model = Embedder.from_pretrained(folder)
    before, twin = results(model), copy.copy(model)
    setattr(model, name, value)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(model, name, wrong)
    edit(folder / SETTINGS, **{name: value})
    expected = results(Embedder.from_pretrained(folder))
    assert getattr(model, name) == value
    assert results(model) == results(pickle.loads(pickle.dumps(model))) == expected != before
    assert results(twin) == before


def test_a_prompt_can_be_added_in_place(folder):
    model = Embedder.from_pretrained(folder)
    model.prompts["document"] = "b: "
    assert_array_equal(model.encode_document("a"), model.encode("b: a"))


@pytest.mark.parametrize("name", ["activation_fn", "prompts", "default_prompt_name", "tokenizer"])
def test_an_attribute_that_would_do_nothing_is_refused(tmp_path, name):
    with pytest.raises(AttributeError, match=name):
        setattr(Reranker.from_pretrained(tiny_reranker(tmp_path)), name, None)


def test_nothing_is_silently_ignored(folder):
    model = Embedder.from_pretrained(folder)
    wrong = {"convert_to_numpy": False, "batch_size": 0, "truncate_dim": 0, "precision": "int8"}
    for name, value in (wrong | {"output_value": None, "device": "cuda", "pool": 2}).items():
        with pytest.raises((TypeError, ValueError), match=name):
            model.encode_query("a", **{name: value})
    encoder = Encoder.from_pretrained(folder)
    encoder.max_seq_length = 2
    with pytest.raises(ValueError, match="at most 2 tokens"):
        encoder([0, 5, 2], lengths=[3])


def test_rank_orders_what_a_sigmoid_ties(tmp_path, monkeypatch):
    weights = load_file(tiny_reranker(tmp_path) / "model.safetensors")
    weights["classifier.bias"] += 25
    save_file(weights, tmp_path / "model.safetensors")
    model, texts = Reranker.from_pretrained(tmp_path), TEXTS * 2
    pairs = [("why?", text) for text in texts]
    logits = model.predict(pairs, logits=True)
    assert (set(model.predict(pairs)), len(set(logits))) == ({1}, len(TEXTS))
    order = np.argsort(-logits, kind="stable").tolist()
    assert model.rank("why?", texts) == [{"corpus_id": i, "score": 1.0} for i in order]
    assert model.rank("why?", []) == []

    monkeypatch.setattr(_text, "TOKEN_BUDGET", 20)
    best = [{"corpus_id": i, "score": 1.0, "text": texts[i]} for i in order[:3]]
    assert model.rank("why?", iter(texts), top_k=3, return_documents=True) == best
    corpus, output = tmp_path / "corpus.txt", tmp_path / "best.jsonl"
    corpus.write_text("\n".join(texts), "utf-8")
    assert (
        main([*map(str, ["rerank", tmp_path, "why?", "-i", corpus, "-o", output, "--top=3"])]) == 0
    )
    assert [json.loads(row)["line"] - 1 for row in output.read_text().splitlines()] == order[:3]


def test_rank_refuses_what_has_no_order(tmp_path):
    model = Reranker.from_pretrained(tiny_reranker(tmp_path / "one"))
    for documents, message in ("one text", "documents must be"), (["a", None], r"documents\[1\]"):
        with pytest.raises(TypeError, match=message):
            model.rank("why?", documents)
    with pytest.raises(ValueError, match="the model gives 3"):
        Reranker.from_pretrained(tiny_reranker(tmp_path / "three", labels=3)).rank("a", ["b"])


def test_a_later_tokenizer_format_is_not_called_damaged(folder):
    edit(folder / "tokenizer.json", version="2.0")
    with pytest.raises(ValueError, match=r"tokenizer\.json: version '2\.0' is not supported"):
        Embedder.from_pretrained(folder)


@pytest.mark.parametrize("template", ["{{ messages }}", "<Document>: {{ messages[1].content }}"])
def test_a_rerankers_chat_template_is_refused(tmp_path, template):
    edit(tiny_reranker(tmp_path) / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ValueError, match="chat_template is not supported"):
        Reranker.from_pretrained(tmp_path)
