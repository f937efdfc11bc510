"""Classifiers, vocab.txt and everyday scripts, against transformers and sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline

from fastattn.models import Classifier, Embedder, Reranker, _truncation

from checkpoints import edit, tiny_reranker

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A Wonderful film.",
    "",
    "Größe, naïve Café, Привет, 你好世界 🙂\x00",
    "[CLS] [cls] a[SEP]b [MASK] [PAD] [UNK] <s> <mask> </s> [unused0] ##ing",
    "It was not good, and " * 90,
]
PAIRS = [(TEXTS[0], TEXTS[2]), (TEXTS[4], TEXTS[4] + "more")]
EMPTY_PAIRS = [("", ""), (TEXTS[0], ""), ("", TEXTS[0])]


def assert_agrees_with_the_pipeline(name):
    model, theirs = Classifier(name), pipeline("text-classification", str(name), device="cpu")
    items = [*TEXTS, *({"text": a, "text_pair": b} for a, b in PAIRS + EMPTY_PAIRS)]
    results = theirs(items, top_k=None, truncation=True)
    for got, hits in zip(model.predict(TEXTS + PAIRS + EMPTY_PAIRS), results, strict=True):
        expected = {hit["label"]: hit["score"] for hit in hits}
        assert dict(zip(model.labels, got, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_the_sentiment_model():
    assert_agrees_with_the_pipeline(SENTIMENT)
    with pytest.raises(ValueError, match="use Classifier"):
        Reranker(SENTIMENT).predict(TEXTS[:2])


@pytest.mark.parametrize(
    ("kind", "labels", "problem"),
    [
        ("bert", 3, None),
        ("bert", 1, None),
        ("distilbert", 2, "single_label_classification"),
        ("roberta", 3, "multi_label_classification"),
        ("xlm-roberta", 1, "regression"),
        ("modernbert", 2, "regression"),
    ],
)
def test_each_kind_of_problem(tmp_path, kind, labels, problem):
    special = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    edit(tiny_reranker(tmp_path, kind, labels) / "config.json", problem_type=problem, **special)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    settings = {"tokenizer_class": "TokenizersBackend", "model_input_names": inputs}
    edit(tmp_path / "tokenizer_config.json", **settings)
    assert_agrees_with_the_pipeline(tmp_path)


@pytest.mark.parametrize(
    ("config", "special_tokens"),
    [
        ({}, {}),
        ({"do_lower_case": False}, {}),
        ({"do_lower_case": False, "strip_accents": True}, {}),
        ({"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        ({"tokenizer_class": "DistilBertTokenizer"}, {"mask_token": {"content": "[unused0]"}}),
        ({"additional_special_tokens": ["[unused0]"]}, {}),
        ({"tokenizer_class": "MPNetTokenizer"}, {}),
    ],
)
def test_a_vocabulary_alone(tmp_path, config, special_tokens):
    (tiny_reranker(tmp_path) / "tokenizer.json").unlink()
    words = Path(hf_hub_download(SENTIMENT, "vocab.txt")).read_text("utf-8").split("\n")[:-1]
    words += ["Wonderful ", "Café\t", "Cafe", "naïve", "你好", "<s>", "</s>", "<pad>", "<mask>"]
    (tmp_path / "vocab.txt").write_bytes("".join(f"{word}\r\n" for word in words).encode())
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens))
    edit(tmp_path / "tokenizer_config.json", **config)
    ours, theirs = Classifier(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert ours.tokenizer.encode(text).ids == theirs(text).input_ids
    for pair in PAIRS:
        got = _truncation.encoded(ours._tokenizer, pair)
        expected = theirs(*pair, truncation=True, return_token_type_ids=True)
        assert (got.ids, got.type_ids) == (expected.input_ids, expected.token_type_ids)


@pytest.mark.parametrize("file", ["special_tokens_map.json", "tokenizer_config.json"])
@pytest.mark.parametrize("flags", [{}, {"single_word": True}, {"normalized": True}])
def test_odd_lines_in_a_vocabulary_and_the_flags_of_its_special_tokens(tmp_path, file, flags):
    (tiny_reranker(tmp_path) / "tokenizer.json").unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "x\ry", "b", "a\x1f", "c\x1fd", "c"]
    (tmp_path / "vocab.txt").write_bytes("\n".join(words).encode())
    kind = {"__type": "AddedToken"} if file == "tokenizer_config.json" else {}
    edit(tmp_path / file, mask_token={"content": "[MASK]", **kind, **flags})
    ours, theirs = Classifier(tmp_path).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    assert ours.get_vocab() == theirs.get_vocab()
    for text in "a b c x y", "a[MASK]b [MASK] [mask]":
        assert ours.encode(text).ids == theirs(text).input_ids


PASSAGES = [
    "Bees visit flowers to gather nectar.",
    "The night train to Vienna leaves at ten.",
    "Honey is made by insects that live in hives.",
    "Sourdough needs a day to rise.",
]
QUESTION = "Where does honey come from?"


def embedding(embedder):
    model = embedder("all-MiniLM-L6-v2", device="cpu", prompts={"q": "Q: "}, truncate_dim=256)
    vectors = model.encode(PASSAGES, batch_size=2, show_progress_bar=False, prompt_name="q")
    pairwise = model.similarity_pairwise(vectors[:2], vectors[2:])
    return [vectors.shape, vectors, model.similarity(vectors, vectors), pairwise]


def semantic_search(embedder):
    model = embedder("sentence-transformers/all-MiniLM-L6-v2")
    index = model.encode_document(PASSAGES, convert_to_tensor=True)
    query = model.encode_query(QUESTION, convert_to_tensor=True)
    scores, places = torch.topk(model.similarity(query, index)[0], k=3)
    return [index.cpu().numpy(), scores, places]


def reranking(reranker):
    model = reranker("cross-encoder/ms-marco-MiniLM-L6-v2", max_length=256)
    hits = model.rank(QUESTION, PASSAGES, top_k=3, return_documents=True)
    return [
        model.predict([(QUESTION, passage) for passage in PASSAGES]),
        model.predict([QUESTION, PASSAGES[0]], convert_to_tensor=True).item(),
        [(hit["corpus_id"], hit["score"], PASSAGES.index(hit["text"])) for hit in hits],
    ]


@pytest.mark.parametrize(
    ("script", "ours", "theirs"),
    [
        (embedding, Embedder, SentenceTransformer),
        (semantic_search, Embedder, SentenceTransformer),
        (reranking, Reranker, CrossEncoder),
    ],
)
def test_a_script_needs_only_another_class(script, ours, theirs):
    for got, expected in zip(script(ours), script(theirs), strict=True):
        assert_allclose(np.asarray(got), np.asarray(expected), atol=1e-4)
