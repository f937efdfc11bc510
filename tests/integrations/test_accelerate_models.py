"""`accelerate` on a varied part of the sweep, and on real checkpoints."""

import pytest
import torch
from accelerate_sweep import check, inputs_for, tiny
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from fastattn.integrations.torch import accelerate

KINDS = ["bart", "bloom", "clip", "deberta-v2", "gemma2", "hy_v4", "mamba", "mixtral", "mpnet"]
KINDS += [
    "aimv2",
    "modernbert",
    "nemotron_asr_streaming_encoder",
    "paligemma",
    "t5",
    "vit",
    "whisper",
]
TEXTS = ["Cats sleep a lot.", "Use sorted() to sort a list, or its sort method to do so in place."]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_an_architecture(kind):
    result = check(kind)
    assert result["verdict"] == "right", result
    assert result["packed"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_the_backend_refuses_a_model_that_would_invert_its_mask(is_compiled):
    model = tiny("nemotron_asr_streaming_encoder")
    model.set_attn_implementation("fastattn_float")
    inputs = inputs_for(model, torch.tensor([1, 0.6]))
    with pytest.raises(NotImplementedError, match="reads its attention mask as booleans"):
        (torch.compile(model, backend="eager") if is_compiled else model)(**inputs)


def test_a_sentence_transformer():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
    assert_allclose(accelerate(model).encode(TEXTS), model.encode(TEXTS), atol=1e-6)


def test_a_cross_encoder():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").eval()
    pairs = [("How do I sort?", text) for text in TEXTS]
    assert_allclose(accelerate(model, "int16").predict(pairs), model.predict(pairs), atol=0.02)
