"""Paddle's multi-head attention, against Paddle's own results and the reference."""

from functools import partial

import numpy as np
import pytest

import fastattn
from fastattn import reference

from support import (
    HALF_TYPES,
    KERNEL_TYPES,
    LAYOUTS,
    assert_close,
    assert_gradient,
    assert_same_bits,
    golden,
    normal,
    peak_memory,
    widen,
)

forward, backward = fastattn.multi_head_attention, fastattn.multi_head_attention_backward
with_and_without_projections = pytest.mark.parametrize("projected", [False, True])


def operands(dtype=np.float32, batch=2, queries=5, keys=7):
    """grad, queries, keys and values, for three heads."""
    rng = np.random.default_rng(0)
    shapes = (queries, 6), (queries, 12), (keys, 12), (keys, 6)
    return [normal(rng, (batch, *shape), dtype) for shape in shapes]


def parameters():
    rng = np.random.default_rng(1)
    return [(normal(rng, (n, n)) / 4, normal(rng, n)) for n in (12, 12, 6)]


def flat(gradients):
    *dinputs, pairs = gradients
    return (*dinputs, *(x for pair in pairs or () for x in pair))


@pytest.mark.parametrize("case", golden("paddle_multihead"))
def test_paddle(isa, case):
    arrays = vars(case)
    inputs = case.queries, case.keys, arrays.get("values", case.keys), case.num_heads
    pairs = None
    if case.num_heads > 1:
        pairs = [(arrays[f"{x}_weight"], arrays[f"{x}_bias"]) for x in "qkv"]
    dq, dk, dv, dpairs = backward(case.out_grad, *inputs, projections=pairs)
    got = {"out": forward(*inputs, projections=pairs), "queries_grad": dq}
    got |= {"keys_grad": dk, "values_grad": dv} if "values" in arrays else {"keys_grad": dk + dv}
    for x, (dweight, dbias) in zip("qkv", dpairs or (), strict=False):
        got |= {f"{x}_weight_grad": dweight, f"{x}_bias_grad": dbias}
    assert {f"expect_{name}" for name in got} == {x for x in arrays if x.startswith("expect_")}
    for name, array in got.items():
        assert array.dtype == case.queries.dtype
        # Paddle rounds the scale to float32, even for float64 data.
        assert_close(array, arrays[f"expect_{name}"], 1e-6 if array.itemsize == 8 else 1e-5)


def test_the_form_of_paddles_own_test():
    queries, keys = np.random.default_rng(0).random((2, 3, 13, 16), np.float32)
    pairs = fastattn.init_projections(16, 16, seed=0)
    output = forward(queries, keys, keys, num_heads=8, projections=pairs)
    expected = reference.multi_head_attention(*widen(queries, keys, keys), 8, projections=pairs)
    assert_close(output, expected)


@with_and_without_projections
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("dtype", KERNEL_TYPES + HALF_TYPES, ids=str)
def test_against_the_reference(dtype, heads, projected):
    grad, *inputs = operands(dtype)
    options = {"num_heads": heads, "projections": parameters() if projected else None}
    got = forward(*inputs, **options), *flat(backward(grad, *inputs, **options))
    output = reference.multi_head_attention(*widen(*inputs), **options)
    gradients = reference.multi_head_attention_backward(*widen(grad, *inputs), **options)
    assert [x.dtype for x in got[:4]] == [dtype] * 4
    for array, expected in zip(got, (output, *flat(gradients)), strict=True):
        assert_close(array, expected)


def test_gradients_with_dropout():
    grad, *inputs = operands(np.float64)
    arrays = widen(*flat((*inputs, parameters())))

    def call(function, x, i):
        q, k, v, *rest = (x if j == i else array for j, array in enumerate(arrays))
        pairs = list(zip(rest[::2], rest[1::2], strict=True))
        return function(q, k, v, 3, projections=pairs, dropout=0.3, seed=5)

    for i, dx in enumerate(flat(call(partial(backward, grad), None, None))):
        function = partial(call, forward, i=i)
        assert_gradient(function, arrays[i], grad, dx, np.random.default_rng(i))


@with_and_without_projections
@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_empty_axes(axis, projected):
    grad, *inputs = operands(**{axis: 0})
    options = {"num_heads": 3, "projections": parameters() if projected else None}
    assert np.array_equal(forward(*inputs, **options), np.zeros_like(grad))
    gradients = flat(backward(grad, *inputs, **options))
    assert [dx.shape for dx in gradients[:3]] == [x.shape for x in inputs]
    assert not any(dx.any() for dx in gradients)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_bits(layout):
    plain, arranged = operands(), [LAYOUTS[layout](x) for x in operands()]
    assert_same_bits(forward(*arranged[1:], 3), forward(*plain[1:], 3))
    assert_same_bits(flat(backward(*arranged, 3)), flat(backward(*plain, 3)))


def test_mixed_types_promote():
    grad, q, k, v = operands()
    assert forward(q.astype("f2"), k, v.astype("f8"), 3).dtype == "f8"
    assert forward(q, k, v, 3, projections=[widen(*pair) for pair in parameters()]).dtype == "f4"
    assert {dx.dtype.name for dx in flat(backward(grad.astype("f8"), q, k, v))} == {"float64"}


def test_heads_are_not_copied(set_threads):
    set_threads(1)
    x = np.ones((64, 32, 512), np.float32)
    assert peak_memory(lambda: forward(x, x, x, 8)) < 1.5 * x.nbytes


def test_initial_projections():
    pairs = fastattn.init_projections(64, 48, seed=3)
    for (weight, bias), size in zip(pairs, (64, 64, 48), strict=True):
        limit = np.float32(np.sqrt(3 / size))
        assert weight.shape == (size, size)
        assert 0.99 * limit < np.abs(weight).max() <= limit
        assert weight.std() == pytest.approx(size**-0.5, rel=0.05)
        assert_same_bits(bias, np.zeros(size, np.float32))
    assert not np.array_equal(pairs[0][0], pairs[1][0])
    assert_same_bits(fastattn.init_projections(64, 48, seed=3)[2], pairs[2])
    assert not np.array_equal(fastattn.init_projections(64, 48)[0][0], pairs[0][0])


def test_faults_are_reported_in_paddles_order():
    arguments = {"queries": np.ones((2, 5), int), "keys": np.ones((1, 7, 9)), "num_heads": 0}
    arguments["values"] = np.ones((2, 6, 5))
    for error, message, repair in [
        (TypeError, "queries must be float", {"queries": np.ones((2, 5))}),
        (ValueError, r"queries must be \(batch", {"queries": np.ones((2, 5, 8))}),
        (ValueError, "width of queries", {"keys": np.ones((1, 7, 8))}),
        (ValueError, "length of keys", {"values": np.ones((2, 7, 5))}),
        (ValueError, "num_heads must", {"num_heads": 3}),
        (ValueError, "keys .* divisible", {"num_heads": 2}),
        (ValueError, "values .* divisible", {"values": np.ones((2, 7, 4))}),
        (ValueError, "batch size", {"keys": np.ones((2, 7, 8))}),
    ]:
        with pytest.raises(error, match=message):
            forward(**arguments)
        arguments |= repair
    assert forward(**arguments).shape == (2, 5, 4)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("grad", np.ones((2, 5, 12)), ValueError),
        ("num_heads", 1.0, TypeError),
        ("projections", 3, TypeError),
        ("projections", parameters()[:2], ValueError),
        ("projections", parameters()[::-1], ValueError),
        ("projections", [weight for weight, _ in parameters()], TypeError),
        ("projections", [(weight, bias[:1]) for weight, bias in parameters()], ValueError),
        ("dropout", 1, ValueError),
        ("seed", None, ValueError),
    ],
)
def test_bad_arguments(name, value, error):
    arguments = dict(zip(("grad", "queries", "keys", "values"), operands(), strict=True))
    with pytest.raises(error, match=name):
        backward(**{**arguments, "dropout": 0.1, "seed": 0, name: value})
