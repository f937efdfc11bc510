"""Linear in int16 and int8: rounding, overflow, error bounds and stored weights."""

import math
import pickle
from functools import reduce
from itertools import accumulate

import numpy as np
import pytest

import fastattn
from fastattn._core.quantize import arithmetic_for

from linear_cases import loaded, random_linear, reference
from support import (
    BOUNDS,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    computes_in,
    normal,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("isa", "small_int16")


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
