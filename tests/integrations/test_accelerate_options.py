"""`skip`, `inplace`, writes to converted weights, and `explain`."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate_cases import (
    IDS,
    WIDTH,
    CausalLM,
    X,
    arithmetic,
    assert_near,
    assert_same,
    contents,
    copied_or_in_place,
    linear,
    mlp,
    reasons,
    tiny,
)
from torch import nn
from torch.testing import assert_close

from fastattn.integrations.torch import accelerate, explain

# skip


@copied_or_in_place
def test_a_skipped_module_stays_with_its_children(inplace):
    model = nn.Sequential(mlp(), *(linear() for _ in range(10))).eval()
    want = model[0](X)
    fast = accelerate(model, "int16", skip=["0", "1"], inplace=inplace)
    left = [name for name, used in arithmetic(fast).items() if used is None]
    assert left == ["0.0", "0.2", "1"]
    assert all("skip" in reasons(fast)[name] for name in left)
    assert [type(fast.get_submodule(name)) for name in left] == [nn.Linear] * 3
    assert_same(fast[0](X), want)
    fast[1].weight.zero_()
    assert_same(fast[1](X), fast[1].bias.expand_as(X))


def test_a_skipped_layer_keeps_its_attention():
    model, x = tiny("bert"), X[None]
    fast = accelerate(model, "int16", skip=["encoder.layer.0"])
    assert list(arithmetic(fast, "attention").values()) == [None, "int16"]
    assert_same(fast.encoder.layer[0](x), model.encoder.layer[0](x))


def test_a_module_with_two_names_is_skipped_by_either():
    shared = linear()
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared), linear()).eval()
    for name in "0", "1":
        fast = accelerate(model, skip=[name])
        assert fast[0][0] is fast[1][0]
        assert type(fast[0][0]) is nn.Linear


@pytest.mark.parametrize("name", ["3", "0.weight", "absent.0"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match=f"skip.*{name}|{name}.*skip"):
        accelerate(mlp(), skip=["0", name])


def test_a_lone_name_is_not_read_letter_by_letter():
    model = nn.Sequential(*(linear() for _ in range(11))).eval()
    try:
        fast = accelerate(model, skip="10")
    except TypeError:
        return
    assert [name for name, used in arithmetic(fast).items() if used is None] == ["10"]


# inplace


@pytest.mark.parametrize("quantize", [None, "int16", "int8"])
def test_in_place_gives_the_model_itself_with_a_copys_bits(quantize):
    model = tiny("gpt2", CausalLM)
    fast = accelerate(model, quantize)
    assert accelerate(model, quantize, inplace=True) is model
    assert list(explain(model)) == list(explain(fast))
    assert_same(model(IDS).logits, fast(IDS).logits)
    assert not any(x.requires_grad for x in model.parameters())


def test_in_place_converts_a_lone_layer():
    model = linear().eval()
    assert accelerate(model, inplace=True) is model
    assert arithmetic(model) == {"": "float32"}


def test_in_place_leaves_a_model_that_shares_the_config():
    model = tiny("bert")
    other = transformers.AutoModel.from_config(model.config).eval()
    want = other(IDS)[0]
    accelerate(model, "int16", inplace=True)
    assert_near(other(IDS)[0], want)


def test_in_place_frees_each_weight_as_it_goes(no_collections):
    model, converted = nn.Sequential(*(linear() for _ in range(6))).eval(), []

    def count():
        converted.append(sum(type(layer.weight) is not nn.Parameter for layer in model))

    for layer in model:
        weakref.finalize(layer.weight.untyped_storage(), count).atexit = False
    accelerate(model, "int8", inplace=True)
    assert len(converted) == 6
    assert all(done <= freed + 2 for freed, done in enumerate(converted)), converted


@pytest.mark.parametrize("fault", ["quantize", "skip", "training", "meta"])
def test_a_refusal_in_place_leaves_the_model_as_it_was(fault):
    model = tiny("bert")
    model.pooler.train(fault == "training").to("meta" if fault == "meta" else "cpu")
    options = {"quantize": {"quantize": "int4"}, "skip": {"skip": ["pooler", "absent"]}}
    before = contents(model)
    with pytest.raises(ValueError, match=fault):
        accelerate(model, inplace=True, **options.get(fault, {}))
    assert contents(model) == before
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("backward", [False, True])
def test_in_place_after_a_call_with_gradients(backward):
    model = tiny("gpt2", CausalLM)
    want = model(IDS).logits  # its graph holds every weight
    if backward:
        want.sum().backward(retain_graph=True)
    got = accelerate(model, inplace=True)(IDS).logits
    assert not got.requires_grad
    assert_near(got, want)


# Writes

WRITES = {
    "zero_": lambda w: w.zero_(),
    "data": lambda w: w.data.mul_(2),
    "detach": lambda w: w.detach().mul_(2),
    "view": lambda w: w.T[0].zero_(),
    "item": lambda w: w.__setitem__(0, 1.0),
    "data =": lambda w: setattr(w, "data", torch.ones(w.shape)),
    "out=": lambda w: torch.ones(w.shape, out=w),
    "init": nn.init.normal_,
    "foreach": lambda w: torch._foreach_mul_([w], 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("model.layers.1.mlp.up_proj", r"model\.layers\.1\.mlp\.up_proj"),
        ("lm_head", "lm_head|embed_tokens"),
        ("model.embed_tokens", "lm_head|embed_tokens"),
    ],
    ids=["converted", "tied head", "tied embedding"],
)
def test_a_write_is_refused_by_name(name, named, write):
    fast = accelerate(tiny("llama", CausalLM, tie_word_embeddings=True), "int16")
    want = fast(IDS).logits
    for same in fast, pickle.loads(pickle.dumps(fast)):
        with pytest.raises(RuntimeError, match=named) as caught:
            WRITES[write](same.get_submodule(name).weight)
        assert "skip" in str(caught.value)
        assert_same(same(IDS).logits, want)


@pytest.mark.parametrize("skip", ["lm_head", "model.embed_tokens"])
def test_skipping_either_side_of_a_tie_allows_the_write(skip):
    model = tiny("llama", CausalLM, tie_word_embeddings=True).requires_grad_(False)
    fast = accelerate(model, "int16", skip=[skip])
    for m in fast, model:
        m.get_submodule(skip).weight[50:] *= -1
    assert_close(fast(IDS).logits, model(IDS).logits, rtol=0, atol=0.005)


def test_assigning_to_one_side_of_a_tie_leaves_the_other():
    model = tiny("llama", CausalLM, tie_word_embeddings=True)
    fast, head = accelerate(model, "int16"), torch.randn(130, WIDTH) / 50
    for m in fast, model:
        m.load_state_dict({"lm_head.weight": head.clone()}, strict=False, assign=True)
    assert_close(fast(IDS).logits, model(IDS).logits, rtol=0, atol=0.005)


@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w[:64]], ids=["transposed", "rows"])
def test_a_parameter_that_is_a_view_of_a_converted_weight_acts_as_that_view(view):
    model = linear(bias=False).eval()
    fast = accelerate(model)
    fast.weight = nn.Parameter(view(fast.weight), requires_grad=False)
    for same in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_near(same(X), X @ view(model.weight).T)


def test_a_layer_that_is_parametrised_afterwards():
    model = mlp()
    fast = accelerate(model)
    for m in fast, model:
        nn.utils.parametrizations.weight_norm(m[0]).eval()
    assert_near(fast.to("cpu")(X), model(X))
    assert_near(accelerate(fast)(X), model(X))


# explain


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def assorted():
    parts = {"wide": linear(), "narrow": nn.Linear(8, 8), "own": Doubled(8, 8)}
    parts |= {"precise": linear().double(), "norm": nn.LayerNorm(8), "image": nn.Conv2d(3, 8, 3)}
    return nn.ModuleDict(parts | {"attention": nn.MultiheadAttention(WIDTH, 2)}).eval()


def test_explain_has_a_row_for_each_layer_converted_or_not():
    rows = explain(accelerate(assorted(), "int16"))
    assert rows[0].name == "wide"
    assert len(rows) == len(list(rows))
    assert {
        (row.name, row.kind, row.arithmetic, bool(row.reason))
        for row in rows
        if not (row.name.startswith("attention") and row.kind == "linear")
    } == {
        ("wide", "linear", "int16", False),
        ("narrow", "linear", "float32", True),
        ("own", "linear", None, True),
        ("precise", "linear", None, True),
        ("image", "convolution", None, True),
        ("attention", "attention", "int16", False),
    }
    because = {row.name: row.reason for row in rows}
    assert "forward" in because["own"]
    assert "float64" in because["precise"]


@pytest.mark.parametrize("quantize", [None, "int16"])
def test_explain_gives_no_reason_for_what_was_asked(quantize):
    rows = explain(accelerate(tiny("bert"), quantize))
    assert sorted(row.kind for row in rows) == ["attention"] * 2 + ["linear"] * 13
    assert {(row.arithmetic, row.reason) for row in rows} == {(quantize or "float32", "")}


def test_explain_on_a_plain_model():
    rows = explain(tiny("bert"))
    assert len(rows) == 15
    assert all(row.arithmetic is None and row.reason for row in rows)


def test_eager_attention_is_kept_and_explained():
    fast = accelerate(tiny("bert", attn_implementation="eager"))
    assert fast.config._attn_implementation == "eager"
    assert list(arithmetic(fast, "attention").values()) == [None] * 2
    assert all("eager" in reason for reason in reasons(fast, "attention").values())
    assert set(arithmetic(fast).values()) == {"float32"}


def test_explain_follows_a_weight_that_goes_back_to_pytorch():
    fast = accelerate(mlp(), "int16")
    fast[0].weight = nn.Parameter(torch.eye(WIDTH))
    assert arithmetic(fast) == {"0": None, "2": "int16"}
    assert_near(fast[0](X), X + fast[0].bias)
    assert arithmetic(fast.double()) == {"0": None, "2": None}
    assert all(reasons(fast).values())


def test_explain_does_not_claim_integers_for_attention_in_float64():
    fast = accelerate(tiny("llama"), "int16").double()
    assert "int16" not in arithmetic(fast, "attention").values()


def test_the_printed_table_groups_like_rows_and_gives_the_share():
    tables = [
        str(explain(accelerate(tiny("bert", num_hidden_layers=n), "int16", skip=["pooler"])))
        for n in (2, 6)
    ]
    assert len(tables[0].splitlines()) == len(tables[1].splitlines()) < 15
    for word in "linear", "attention", "int16", "pooler", "skip":
        assert word in tables[0]
    layers = nn.Sequential(*(linear(bias=False) for _ in range(4))).eval()
    assert "75%" in str(explain(accelerate(layers, skip=["3"])))
