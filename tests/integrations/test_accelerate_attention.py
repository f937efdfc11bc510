"""`accelerate` on the families whose attention has relative positions."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.testing import assert_close

import fastattn
from fastattn.integrations.torch import accelerate, explain, load, save
from fastattn.integrations.torch._accelerate import conversion
from fastattn.integrations.transformers._rules import relative

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "vocab_size": 50}
WAVES = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embeddings": 4}
BASES = {
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "max_relative_positions": 20,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
    "mpnet": {},
    "parakeet_encoder": {"num_mel_bins": 8, "subsampling_conv_channels": 4, "scale_input": False},
    "wav2vec2-bert": {"feature_projection_input_dim": 8, "left_max_position_embeddings": 5},
    "wav2vec2-conformer": WAVES,
    "wavlm": {**WAVES, "num_buckets": 16, "max_bucket_distance": 20},
}
SETTINGS = [
    *((name, {}) for name in BASES),
    ("deberta-v2", {"share_att_key": False}),
    ("deberta-v2", {"share_att_key": False, "pos_att_type": ["c2p"], "norm_rel_ebd": "none"}),
    ("deberta-v2", {"pos_att_type": ["p2c"], "position_buckets": -1}),
    ("deberta-v2", {"pos_att_type": None}),
    ("deberta-v2", {"max_relative_positions": -1, "conv_kernel_size": 3}),
    ("deberta-v2", {"relative_attention": False}),
    ("mpnet", {"relative_attention_num_buckets": 64}),
    ("parakeet_encoder", {"attention_bias": False, "num_key_value_heads": 2}),
    ("wav2vec2-bert", {"left_max_position_embeddings": 64, "right_max_position_embeddings": 0}),
    ("wav2vec2-bert", {"position_embeddings_type": "relative"}),
    ("wav2vec2-bert", {"position_embeddings_type": "rotary"}),
    ("wav2vec2-bert", {"position_embeddings_type": None, "add_adapter": True}),
    ("wav2vec2-conformer", {"position_embeddings_type": "rotary"}),
    ("wav2vec2-conformer", {"position_embeddings_type": None}),
    ("wavlm", {"do_stable_layer_norm": True, "num_buckets": 320, "max_bucket_distance": 800}),
]
families = pytest.mark.parametrize("name", BASES)


def build(name, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **SIZES | BASES[name] | settings)
    config.update(settings)  # Parakeet would override the number of key heads
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    for key, x in model.named_parameters():  # so that positions and biases matter
        if any(y in key for y in ("rel", "distance", "bias", "subsampling")):
            x.normal_(std=0.1 if "proj.weight" in key else 0.5)
        elif "att" in key and x.ndim == 2:
            x.normal_(std=0.08)
    return model


def inputs(name, shares=(1, 0.6, 0.3)):
    shapes = {"parakeet_encoder": (200, 8), "wav2vec2-bert": (37, 8), "mpnet": (150,)}
    shape = len(shares), *shapes.get(name, (70,))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(shape[1]) < torch.tensor(shares)[:, None] * shape[1]
    is_text = name in ("mpnet", "deberta-v2")
    return (x.abs() * 10).long() % 40 + 3 if is_text else x, mask.long()


def run(model, x, mask, **options):
    return model(x, attention_mask=mask, **options)[0]


def error(got, want):
    return float((got - want).abs().mean() / want.abs().mean())


def rows(model):
    return [row for row in explain(model) if row.kind == "attention"]


def first_attention(fast):
    return fast.get_submodule(rows(fast)[0].name)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of the kernel."""
    seen, attention = [], fastattn.attention
    monkeypatch.setattr(fastattn, "attention", lambda **x: seen.append(x) or attention(**x))
    return seen


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_every_position_is_right_and_no_matrix_is_made(name, settings, calls, monkeypatch):
    model, (x, mask) = build(name, **settings), inputs(name)
    for quantize, bound in (None, 2e-5), ("int16", 0.005):
        fast = accelerate(model, quantize)
        assert all(row.arithmetic for row in rows(fast))
        for given in mask, mask.flip(1), None:
            calls.clear()
            with monkeypatch.context() as patch:
                patch.setattr(relative.Lazy, "filled", None)
                got = run(fast, x, given)
            assert error(got, run(model, x, given)) < bound
            assert len(calls) == len(rows(fast)) >= 2
            assert all("bias" not in y for y in calls)
            assert all(y["mask"].shape[2] == 1 for y in calls if "mask" in y)


@families
def test_one_frame(name):
    # A group norm over one frame would magnify any rounding.
    model, (x, _) = build(name, feat_extract_norm="layer"), inputs(name)
    x = x[:, : 4 if "conv_dim" in BASES[name] else 1]
    assert error(run(accelerate(model), x, None), run(model, x, None)) < 2e-5


@families
def test_copies_pickles_and_files(name, tmp_path):
    fast, batch = accelerate(build(name), "int16"), inputs(name)
    want = run(fast, *batch)
    save(fast, tmp_path / "model")
    loaded = load(build(name, seed=1), tmp_path / "model")
    pickled = copy.deepcopy(fast)
    for row in rows(fast):  # PyTorch refuses to pickle the weight norm of the speech models
        pickled.set_submodule(row.name, pickle.loads(pickle.dumps(fast.get_submodule(row.name))))
    for twin in copy.deepcopy(fast), pickled, loaded, accelerate(fast):
        assert error(run(twin, *batch), want) < 0.005
        assert type(first_attention(twin)) is type(first_attention(fast))


@families
def test_weights_gradients_and_other_types(name):
    model, (x, mask) = build(name), inputs(name)
    fast = accelerate(model)
    got, want = (y(x, attention_mask=mask, output_attentions=True) for y in (fast, model))
    if want.attentions:  # "sdpa" has none
        assert_close(got.attentions, want.attentions, atol=1e-5, rtol=1e-4)
    with torch.autocast("cpu"):
        assert error(run(fast, x, mask).float(), want[0]) < 0.05
    gradients = []
    for y in fast, model:
        named = y.get_submodule(rows(fast)[0].name).named_parameters()
        bias = next(z for key, z in named if "q" in key and z.ndim == 1)
        bias.requires_grad_()
        gradients += torch.autograd.grad(run(y, x, mask)[0, :, 0].sum(), bias)
        bias.requires_grad_(False)
    assert error(*gradients) < 1e-3
    for dtype, bound in (torch.float64, 1e-12), (torch.bfloat16, 0.05):
        twin, y = copy.deepcopy(model).to(dtype), x.to(dtype) if x.is_floating_point() else x
        assert error(run(accelerate(twin), y, mask), run(twin, y, mask)) < bound


@pytest.mark.parametrize("name", ["deberta-v2", "mpnet", "wavlm"])
def test_a_hook_sees_the_weights_and_a_skipped_layer_gets_its_bias(name):
    model, batch, seen = build(name), inputs(name), []
    first, second = (row.name for row in rows(accelerate(model)))
    for skip in first, second:
        assert error(run(accelerate(model, skip=[skip]), *batch), run(model, *batch)) < 2e-5
    for x in accelerate(model), model:
        module = x.get_submodule(second)
        module = module if name == "wavlm" else module.dropout
        module.register_forward_hook(lambda _, __, y: seen.append(y[1].numpy()))
        run(x, *batch)
    assert_close(*seen, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["deberta-v2", "mpnet", "wavlm"])
def test_compile(name):
    model, batch = build(name, num_hidden_layers=1), inputs(name)
    compiled = torch.compile(accelerate(model), backend="eager")
    assert error(run(compiled, *batch), run(model, *batch)) < 2e-5


def test_deberta_with_masks_and_positions_of_any_form():
    model, x = build("deberta-v2"), torch.randn(2, 9, 128)
    fast, mask, steps = accelerate(model), torch.rand(2, 9, 9) < 0.3, torch.arange(9)
    for options in (
        {},
        {"relative_pos": steps[:, None] - steps + 2},
        {"relative_pos": torch.randint(-9, 9, (9, 9))},
        {"query_states": torch.randn(2, 9, 128)},
    ):
        assert error(*(y.encoder(x, mask, **options)[0] for y in (fast, model))) < 2e-5


def test_debertas_positions_are_projected_once_and_never_stale(monkeypatch):
    model, batch = build("deberta-v2"), inputs("deberta-v2")
    fast, other = accelerate(model), build("deberta-v2", seed=1).state_dict()
    size, key = len(pickle.dumps(fast)), "encoder.layer.0.attention.self.key_proj.weight"
    for change in (
        lambda x: x,
        lambda x: x.encoder.rel_embeddings.weight.data[3].neg_(),
        lambda x: x.encoder.layer[0].attention.self.query_proj.bias.data.neg_(),
        lambda x: x.load_state_dict({key: other[key]}, strict=False),
        lambda x: x.bfloat16().float(),
    ):
        change(fast), change(model)
        assert error(run(fast, *batch), run(model, *batch)) < 2e-5
    assert len(pickle.dumps(fast)) < size + 1000
    packed, lengths = type(first_attention(fast).key_proj), set()
    product = packed._product
    monkeypatch.setattr(packed, "_product", lambda *x: lengths.add(x[1].size(1)) or product(*x))
    run(fast, *batch)
    assert lengths == {70}


@pytest.mark.parametrize(
    ("name", "helper"),
    [
        ("deberta-v2", "disentangled_attention_bias"),
        ("mpnet", "math.sqrt"),
        ("parakeet_encoder", "_rel_shift"),
        ("wav2vec2-bert", "_apply_relative_key_position_encoding"),
        ("wav2vec2-conformer", "_apply_relative_position_encoding"),
        ("wavlm", "compute_bias"),
    ],
)
def test_the_trial_notices_other_code(name, helper, monkeypatch):
    model, batch = build(name), inputs(name)
    converted = first_attention(accelerate(model))
    family = sys.modules[converted._original.__module__]
    if helper == "math.sqrt":
        monkeypatch.setattr(family, "math", SimpleNamespace(**vars(family.math)))
        owner, helper = family.math, "sqrt"
    else:
        owner = converted._original if hasattr(converted, helper) else family
    stock = getattr(owner, helper)

    def patched(*args):
        y = stock(*args)
        return (y[0], 2 * y[1]) if isinstance(y, tuple) else 2 * y

    monkeypatch.setattr(owner, helper, patched)
    if not isinstance(owner, type):  # a trial that has passed is repeated only for new methods
        monkeypatch.setattr(conversion, "_PASSED", set())
    fast = accelerate(model)
    assert type(first_attention(fast)) is not type(converted)
    assert (
        rows(fast)[0].arithmetic or "another result" in rows(fast)[0].reason
    )  # "sdpa" may take it
    assert error(run(fast, *batch), run(model, *batch)) < 2e-5


def test_mpnet_keeps_a_bias_of_its_own(monkeypatch):
    model, batch = build("mpnet"), inputs("mpnet")
    stock = type(model.encoder).compute_position_bias
    monkeypatch.setattr(type(model.encoder), "compute_position_bias", lambda *x: stock(*x).tril())
    assert error(run(accelerate(model), *batch), run(model, *batch)) < 2e-5


def test_mpnets_bias_is_made_only_if_it_is_read():
    model, x = build("mpnet"), torch.zeros(2, 300, 1)
    bias = accelerate(model).encoder.compute_position_bias(x)
    assert bias.dense is None
    assert torch.equal(bias, model.encoder.compute_position_bias(x))


def test_wavlm_attends_in_int16_despite_a_large_key_bias(calls):
    model, batch = build("wavlm"), inputs("wavlm")
    model.encoder.layers[1].attention.k_proj.bias.mul_(20)
    fast = accelerate(model, "int16")
    assert error(run(fast, *batch), run(model, *batch)) < 0.005
    assert calls[-1]["quantize"] == "int16"
