"""Linear and LayerNorm on every target, against float64."""

import math
import pickle
import tracemalloc
from functools import reduce
from itertools import accumulate

import numpy as np
import pytest

import fastattn
from fastattn._core.quantize import arithmetic_for
from fastattn.nn import LayerNorm, Linear

from support import (
    BFLOAT16,
    BOUNDS,
    LAYOUTS,
    OUT_LAYOUTS,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    computes_in,
    guarded,
    normal,
    poisoned,
    relative_error,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa", "small_int16")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FORMULAS = {
    None: lambda x: x,
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leakyrelu": lambda x: np.maximum(x, 0.2 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "gelu": gelu_tanh,
    "gelu_tanh": gelu_tanh,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "fast_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "swish": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "hsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
GATES = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu",
    "geglu_erf": "gelu_erf",
    "swiglu": "silu",
}


def loaded(weight, bias=None, activation=None, quantize=None):
    width = len(weight) // (2 if activation in GATES else 1)
    options = {"activation": activation, "quantize": quantize}
    layer = Linear(weight.shape[1], width, bias=bias is not None, **options)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def random_linear(rng, depth, width, activation=None, quantize=None):
    channels = width * (2 if activation in GATES else 1)
    weight = normal(rng, (channels, depth)) / math.sqrt(depth)
    return loaded(weight, normal(rng, channels), activation, quantize)


def reference(layer, x):
    state = layer.state_dict()
    x, weight, bias = widen(x, state["weight"], state.get("bias", 0))
    y = x @ weight.T + bias
    if layer.activation in GATES:
        gate, value = np.split(y, 2, axis=-1)
        return FORMULAS[GATES[layer.activation]](gate) * value
    return FORMULAS[layer.activation](y)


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


def rotation(depth):
    """The matrix R of int8's x -> x R, written out from its definition."""
    matrix = np.eye(depth)
    if size := next((n for n in (128, 64, 32) if n <= depth), 0):
        states = accumulate(range(256), lambda x, _: (x * 1664525 + 1013904223) % 2**32, initial=0)
        signs = np.array([-1 if x >> 31 else 1 for x in states][1:])
        block = reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1)) / math.sqrt(size)
        for start in range(0, depth, size):
            part = slice(min(start, depth - size), min(start + size, depth))
            matrix[:, part] = matrix[:, part] * signs[start // size * 16 % 128 :][:size] @ block
    if blocks := next((n for n in (8, 4, 2) if 128 * n <= depth), 0):
        mixer = reduce(np.kron, [[[1, 1], [1, -1]]] * (blocks.bit_length() - 1) + [np.eye(128)])
        for start in range(0, depth, len(mixer)):
            part = slice(min(start, depth - len(mixer)), min(start + len(mixer), depth))
            matrix[:, part] = matrix[:, part] @ mixer / math.sqrt(blocks)
    return matrix


def hardest_rows(rng, depth):
    """Rows whose rotations fill one element, one pair, one half or all, with any signs."""
    k = np.arange(depth)
    halves = [k % 4 < 2, k % 4 >= 2, k == 0, k == depth - 1, k < 2, k < 32, k >= 0]
    signs = [1, -1, (-1) ** k, (-1) ** (k // 2), rng.choice([-1, 1], depth)]
    rows = np.array([half * sign for half in halves for sign in signs if half.any()])
    return (rows @ rotation(depth).T).astype("f")


def test_int8_neither_overflows_nor_saturates_at_any_width(rng):
    for depth in [*range(1, 162), 255, 256, 257, 1023, 1025, 1100]:
        rows = hardest_rows(rng, depth)  # each is parallel to one row of the weight
        got, norms = loaded(rows, quantize="int8")(rows), np.linalg.norm(rows, axis=1)
        # Such rows round with almost no error, and a sum that wrapped would be far out.
        assert (abs(got - rows.astype("d") @ rows.T) <= 0.02 * np.outer(norms, norms)).all(), depth


@pytest.mark.parametrize("depth", [1, 6, 29, 56, 60, 64, 380, 764, 1031])
def test_int8_sums_are_those_of_the_levels(rng, depth):
    if not computes_in("int8"):
        pytest.skip("needs AVX2")
    weight, x = (rng.integers(-20, 21, (rows, depth + 4)) for rows in (35, 23))
    weight[:, 0], x[:, 2:4] = 127, (127, 0)  # so that each row's levels are its rotated values
    layer = loaded(weight @ rotation(depth + 4).T, quantize="int8")
    np.testing.assert_allclose(layer(x @ rotation(depth + 4).T), x @ weight.T, 1e-6, 0.01)


def test_int8_with_every_operand_at_its_extreme(rng):
    weight = np.concatenate([np.ones((1, 70_000)), rng.choice([-1, 1], (2, 70_000))])
    got = loaded(weight, quantize="int8")(np.concatenate([weight, -weight]))
    np.testing.assert_allclose(
        got.reshape(2, 3, 3).diagonal(0, 1, 2) / [[1], [-1]], 70_000, BOUNDS["int8"]
    )


def test_int8_weights_stay_within_their_limit_and_are_the_same_on_every_target(rng, int8_isa):
    weight = np.concatenate([hardest_rows(rng, 200), normal(rng, (99, 200))])
    stored = loaded(weight, quantize="int8").__getstate__()["params"]["weight"]
    levels = np.pad(stored["levels"].astype(int), ((0, 0), (0, 24))).reshape(-1, 7, 8, 2, 2)
    assert np.sqrt((levels**2).sum((2, 4))).max() <= 208
    assert (
        relative_error(stored["levels"] * stored["scale"][:, None], weight @ rotation(200)) < 0.01
    )
    for build in fastattn._kernels.available_builds():
        fastattn._kernels.select_isa(build)
        if computes_in("int8"):
            again = loaded(weight, quantize="int8").__getstate__()["params"]["weight"]
            assert np.array_equal(again, stored)


@pytest.mark.parametrize("quantize", BOUNDS)
def test_a_pickle_holds_integers_and_opens_on_every_target(rng, quantize, isa):
    layer, x = random_linear(rng, 300, 200, quantize=quantize), normal(rng, (5, 300))
    data = pickle.dumps(layer)
    assert len(data) < 1.05 * 300 * 200 * arithmetic_for(quantize).itemsize
    try:
        for build in fastattn._kernels.available_builds():
            fastattn._kernels.select_isa(build)
            assert relative_error(pickle.loads(data)(x), reference(layer, x)) < BOUNDS[quantize]
    finally:
        fastattn._kernels.select_isa(isa)


@pytest.mark.parametrize("quantize", BOUNDS)
def test_constant_and_non_finite_rows(rng, quantize):
    layer = random_linear(rng, 37, 20, quantize=quantize)
    x = np.repeat(np.float32([[0], [1], [-3.5], [1e-42], [1e30]]), 37, axis=1)
    for row in x:
        assert_close(
            layer(row), reference(layer, row), BOUNDS["int8"] if quantize == "int8" else 1e-4
        )
    x[[0, 1, 2], [0, 17, 36]] = np.nan, np.inf, -np.inf
    assert np.isnan(layer(x)[: 3 if arithmetic_for(quantize).kind == "i" else 1]).all()
    assert not np.isfinite(layer(x)[:3]).any()
    assert np.isfinite(layer(x)[3:]).all()


@pytest.mark.parametrize("quantize", BOUNDS)
@pytest.mark.parametrize("depth", [37, 384, 9001])
@pytest.mark.parametrize("size", [1, 1e-32, 1e32])
def test_the_bound_on_gaussian_input(rng, quantize, depth, size):
    weight, x = normal(rng, (70, depth)) * size, normal(rng, (21, depth)) / size
    error = relative_error(loaded(weight, quantize=quantize)(x), x.astype("d") @ weight.T)
    assert error <= BOUNDS[quantize]
    assert (error > 1e-5) == (arithmetic_for(quantize).kind == "i")


@pytest.mark.parametrize("depth", [130, 1100])
def test_int8_spreads_an_outlier(rng, depth):
    weight, x = normal(rng, (140, depth)), normal(rng, (250, depth))
    layer = loaded(weight, quantize="int8")
    outliers = rng.random(len(x)) < 0.4
    x[outliers, 7] = 60  # unrotated, this would give an error of 0.07 or more
    got = layer(x)
    assert relative_error(got[outliers], reference(layer, x)[outliers]) <= BOUNDS["int8"]
    assert_same_bits(got, np.stack([layer(row) for row in x]))
    assert_same_bits_on_any_team(lambda: layer(x))


def test_int8_keeps_the_sum_of_weights_beside_a_huge_one(int8_isa):
    weight, x = np.full((140, 1001), 0.01, np.float32), np.ones((1, 1001), np.float32)
    weight[:, 7] = 10
    np.testing.assert_allclose(loaded(weight, quantize="int8")(x), 20, rtol=BOUNDS["int8"])


@pytest.mark.parametrize("depth", [1, 2, 512, 513, 70_000])
def test_int16_sums_of_parallel_rows_do_not_overflow(rng, depth):
    signs = rng.choice(np.float32([-1, 1]), (1, depth))
    weight = signs * np.linspace(1, 2, 500, dtype="f")[:, None]
    got = loaded(weight, quantize="int16")(signs)
    assert_close(got, signs.astype("d") @ weight.T, BOUNDS["int16"])


@pytest.mark.parametrize("quantize", BOUNDS)
def test_rounded_weights_round_to_the_same_bits_again(rng, quantize):
    weight, x = normal(rng, (3000, 37)), normal(rng, (5, 37))
    norms = np.linspace(32764, 32769, len(weight))  # about where int16's scale doubles
    weight *= (norms / np.linalg.norm(weight, axis=1))[:, None]
    layer = loaded(weight, quantize=quantize)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert_same_bits(loaded(**layer.state_dict(), quantize=quantize)(x), layer(x))


@pytest.mark.parametrize("depth", [1, 2, 5, 31, 32, 100, 200, 768])
def test_int8_weights_from_a_state_dict_give_the_same_bits(rng, depth):
    weight = np.concatenate(
        [hardest_rows(rng, depth), normal(rng, (500, depth)), np.zeros((1, depth))]
    )
    layer, x = loaded(weight, quantize="int8"), normal(rng, (5, depth))
    assert_same_bits(loaded(**layer.state_dict(), quantize="int8")(x), layer(x))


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
