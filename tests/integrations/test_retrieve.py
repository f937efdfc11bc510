"""examples/retrieve.py, on fastattn and on sentence-transformers."""

import runpy
from types import SimpleNamespace

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from fastattn.models import Embedder, Reranker

from manual import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/retrieve.py")))
QUERIES = ["How do I re-raise an exception?", "What does a metaclass do?", "slicing a list"]


def test_both_libraries_give_one_ranking():
    corpus = example.paragraphs()[::4]
    ours = Embedder.from_pretrained(example.EMBEDDER), Reranker.from_pretrained(example.RERANKER)
    theirs = SentenceTransformer(example.EMBEDDER), CrossEncoder(example.RERANKER)
    got, expected = (list(example.search(*models, corpus, QUERIES)) for models in (ours, theirs))
    assert got == [[(pytest.approx(x, abs=1e-3), text) for x, text in hits] for hits in expected]
    assert [len(hits) for hits in got] == [3] * len(QUERIES)
