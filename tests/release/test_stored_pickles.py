"""Pickles from an earlier version open, and give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from support import BOUNDS, assert_close

DATA = Path(__file__).parents[1] / "data"


def stored(name):
    """An object, its inputs, and its results."""
    return pickle.loads((DATA / f"{name}_format_1.pickle").read_bytes())


def test_a_cache_takes_a_further_step():
    cache, step, (lengths, keys, values) = stored("cache")
    cache.append(*step)
    assert_array_equal(cache.lengths, lengths)
    for got, expected in [(cache.keys, keys), (cache.values, values)]:
        filled = [got[i, :, :length] for i, length in enumerate(lengths)]
        assert_array_equal(np.concatenate(filled, axis=1), expected)


def test_a_layer_and_its_stream_in_mid_utterance():
    (layer, stream), x, results = stored("restricted")
    for got, expected in zip([layer(x), stream.push(x), stream.flush()], results, strict=True):
        assert_close(got, expected)


def test_an_encoder():
    model, arguments, expected = stored("encoder")
    assert_close(model(**arguments), expected)


def test_an_int8_embedder(int8_isa):
    model, texts, expected = stored("embedder")
    assert "quantize='int8'" in repr(model)
    # Its weights were stored without a rotation, and are rounded again.
    assert_close(model.encode(texts, prompt_name="query"), expected, BOUNDS["int8"])


def test_a_reranker():
    model, pairs, expected = stored("reranker")
    assert_close(model.predict(pairs), expected)
