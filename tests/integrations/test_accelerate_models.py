"""`accelerate` on a varied part of the sweep, and on real checkpoints."""

import pytest
import torch
from accelerate_subjects import inputs_for, tiny
from accelerate_sweep import compare, losses, original, stored
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from fastattn.integrations.torch import accelerate

NAMES = ["aimv2", "bart", "bloom", "clip", "deberta-v2", "gemma2", "hy_v4", "mamba", "mixtral"]
NAMES += ["modernbert", "mpnet", "nemotron_asr_streaming_encoder", "paligemma", "t5", "whisper"]
NAMES += ["peft/dora", "timm/vit_tiny_patch16_224"]
TEXTS = ["Cats sleep a lot.", "Use sorted() to sort a list, or its sort method to do so in place."]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("int8_isa")
@pytest.mark.parametrize("name", NAMES)
def test_an_architecture(name):
    result = compare(*original(name))
    assert result["faults"] + result["sensitive"] + losses(result["counts"], stored()[name]) == []


@pytest.mark.usefixtures("int8_isa")
def test_the_sweep_notices_a_model_that_misreads_padding_or_converts_less():
    model, (full, padded), wanted = original("bert")
    model.set_attn_implementation("eager")
    inverted = 1 - padded["attention_mask"]
    result = compare(model, [full, padded | {"attention_mask": inverted}], wanted)
    assert [fault.split()[0] for fault in result["faults"]] == ["float32", "int16", "int8"]
    assert [loss.split()[0] for loss in losses(result["counts"], stored()["bert"])] == ["attention"]


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_backend_never_lets_a_model_invert_its_mask():
    model = tiny("nemotron_asr_streaming_encoder")
    inputs = inputs_for(model, torch.tensor([1, 0.6]))
    want = model(**inputs)[0]
    model.set_attn_implementation("fastattn_float")
    with pytest.raises(NotImplementedError, match="reads its attention mask as booleans"):
        model(**inputs)
    assert_allclose(torch.compile(model, backend="eager")(**inputs)[0], want, atol=1e-4)


def test_a_sentence_transformer():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
    assert_allclose(accelerate(model).encode(TEXTS), model.encode(TEXTS), atol=1e-6)


def test_a_cross_encoder():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").eval()
    pairs = [("How do I sort?", text) for text in TEXTS]
    assert_allclose(accelerate(model, "int16").predict(pairs), model.predict(pairs), atol=0.02)
