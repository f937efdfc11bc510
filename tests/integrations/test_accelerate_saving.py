"""`save` and `load` of accelerated models."""

import copy
import pickle

import pytest
import torch
from test_accelerate import BOUNDS, IDS, error, every_arithmetic, mlp, tiny
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import fastattn
from fastattn._core.quantize import arithmetic_for
from fastattn.integrations.torch import accelerate, explain, load, save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@every_arithmetic
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_a_loaded_model_gives_the_same_bits(path, kind, device, quantize):
    auto = AutoModel if kind == "bert" else AutoModelForCausalLM
    fast = accelerate(tiny(kind, auto), quantize, skip=["pooler"] * (kind == "bert"))
    save(fast, path)
    with torch.device(device):
        empty = tiny(kind, auto).train()
    assert load(empty, str(path)) is empty
    path.write_bytes(b"")
    assert torch.equal(empty(IDS)[0], fast(IDS)[0])
    assert explain(empty) == explain(fast)
    torch.testing.assert_close(empty.state_dict(), fast.state_dict(), rtol=0, atol=0)
    assert kind == "bert" or empty.lm_head.weight is empty.get_input_embeddings().weight


@every_arithmetic
def test_integers_are_stored_as_integers_and_suit_any_cpu(path, quantize):
    model, x = nn.Sequential(nn.Linear(600, 500)).eval(), torch.randn(3, 600)
    save(fast := accelerate(model, quantize), path)
    for size in path.stat().st_size, len(pickle.dumps(fast)):
        assert size < 1.05 * 600 * 500 * arithmetic_for(quantize).itemsize
    before = fastattn.info()["isa"]
    try:
        for isa in fastattn.info()["available_isas"]:
            fastattn._kernels.select_isa(isa)
            assert error(load(copy.deepcopy(model), path)(x), model(x)) < BOUNDS[quantize]
    finally:
        fastattn._kernels.select_isa(before)


def test_16_bit_tensors_attributes_and_later_changes(path):
    def make():
        model = nn.Sequential(*mlp(), nn.Linear(140, 140), nn.BatchNorm1d(140)).eval()
        model.table = torch.randn(3)
        return model

    fast, x = accelerate(make().bfloat16(), "int8"), torch.randn(3, 130).bfloat16()
    fast[0].weight = nn.Parameter(torch.randn(200, 130).bfloat16())
    fast[3] = nn.Linear(140, 140).bfloat16().eval()
    save(fast, path)
    with torch.device("meta"):
        empty = make()
    assert torch.equal(load(empty, path)(x), fast(x))
    assert torch.equal(empty.table, fast.table)


def test_a_damaged_file_is_refused_by_name(path):
    save(accelerate(mlp(), "int8"), path)
    whole, model = path.read_bytes(), mlp()
    before = copy.deepcopy(model.state_dict())
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, 1000, 7)]
    for damaged in b"", whole[:-1], whole[:100], whole[:-1] + bytes([whole[-1] ^ 1]), *flipped:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            load(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_another_models_file_is_refused_by_name(path):
    save(accelerate(mlp()), path)
    longer, narrower = mlp().append(nn.Linear(140, 2)), mlp()
    narrower[2] = nn.Linear(200, 7)
    for other in mlp(nn.ReLU()), mlp()[:2], longer, narrower, tiny("bert"):
        with pytest.raises(ValueError, match=f"{path.name} belongs to another model"):
            load(other, path)
    save(accelerate(nn.MultiheadAttention(8, 2).eval()), path)
    with pytest.raises(ValueError, match="2 heads"):
        load(nn.MultiheadAttention(8, 4), path)
    tiny("bert").save_pretrained(path.parent)
    with pytest.raises(ValueError, match="not written by fastattn"):
        load(tiny("bert"), path)


def test_save_never_leaves_half_a_file(path, monkeypatch):
    def fail(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space")

    path.write_bytes(b"before")
    monkeypatch.setattr("safetensors.torch.save_file", fail)
    with pytest.raises(OSError, match="no space"):
        save(accelerate(mlp()), path)
    with pytest.raises(ValueError, match="accelerate"):
        save(mlp(), path)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"before"]


def test_the_file_has_the_usual_mode_and_the_settings_of_generate(path):
    fast = accelerate(tiny("gpt2", AutoModelForCausalLM))
    fast.generation_config.max_new_tokens = 3
    save(fast, path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode
    assert load(tiny("gpt2", AutoModelForCausalLM), path).generation_config.max_new_tokens == 3
