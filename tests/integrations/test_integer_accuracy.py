"""Integer arithmetic on what real models compute, outliers and attention sinks included."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import fastattn
from fastattn import reference
from fastattn.models import Embedder

from support import REAL_BOUNDS, relative_error, widen

MINILM, MODERNBERT = "sentence-transformers/all-MiniLM-L6-v2", "answerdotai/ModernBERT-base"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(topics["execmodel"].split())
SENTENCES = [sentence for sentence in TEXT.split(". ") if 20 < len(sentence) < 150][:16]


@cache
def attention_inputs(name):
    """q, k, v and causality, for each layer."""
    layers, attend = [], torch.nn.functional.scaled_dot_product_attention

    def record(q, k, v, **options):
        layers.append((q.numpy(), k.numpy(), v.numpy(), bool(options.get("is_causal"))))
        return attend(q, k, v, **options)

    inputs = AutoTokenizer.from_pretrained(name)(TEXT, truncation=True, max_length=300)
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
        model(torch.tensor([inputs["input_ids"]]))
    assert len(layers) == model.config.num_hidden_layers
    return layers


@pytest.mark.parametrize("name", [MINILM, MODERNBERT, SMOLLM])
@pytest.mark.parametrize("quantize", REAL_BOUNDS)
def test_every_layers_attention_is_within_the_bound(int8_isa, name, quantize):
    for q, k, v, causal in attention_inputs(name):
        exact = reference.attention(*widen(q, k, v), causal=causal)
        got = fastattn.attention(q, k, v, causal=causal, quantize=quantize)
        assert relative_error(got, exact) <= REAL_BOUNDS[quantize]


def test_an_int8_cache_is_within_its_bound():
    for *operands, _ in attention_inputs(SMOLLM):
        q, k, v = (x[0].swapaxes(0, 1) for x in operands)
        cache = fastattn.PagedKVCache(*k.shape[1:], dtype="int8")
        cache.append([0], k, v, lengths=[len(k)])
        exact = reference.ragged_attention(*widen(q, k, v), lengths=[len(q)], causal=True)
        assert relative_error(cache.attend([0], q, lengths=[len(q)]), exact) <= 0.02


def embeddings(name):
    models = (Embedder.from_pretrained(name, quantize=width) for width in (None, "int16", "int8"))
    return [model.encode(SENTENCES, normalize=True).astype(np.float64) for model in models]


def test_minilm(int8_isa):
    exact, int16, int8 = embeddings(MINILM)
    assert np.linalg.norm(int16 - exact, axis=1).mean() <= 0.002
    assert (int8 * exact).sum(axis=1).mean() >= 0.9988


def test_modernbert_survives_its_outliers(int8_isa):
    exact, int16, int8 = embeddings(MODERNBERT)
    assert (int16 * exact).sum(axis=1).min() >= 0.9999
    assert (int8 * exact).sum(axis=1).mean() >= 0.996
