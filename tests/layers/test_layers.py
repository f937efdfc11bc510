"""The transformer layers, against MindSpore's results and against their own other forms."""

import copy
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import fastattn
from fastattn import nn

from support import assert_close, assert_same_bits, assert_same_bits_on_any_team, golden, normal

WIDTH = 12
STYLES = [{}, {"post_layernorm_residual": True}, {"norm_first": False}]
REACHES = [{}, {"causal": True}, {"window": (2, 1)}]
SELF_ATTENDING = {
    "attention": lambda: nn.MultiHeadAttention(WIDTH, 3),
    "layer": lambda: nn.TransformerEncoderLayer(WIDTH, 20, 3, norm_first=False),
    "stack": lambda: nn.TransformerEncoder(2, WIDTH, 20, num_heads=3),
}
DECODING = {
    "decoder_layer": lambda: nn.TransformerDecoderLayer(WIDTH, 20, 3),
    "decoder": lambda: nn.TransformerDecoder(2, WIDTH, 20, num_heads=3, norm_first=False),
}
MAKERS = {
    **SELF_ATTENDING,
    **DECODING,
    "linear": lambda: nn.Linear(WIDTH, 70, bias=False, activation="swiglu"),
    "norm": lambda: nn.LayerNorm(WIDTH, eps=0.5),
    "feed_forward": lambda: nn.FeedForward(WIDTH, 20, 0.1, "geglu"),
    "transformer": lambda: nn.Transformer(WIDTH, 20, 4, 4, 1, 1, lambda_func=lambda: None),
}


def randomised(layer, rng):
    layer.load_state_dict({k: normal(rng, v.shape) / 3 for k, v in layer.state_dict().items()})
    return layer


def output(layer, x):
    has_memory = isinstance(
        layer, (nn.Transformer, nn.TransformerDecoder, nn.TransformerDecoderLayer)
    )
    result = layer(x, None, x) if has_memory else layer(x)
    return result[0] if isinstance(result, tuple) else result


def leaves(tree):
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def with_prefix(case, prefix):
    return {k.removeprefix(prefix): v for k, v in vars(case).items() if k.startswith(prefix)}


@pytest.mark.parametrize("case", golden("mindspore_layers"))
def test_matches_mindspore(isa, case, request):
    layer = getattr(nn, case.layer)(**json.loads(case.config))
    layer.load_state_dict(with_prefix(case, "param_"), source="mindspore")
    inputs, expected = with_prefix(case, "input_"), with_prefix(case, "expect_")
    got = leaves(layer(*inputs.values()))
    assert_same_bits(got[0], leaves(layer(**inputs))[0])
    if "Decoder" in case.layer:  # which returns only the cross pair, but caches both
        cache = layer.new_cache(len(got[0]))
        assert_close(layer(**inputs, cache=cache)[0], got[0])
        for i, own in enumerate(leaves(cache)[::2]):
            got[1 + 4 * i : 1 + 4 * i] = own.keys.swapaxes(2, 3), own.values
    names = sorted(expected, key=lambda name: (name != "output", name.startswith("dec"), name))
    atol = 2e-3 if "fully_masked" in request.node.name else 2e-5
    for name, array in zip(names, got, strict=True):
        assert array.dtype == np.float32
        np.testing.assert_allclose(array, expected[name], rtol=2e-5, atol=atol, err_msg=name)


def ones(length, width, dtype="f"):
    return np.ones((2, length, width), dtype)


def mask(queries, keys):
    return np.ones((2, 1, queries, keys), np.float16)


def present(heads, dim, keys):
    return (2, heads, dim, keys), (2, heads, keys, dim)


def shapes(tree):
    if isinstance(tree, tuple):
        return tuple(map(shapes, tree))
    if tree is None:
        return None
    assert tree.dtype == np.float32
    assert np.isfinite(tree).all()
    return tree.shape


WIDE = {"hidden_size": 64, "ffn_hidden_size": 64}
NARROW = {"hidden_size": 8, "ffn_hidden_size": 64, "num_heads": 2, "seq_length": 16}
DECODER_INPUTS = ones(10, 64), mask(10, 10), ones(20, 64), mask(10, 20)
UPSTREAM_FORMS = [
    (
        nn.Transformer(
            **WIDE, encoder_layers=2, decoder_layers=0, src_seq_length=16, tgt_seq_length=32
        ),
        (ones(20, 64), mask(20, 20)),
        ((2, 20, 64), (present(2, 32, 20),) * 2, None),
    ),
    (
        nn.Transformer(
            **WIDE, encoder_layers=1, decoder_layers=2, src_seq_length=20, tgt_seq_length=20
        ),
        (ones(20, 64), mask(20, 20), ones(10, 64), mask(10, 10), mask(10, 20)),
        ((2, 10, 64), (present(2, 32, 20),), (present(2, 32, 20),) * 2),
    ),
    (
        nn.TransformerEncoder(num_layers=2, **NARROW),
        (ones(16, 8), mask(16, 16)),
        ((2, 16, 8), (present(2, 4, 16),) * 2),
    ),
    *(
        (
            nn.TransformerEncoderLayer(**NARROW, post_layernorm_residual=post),
            (ones(16, 8), mask(16, 16)),
            ((2, 16, 8), present(2, 4, 16)),
        )
        for post in (False, True)
    ),
    (
        nn.TransformerDecoder(num_layers=1, **WIDE, num_heads=2, seq_length=10),
        DECODER_INPUTS,
        ((2, 10, 64), (present(2, 32, 20),)),
    ),
    (
        nn.TransformerDecoderLayer(**WIDE, num_heads=2, seq_length=10),
        DECODER_INPUTS,
        ((2, 10, 64), present(2, 32, 20)),
    ),
    (
        nn.MultiHeadAttention(hidden_size=15, num_heads=3),
        (ones(20, 15), ones(20, 15, np.float16), mask(20, 20)),
        ((2, 20, 15), present(3, 5, 20)),
    ),
    (
        nn.FeedForward(hidden_size=15, ffn_hidden_size=30, dropout_rate=0.1, hidden_act="relu"),
        (ones(20, 15),),
        (2, 20, 15),
    ),
]


@pytest.mark.parametrize(("layer", "inputs", "expected"), UPSTREAM_FORMS)
def test_upstream_forms(layer, inputs, expected):
    result = layer(*inputs)
    assert shapes(result) == expected
    y = leaves(result)[0]
    assert_close(y, np.broadcast_to(y[0, 0], y.shape))  # all tokens are alike


def test_mask_forms_agree(rng):
    layer, x = randomised(MAKERS["stack"](), rng), normal(rng, (2, 7, WIDTH))
    distance = np.arange(7) - np.arange(7)[:, None]
    seen = [distance < 7, distance <= 0, (distance >= -2) & (distance <= 1)]
    for reach, visible in zip(REACHES, seen, strict=True):
        expected = layer(x, **reach)[0]
        for dtype in (bool, np.float16, np.float64, np.uint8, np.int64):
            for shape in ((7, 7), (2, 7, 7), (2, 1, 7, 7), (1, 3, 7, 7)):
                assert_close(layer(x, np.broadcast_to(visible.astype(dtype), shape))[0], expected)


def test_a_row_with_every_key_hidden(rng):
    layer, x = randomised(MAKERS["attention"](), rng), normal(rng, (2, 7, WIDTH))
    assert_close(layer(x, x, np.zeros((1, 1, 1, 1)))[0], layer(x)[0], 2e-3)
    bias = np.broadcast_to(layer.state_dict()["projection.bias"], x.shape)
    assert_close(layer(x, x, np.zeros((1, 1, 1, 1), bool))[0], bias)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("reach", REACHES)
def test_packed_equals_padded(rng, style, reach):
    model = randomised(nn.Transformer(WIDTH, 20, encoder_layers=2, decoder_layers=2, **style), rng)
    lengths, targets = np.array([9, 0, 1, 5]), np.array([3, 0, 6, 1])
    x, y = normal(rng, (4, 9, WIDTH)), normal(rng, (4, 6, WIDTH))
    in_x, in_y = np.arange(9) < lengths[:, None], np.arange(6) < targets[:, None]
    padded = model(x, in_x[:, None], y, in_y[:, None], in_x[:, None], **reach)
    offsets = np.cumsum([0, *targets])
    packed = model(x[in_x], None, y[in_y], lengths=lengths, decoder_offsets=offsets, **reach)
    assert_close(packed[0], padded[0][in_y])
    keys, values = padded[2][-1]
    assert_close(packed[2][-1][0], keys.transpose(0, 3, 1, 2)[in_x])
    assert_close(packed[2][-1][1], values.swapaxes(1, 2)[in_x])


@pytest.mark.parametrize("reach", REACHES)
def test_packed_cross_attention_equals_each_sequence_alone(rng, reach):
    layer = randomised(MAKERS["attention"](), rng)
    x, memory = normal(rng, (7, WIDTH)), normal(rng, (9, WIDTH))
    packed = layer(x, memory, lengths=[2, 5], kv_lengths=[6, 3], **reach)[0]
    assert_close(packed[:2], layer(x[None, :2], memory[None, :6], **reach)[0][0])
    assert_close(packed[2:], layer(x[None, 2:], memory[None, 6:], **reach)[0][0])


@pytest.mark.parametrize("shape", [(0, 3, WIDTH), (2, 0, WIDTH)])
@pytest.mark.parametrize("kind", MAKERS)
def test_empty_input(kind, shape):
    assert output(MAKERS[kind](), np.ones(shape, "f")).shape[:2] == shape[:2]


def test_threads_change_no_bits_and_input_is_left_alone(rng):
    model = randomised(nn.Transformer(64, 96, None, None, 1, 1, norm_first=False), rng)
    x = normal(rng, (3, 70, 64))
    before = x.copy()
    assert_same_bits_on_any_team(lambda: output(model, x))
    assert_same_bits(x, before)


STEPS = [slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 9)]


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", SELF_ATTENDING)
def test_steps_equal_the_full_pass(rng, kind, dtype, window):
    layer, x = randomised(MAKERS[kind](), rng), normal(rng, (2, 9, WIDTH))
    cache = layer.new_cache(2, dtype=dtype)
    steps = [layer(x[:, step], causal=True, window=window, cache=cache)[0] for step in STEPS]
    expected = layer(x, causal=True, window=window)[0]
    assert_close(np.concatenate(steps, 1), expected, 2e-3 if dtype == "float16" else None)


@pytest.mark.parametrize("kind", DECODING)
def test_decoder_steps_read_the_memory_once(rng, kind):
    layer = randomised(MAKERS[kind](), rng)
    x, memory = normal(rng, (2, 9, WIDTH)), normal(rng, (2, 5, WIDTH))
    own, cross = rng.random((2, 1, 1, 9)) < 0.8, rng.random((2, 1, 1, 5)) < 0.8
    expected, cache = layer(x, own, memory, cross, causal=True), layer.new_cache(2)
    for step, given in zip(STEPS, [memory, None, memory * np.nan, None], strict=True):
        got = layer(x[:, step], own[..., : step.stop], given, cross, causal=True, cache=cache)
        assert_close(got[0], expected[0][:, step])
        assert_same_bits(tuple(leaves(got[1])), tuple(leaves(expected[1])))


def test_entries_of_a_cache_may_differ_in_length(rng):
    layer, x = randomised(MAKERS["stack"](), rng), normal(rng, (2, 6, WIDTH))
    cache = layer.new_cache(2)
    expected = layer(x, causal=True, cache=cache)[0]
    for part in cache:
        part.truncate([2, 5])
    step = np.s_[[0, 1], [2, 5], None]
    assert_close(layer(x[step], causal=True, cache=cache)[0], expected[step])


@pytest.mark.parametrize("started", [False, True])
def test_a_refused_call_leaves_caches_unchanged(rng, started):
    layer, x = randomised(MAKERS["decoder"](), rng), normal(rng, (2, 3, WIDTH))
    cache, good = layer.new_cache(2), {"hidden_states": x, "encoder_output": x}
    if started:
        layer(**good, cache=cache)
    before = pickle.dumps(cache)
    faults = [
        {"hidden_states": x[:1]},
        {"attention_mask": mask(3, 4)},
        {"memory_mask": mask(3, 4)},
        {"memory_mask": np.full((3, 3), "a")},
        {"window": (1, 2, 3)},
        {"cache": cache[:1]},
        {"cache": (cache[0], cache[0])},
        {"cache": (cache[0], (cache[1][0], None))},
        {"cache": (cache[0], layer.new_cache(3)[1])},
        {"cache": (cache[0], layer.new_cache(2, dtype="float64")[1])},
    ]
    if started:
        faults += [{"cache": (cache[0], layer.new_cache(2)[1])}]
    else:
        faults += [{"encoder_output": None}, {"encoder_output": x[:1]}]
    for fault in faults:
        with pytest.raises((TypeError, ValueError)):
            layer(**good | {"cache": cache} | fault)
        assert pickle.dumps(cache) == before


X = ones(3, WIDTH)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiHeadAttention(10, 3), "num_heads must divide"),
        (lambda: nn.MultiHeadAttention(9, 3, use_past=True), "use_past"),
        (lambda: nn.FeedForward(4, 4, hidden_act="gleu"), "hidden_act"),
        (lambda: nn.FeedForward(4, 4, 1.5), "dropout_rate"),
        (lambda: nn.Transformer(4, 4, post_layernorm_residual=True, norm_first=False), "post_"),
        (lambda: MAKERS["transformer"]()(X), "decoder_inputs"),
        (lambda: MAKERS["stack"]()(X[0]), "hidden_states must be"),
        (lambda: MAKERS["stack"]()(X[0], lengths=[1, 1]), "lengths must sum"),
        (lambda: MAKERS["stack"]()(X[0], mask(3, 3), lengths=[3]), "must be None for packed"),
        (lambda: MAKERS["attention"]()(X, X[0], kv_lengths=[1, 2]), "both be padded"),
        (lambda: MAKERS["norm"]().load_state_dict({}, source="jax"), "source"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_every_fault_of_a_state_dict_is_listed_and_nothing_changes(rng):
    layer = randomised(MAKERS["stack"](), rng)
    before = layer.state_dict()
    params = {name: array + 1 for name, array in before.items()}
    del params["blocks.1.attention.dense2.bias"]
    faulty = {
        "stray": np.ones(1),
        "blocks.1.output.mapping.weight": np.ones((WIDTH, 20)),
        "blocks.0.layernorm1.beta": np.ones(WIDTH, int),
    }
    with pytest.raises(ValueError, match=r"missing: blocks\.1\.attention\.dense2\.bias") as error:
        layer.load_state_dict(params | faulty | {"final_layernorm.gamma": np.ones(WIDTH)})
    assert all(name in str(error.value) for name in [*faulty, "final_layernorm.beta"])
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize("name", ["norm_first", "post_layernorm_residual"])
def test_a_flag_that_has_no_truth_is_refused_by_name(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        nn.TransformerEncoder(1, 4, 4, num_heads=2, **{name: np.ones(2)})


@pytest.mark.parametrize("kind", [*SELF_ATTENDING, *DECODING, "transformer"])
def test_options_are_shown_and_a_misspelt_one_is_refused(kind):
    layer = MAKERS[kind]()
    assert {"lengths", "causal", "window"} <= inspect.signature(layer).parameters.keys()
    with pytest.raises(TypeError, match="casual"):
        layer(X, casual=True)


def test_unequal_batches_are_refused_by_name():
    two, one = np.ones((2, 3, 4), "f"), np.ones((1, 3, 4), "f")
    with pytest.raises(ValueError, match="from_tensor and to_tensor must"):
        nn.MultiHeadAttention(4, 2)(two, one)
    with pytest.raises(ValueError, match="hidden_stats and encoder_output must"):
        nn.TransformerDecoderLayer(4, 4, 2)(two, None, one)
    with pytest.raises(ValueError, match="decoder_inputs and encoder_inputs must"):
        nn.Transformer(4, 4)(two, None, one)


@pytest.mark.parametrize("kind", MAKERS)
def test_copies_give_the_same_bits(rng, kind):
    x = normal(rng, (2, 5, WIDTH))
    for layer in (MAKERS[kind](), randomised(MAKERS[kind](), rng)):
        reloaded = MAKERS[kind]()
        reloaded.load_state_dict(layer.state_dict())
        for other in (reloaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert_same_bits(output(other, x), output(layer, x))
            assert repr(other) == repr(layer)


def test_eps_cannot_be_set_to_no_effect():
    with pytest.raises(AttributeError):
        nn.LayerNorm(2).eps = 3


def test_pickles_and_live_layers_cross_targets(isa, rng):
    model, x = randomised(MAKERS["transformer"](), rng), normal(rng, (2, 5, WIDTH))
    expected, saved = output(model, x), pickle.dumps(model)
    try:
        for other in fastattn.info()["available_isas"]:
            fastattn._kernels.select_isa(other)
            assert pickle.dumps(model) == saved
            assert_close(output(pickle.loads(saved), x), expected)
            assert_close(output(model, x), expected)
    finally:
        fastattn._kernels.select_isa(isa)


def test_format_1_still_opens():
    saved = Path(__file__).parents[1] / "data" / "layers_format_1.pickle"
    model, x, expected = pickle.loads(saved.read_bytes())
    assert_close(output(model, x), expected)


def test_a_later_format_is_refused():
    layer = nn.LayerNorm(3)
    with pytest.raises(ValueError, match="later release"):
        layer.__setstate__(layer.__getstate__() | {"format": 3})


def test_a_setting_that_could_have_no_effect_cannot_be_assigned():
    for layer in nn.TransformerEncoderLayer(4, 6, 2), nn.Transformer(4, 6, decoder_layers=1):
        with pytest.raises(AttributeError, match="norm_first is fixed"):
            layer.norm_first = False
