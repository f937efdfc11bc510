"""Linear and LayerNorm on every target, against float64."""

import pickle
import tracemalloc

import numpy as np
import pytest

from fastattn._core.quantize import arithmetic_for
from fastattn.nn import LayerNorm, Linear

from linear_cases import FORMULAS, GATES, loaded, random_linear, reference
from support import (
    BFLOAT16,
    BOUNDS,
    LAYOUTS,
    OUT_LAYOUTS,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    guarded,
    normal,
    poisoned,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa", "small_int16")


def check_guarded(rng, layer, rows, tolerance=None):
    x = guarded(normal(rng, (rows, layer.in_features)))
    residual = guarded(normal(rng, (rows, layer.out_features)))
    expected = reference(layer, x)
    assert_close(layer(x, out=poisoned(residual.shape)), expected, tolerance)
    got = layer(x, residual=residual, out=poisoned(residual.shape))
    assert_close(got, expected + residual, tolerance)


def test_every_count_of_rows(rng):
    layer = random_linear(rng, 19, 67)
    for rows in [*range(1, 34), 95, 96, 97, 191, 192, 193, 289, 300]:
        check_guarded(rng, layer, rows)


@pytest.mark.parametrize("quantize", [None, *BOUNDS])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_widths_and_depths(rng, activation, quantize):
    tolerance = {None: None, "int16": 0.002, "int8": 0.05}[quantize]
    for width in [*range(1, 19), 31, 32, 33, 63, 64, 65, 129]:
        check_guarded(rng, random_linear(rng, 5, width, activation, quantize), 7, tolerance)
    for depth in (1, 2, 3, 63, 65, 1024, 1025, 2048, 2049, 4099):
        layer = random_linear(rng, depth, 35, activation, quantize)
        for rows in (1, 101):
            check_guarded(rng, layer, rows, tolerance)


@pytest.mark.parametrize("name", FORMULAS)
def test_activation_follows_its_formula(name):
    large = np.geomspace(1e-30, 3e38, 300)
    x = np.concatenate([np.linspace(-12, 12, 2001), large, -large, [np.nan]], dtype="f")[:, None]
    with np.errstate(all="ignore"):
        expected = FORMULAS[name](*widen(x))
    got = loaded(np.ones((1, 1)), activation=name)(x)
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("name", [*GATES, "relu", "gelu"])
def test_epilogue_order(rng, name):
    check_guarded(rng, random_linear(rng, 20, 37, name), 13)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_bits(rng, layout):
    layer, x, residual = random_linear(rng, 21, 21), *normal(rng, (2, 9, 21))
    arrange = LAYOUTS[layout]
    assert_same_bits(layer(arrange(x)), layer(x))
    assert_same_bits(layer(x, residual=arrange(residual)), layer(x, residual=residual))
    state = {name: arrange(array) for name, array in layer.state_dict().items()}
    assert_same_bits(loaded(**state)(x), layer(x))
    assert_same_bits(LayerNorm(21)(arrange(x)), LayerNorm(21)(x))


@pytest.mark.parametrize("shape", [(21,), (9, 21), (2, 3, 21)])
@pytest.mark.parametrize("layout", OUT_LAYOUTS)
def test_out(rng, layout, shape):
    x = normal(rng, shape)
    for layer in (random_linear(rng, 21, 21), LayerNorm(21)):
        out = poisoned(shape, layout=layout)
        assert layer(x, out=out) is out
        assert_same_bits(out, layer(x))


def test_out_may_overlap_the_inputs(rng):
    for layer in (LayerNorm(130), linear := random_linear(rng, 130, 130)):
        x = normal(rng, (20, 130))
        for source, out in ((x, x), (x[:-1], x[1:])):
            expected = layer(source)
            assert_same_bits(layer(source, out=out), expected)
    residual = normal(rng, x.shape)
    expected = linear(x, residual=residual)
    assert_same_bits(linear(x, residual=residual, out=residual), expected)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
@pytest.mark.parametrize("lead", [(), (0,), (3,), (2, 0), (2, 3)])
def test_any_rank_and_type_gives_float32(rng, lead, dtype):
    layer, x = random_linear(rng, 5, 7), normal(rng, (*lead, 5), dtype)
    assert layer(x).dtype == LayerNorm(5)(x).dtype == np.float32
    assert_close(layer(x), reference(layer, x))


@pytest.mark.parametrize("quantize", [None, *BOUNDS])
def test_a_row_depends_on_no_other_row_or_thread(rng, quantize):
    layer, x = random_linear(rng, 1100, 70, "gelu", quantize), normal(rng, (200, 1100))
    whole = layer(x)
    for rows in (slice(1), slice(3, 8), slice(90, 107), slice(199, 200)):
        assert_same_bits(layer(x[rows]), whole[rows])
    assert_same_bits_on_any_team(lambda: layer(x))
    x[1::2, -1] = np.resize([np.nan, np.inf, -np.inf], 100)
    assert_same_bits(layer(x)[::2], whole[::2])


@pytest.mark.parametrize("quantize", [None, *BOUNDS])
def test_weights_are_held_once(rng, quantize):
    weight = normal(rng, (512, 512))
    tracemalloc.start()
    try:
        layer = loaded(weight, quantize=quantize)
        layer(weight[:1])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 1 <= held / (weight.size * arithmetic_for(quantize).itemsize) < 1.1


@pytest.mark.parametrize("activation", [None, "glu"])
def test_state_is_exact_and_copied_both_ways(rng, activation):
    state = {"weight": normal(rng, (70, 67)), "bias": normal(rng, 70)}
    given = {name: array.copy() for name, array in state.items()}
    layer = loaded(**given, activation=activation)
    for array in (*given.values(), *layer.state_dict().values()):
        array[...] = 0
    assert_same_bits(tuple(layer.state_dict().values()), tuple(state.values()))


def test_initial_weights():
    state = Linear(100, 100).state_dict()
    assert state["weight"].std() == pytest.approx(0.01, rel=0.1)
    assert not state["bias"].any()


ONES = np.ones((2, 3), "f")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Linear(0, 3), ValueError, "in_features"),
        (lambda: Linear(3, 3, activation="GELU"), ValueError, "activation must be one of"),
        (lambda: Linear(4, 3)(ONES), ValueError, "last axis of 4"),
        (lambda: Linear(1, 3)(np.ones((), "f")), ValueError, "last axis of 1"),
        (lambda: Linear(3, 3)(ONES.astype(int)), TypeError, "x must be"),
        (lambda: Linear(3, 3)(ONES, residual=ONES[:1]), ValueError, "residual"),
        (lambda: Linear(3, 4)(ONES, out=ONES.copy()), ValueError, "out must have"),
        (lambda: Linear(3, 3)(ONES, out=ONES.astype("d")), TypeError, "out must have"),
        (lambda: Linear(3, 3)(ONES, out=LAYOUTS["read_only"](ONES)), ValueError, "writeable"),
        (lambda: LayerNorm(3, eps=-1), ValueError, "eps"),
        (lambda: LayerNorm(4)(ONES), ValueError, "last axis of 4"),
        (lambda: loaded(ONES * np.inf, quantize="int8"), ValueError, "finite"),
        (lambda: loaded(ONES * np.nan, quantize="int16"), ValueError, "finite"),
        (lambda: Linear(2, 3, quantize="int4"), ValueError, "quantize"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("mean", [0, 1e3, -1e6])
def test_layer_norm(rng, mean):
    for size in [*range(1, 19), 63, 64, 65, 768, 4099]:
        layer, (gamma, beta) = LayerNorm(size, eps=1e-3), normal(rng, (2, size))
        layer.load_state_dict({"gamma": gamma, "beta": beta})
        x = guarded(normal(rng, (35, size)) + np.float32(mean))
        centred = x - x.mean(1, np.float64, keepdims=True)
        expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-3) * gamma + beta
        assert_close(layer(x, out=poisoned(x.shape)), expected)


def test_layer_norm_keeps_rows_apart(rng):
    layer, x = LayerNorm(700), normal(rng, (200, 700))
    assert_same_bits_on_any_team(lambda: layer(x))
    x[0], x[1, 5], x[2, -1] = 12345.678, np.nan, np.inf
    y = layer(x)
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    assert_same_bits(y[3], layer(x[3]))


@pytest.mark.parametrize("quantize", [None, "int16", "int8"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_from_weights_equals_loading_them(has_bias, dtype, quantize):
    rng = np.random.default_rng(0)
    x, params = normal(rng, (5, 130)), {"weight": normal(rng, (130, 140)).astype(dtype).T}
    if has_bias:
        params["bias"] = normal(rng, (140,))
    loaded = Linear(130, 140, bias=has_bias, quantize=quantize)
    loaded.load_state_dict(params)
    made = Linear.from_weights(**params, quantize=quantize)
    for array in params.values():
        array[...] = 0  # the layer has its own copy
    assert_same_bits(made(x), loaded(x))
    assert_same_bits(pickle.loads(pickle.dumps(made))(x), loaded(x))


def test_from_weights_packs_once(monkeypatch):
    packed, pack = [], Linear._packed
    monkeypatch.setattr(Linear, "_packed", lambda *args: packed.append(1) or pack(*args))
    assert Linear.from_weights([[1.0, 2.0]], [0.5])([3.0, 4.0]).tolist() == [11.5]
    assert len(packed) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ({"weight": np.ones(3)}, ValueError, "weight"),
        ({"weight": np.ones((0, 3))}, ValueError, "weight"),
        ({"weight": np.ones((2, 3), int)}, TypeError, "weight"),
        ({"weight": np.ones((2, 3)), "bias": np.ones(3)}, ValueError, "bias"),
        ({"weight": np.full((2, 3), np.nan), "quantize": "int8"}, ValueError, "weight"),
        ({"weight": np.ones((2, 3)), "quantize": "int4"}, ValueError, "quantize"),
    ],
)
def test_from_weights_refuses_by_name(arguments, error, name):
    with pytest.raises(error, match=f"{name} must"):
        Linear.from_weights(**arguments)
