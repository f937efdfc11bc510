"""Classifiers, the constructor, the public tokenizer and `similarity`."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastattn.models import Classifier, Embedder, Encoder, Reranker, _similarity

from checkpoints import ARCHITECTURES, Reference, edit, tiny_embedder, tiny_reranker

TEXTS = ["Two words.", "é 中文 🙂", "", "far too long " * 20]
MEASURES = {
    "cosine": lambda a, b: (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1)),
    "dot": lambda a, b: (a * b).sum(-1),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum(-1)),
    "manhattan": lambda a, b: -abs(a - b).sum(-1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_classifier_takes_texts_and_pairs(tmp_path, architecture):
    model = Classifier(tiny_reranker(tmp_path, architecture, labels=3))
    items = [*TEXTS, tuple(TEXTS[:2]), TEXTS[2:]]
    pairs = [(item, None) if isinstance(item, str) else item for item in items]
    logits = np.array([Reference(tmp_path).logits(*pair) for pair in pairs])
    assert_allclose(model.predict(items, logits=True), logits, atol=2e-5)
    got = model.predict(iter(items))
    assert_allclose(got, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), atol=1e-5)
    for two_texts in TEXTS[:2], tuple(TEXTS[:2]), np.array(TEXTS[:2]):
        assert_array_equal(model.predict(two_texts), got[:2], strict=True)
    assert_array_equal(model.predict(TEXTS[0]), got[0], strict=True)
    assert_array_equal(model.predict([(TEXTS[0], "")]), got[:1])
    assert model.predict([]).shape == (0, 3)


def test_a_table_is_not_taken_for_the_names_of_its_columns(folder):
    class DataFrame:
        columns = ("text",)

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(TypeError, match="got DataFrame"):
        Embedder(folder).encode(DataFrame())


def test_labels_follow_their_numbers_and_are_pickled(tmp_path):
    names = {str(i): f"is {i}" for i in sorted(range(12), key=str)}
    config = tiny_reranker(tmp_path, labels=12) / "config.json"
    edit(config, id2label=names, problem_type="multi_label_classification")
    model = Classifier.from_pretrained(tmp_path)
    twin = pickle.loads(pickle.dumps(model))
    assert model.labels == twin.labels == [f"is {i}" for i in range(12)]
    assert_array_equal(twin.predict(TEXTS), model.predict(TEXTS))
    edit(config, id2label={str(i + 1): "a" for i in range(12)})
    with pytest.raises(ValueError, match="id2label has no 0"):
        Classifier(tmp_path)


@pytest.mark.parametrize("item", [None, b"a", {"text": "a"}, ["a"], ("a", 3), "\ud800"])
def test_a_classifier_names_a_bad_item(tmp_path, item):
    with pytest.raises((TypeError, ValueError), match=r"texts\[1\]"):
        Classifier(tiny_reranker(tmp_path)).predict(["a", item])


@pytest.mark.parametrize(
    ("labels", "config"),
    [(2, {}), (1, {"id2label": {"0": "toxic"}}), (1, {"problem_type": "regression"})],
)
def test_a_reranker_does_not_pair_a_classifiers_texts(tmp_path, labels, config):
    edit(tiny_reranker(tmp_path, labels=labels) / "config.json", **config)
    model = Reranker(tmp_path)
    for texts in TEXTS[:1], TEXTS[:2], tuple(TEXTS[:2]), TEXTS:
        with pytest.raises((TypeError, ValueError), match="Classifier"):
            model.predict(texts)
    expected = Classifier(tmp_path).predict([TEXTS[:2]], logits=True)
    assert_array_equal(model.predict([TEXTS[:2]], logits=True).ravel(), expected[0])


def test_the_constructor_overrides_the_checkpoint(folder):
    plain = Embedder(folder, device="cpu", trust_remote_code=False, model_kwargs={}, prompts=None)
    model = Embedder(folder, prompts={"b": "b: "}, default_prompt_name="b", truncate_dim=5)
    assert model.prompts == {"query": "query: ", "b": "b: "}
    got = model.encode("a", convert_to_tensor=False, precision="float32", device=None)
    assert_array_equal(got, plain.encode("b: a")[:5])


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Embedder, "device", "cuda"),
        (Embedder, "trust_remote_code", True),
        (Embedder, "backend", "onnx"),
        (Embedder, "model_kwargs", {"dtype": "float16"}),
        (Embedder, "prompts", "query: "),
        (Embedder, "modules", []),
        (Reranker, "truncate_dim", 8),
        (Reranker, "activation_fn", abs),
        (Classifier, "num_labels", 5),
    ],
)
def test_the_constructor_refuses_by_name(tmp_path, kind, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        kind(tiny_reranker(tmp_path), **{name: value})


def test_cache_folder_is_the_cache(tmp_path):
    snapshot = tiny_embedder(tmp_path / "models--a--b/snapshots/main")
    (trees := tmp_path / "models--a--b/trees").mkdir()
    edit(trees / "main.json", files={})
    model = Embedder("a/b", cache_folder=tmp_path, local_files_only=True)
    assert_array_equal(model.encode(TEXTS), Embedder(snapshot).encode(TEXTS))


def test_a_tensor_needs_pytorch(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="convert_to_tensor needs PyTorch"):
        Embedder(folder).encode("a", convert_to_tensor=True, convert_to_numpy=False)
    with pytest.raises(ValueError, match="convert_to_numpy must be True"):
        Embedder(folder).encode("a", convert_to_numpy=False)


def test_the_tokenizer_is_the_users_own(folder):
    model = Embedder(folder)
    before = model.encode(TEXTS)
    assert [len(x) for x in map(model.tokenizer.encode, ["a", "a " * 99])] == [3, 101]
    model.tokenizer.enable_truncation(3)
    model.tokenizer.add_tokens(["words"])
    model.tokenizer.normalizer.lowercase = True
    for same in model, pickle.loads(pickle.dumps(model)):
        assert_array_equal(same.encode(TEXTS), before)
    assert not hasattr(Encoder(folder), "tokenizer")


@pytest.mark.parametrize(
    ("config", "is_cased"),
    [({}, True), ({"do_lower_case": True}, False), ({"tokenizer_class": "BertTokenizer"}, False)],
)
def test_tokenizer_json_decides_the_case_unless_the_config_does(tmp_path, config, is_cased):
    edit(tiny_embedder(tmp_path) / "tokenizer_config.json", **config)
    assert Embedder(tmp_path).tokenizer.normalizer.normalize_str("A") == "aA"[is_cased]


def test_what_cannot_load_names_a_remedy(tmp_path):
    (tiny_reranker(tmp_path, "roberta") / "tokenizer.json").rename(tmp_path / "vocab.txt")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json.*save_pretrained"):
        Classifier(tmp_path)
    edit(tmp_path / "config.json", model_type="bert")
    with pytest.raises(ValueError, match=r"'\[CLS\]' is not in vocab\.txt.*save_pretrained"):
        Classifier(tmp_path)
    edit(tmp_path / "config.json", model_type="deberta-v2")
    with pytest.raises(ValueError, match=r"deberta-v2.*fastattn\.integrations\.torch\.accelerate"):
        Classifier(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", MEASURES)
def test_similarity_in_blocks(folder, monkeypatch, set_threads, name, dtype):
    """The rows lie close together, where a distance by way of products would cancel."""
    monkeypatch.setattr(_similarity, "_BLOCK_ELEMENTS", 100)
    index = np.random.default_rng(0).normal(30, 0.1, (24, 301)).astype("f").astype(dtype).T
    model, exact = Embedder(folder, similarity_fn_name=name), index.astype(np.float64)
    for count in 0, 1, 3:
        expected = MEASURES[name](exact[:count, None], exact)
        set_threads(1)
        got = model.similarity(index[:count], index)
        assert_allclose(got, expected.astype("f"), rtol=2e-6, strict=True)
        set_threads(2)
        assert_array_equal(model.similarity(index, index[:count]), got.T)
    expected = MEASURES[name](exact, exact[::-1]).astype("f")
    assert_allclose(model.similarity_pairwise(index, index[::-1]), expected, rtol=2e-6, strict=True)
    assert model.similarity_pairwise(index[:0], index[:0]).shape == (0,)
    with pytest.raises(ValueError, match="b must have shape"):
        model.similarity_pairwise(index, index[1:])


def test_similarity_of_one_column_of_a_float16_index(folder):
    model, index = Embedder(folder, similarity_fn_name="dot"), np.arange(48, dtype="f2")
    for column in index[::8, None], index[::-1, None], np.broadcast_to(index[1], (9, 1)):
        assert_array_equal(model.similarity([1], column), column.T)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", MEASURES)
def test_similarity_does_not_copy_the_index(folder, name, dtype):
    model, index = Embedder(folder, similarity_fn_name=name), np.ones((40_000, 384), dtype)
    tracemalloc.start()
    model.similarity(index[0], index)
    model.similarity(index, index[:2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6
