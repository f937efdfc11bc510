"""Dropout on attention weights: its statistics, and one mask for every way of computing it."""

from functools import partial

import numpy as np
import pytest

import fastattn
from fastattn import reference

from support import (
    HALF_TYPES,
    KERNEL_TYPES,
    assert_close,
    assert_gradient,
    assert_same_bits,
    assert_same_bits_on_any_team,
    normal,
    widen,
)

SHAPE = 2, 2, 4, 100, 130  # two batch axes, heads, queries, keys


def kept(shape=SHAPE, dtype=np.float32, dropout=0.5, seed=0):
    """The mask. All heads share one key head, and must still differ."""
    *batch, heads, queries, keys = shape
    q, k = np.zeros((*batch, heads, queries, 1), dtype), np.zeros((*batch, 1, keys, 1), dtype)
    return fastattn.attention_weights(q, k, dropout=dropout, seed=seed) != 0


def assert_frequency(events, probability):
    """Within five standard deviations, for independent events."""
    deviation = np.sqrt(probability * (1 - probability) / events.size)
    assert abs(events.mean() - probability) <= 5 * deviation


@pytest.mark.parametrize("rate", [0, 0.001, 0.1, 0.5, 0.99])
def test_rate(rate):
    assert_frequency(~kept(dropout=rate), rate)


@pytest.mark.parametrize("axis", range(len(SHAPE)))
def test_positions_are_independent(axis):
    mask = np.moveaxis(kept(), axis, 0)
    for step in (1, 2, 3, 8, 16, 64):
        if step < len(mask):
            assert_frequency(mask[step:] == mask[:-step], 0.5)


@pytest.mark.parametrize("seed", [1, 2, 2**32, 2**63, 2**64 - 1])
def test_seeds_are_independent(seed):
    first, other = kept(seed=0), kept(seed=seed)
    assert_frequency(first == other, 0.5)
    for axis in range(len(SHAPE)):
        assert_frequency(np.roll(first, -1, axis) == other, 0.5)


def test_no_seed_draws_a_new_mask():
    assert not np.array_equal(kept(seed=None), kept(seed=None))


@pytest.fixture(scope="session")
def mask_on_the_default_target():
    return kept()


@pytest.mark.parametrize("dtype", KERNEL_TYPES + HALF_TYPES, ids=str)
def test_one_mask_for_every_target_type_and_team(mask_on_the_default_target, isa, dtype):
    assert np.array_equal(kept(dtype=dtype), mask_on_the_default_target)
    assert_same_bits_on_any_team(partial(kept, dtype=dtype))


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 700, {}),
        (70, 210, {}),
        (130, 130, {"causal": True}),
        (50, 2600, {"window": (1900, 3), "q_offset": "end", "kv_lengths": [2600, 77]}),
    ],
)
def test_forward_and_backward_apply_the_mask(isa, dtype, queries, keys, options):
    rng, rate = np.random.default_rng(0), 0.3
    grad, q = normal(rng, (2, 2, 2, queries, 16), dtype)
    k, v = normal(rng, (2, 2, 1, keys, 16), dtype)
    dropping = {"dropout": rate, "seed": 7, **options}

    def run():
        output, lse = fastattn.attention(q, k, v, return_lse=True, **dropping)
        return output, lse, *fastattn.attention_backward(grad, q, k, v, output, lse, **dropping)

    grad64, q64, k64, v64 = widen(grad, q, k, v)
    factor = kept((2, 2, queries, keys), dropout=rate, seed=7) / (1 - rate)
    weights = reference.attention_weights(q64, k64, **options)
    dweights = factor * (grad64 @ v64.swapaxes(2, 3))
    ddots = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) / np.sqrt(16)
    dk = (ddots.swapaxes(2, 3) @ q64).sum(1, keepdims=True)
    dv = ((factor * weights).swapaxes(2, 3) @ grad64).sum(1, keepdims=True)
    _, lse = reference.attention(q64, k64, v64, return_lse=True, **options)

    assert_close(fastattn.attention_weights(q, k, **dropping), factor * weights)
    for got, exact in zip(run(), (factor * weights @ v64, lse, ddots @ k64, dk, dv), strict=True):
        assert_close(got, exact)
    assert_same_bits_on_any_team(run)


def test_ragged_gradients(isa):
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal((60, 2, 8)) for name in "qkv"}
    options = {"lengths": [1, 0, 40, 19], "causal": True, "dropout": 0.4, "seed": 3}
    saved = fastattn.ragged_attention(**arrays, return_lse=True, **options)
    grad = rng.standard_normal((60, 2, 8))
    gradients = fastattn.ragged_attention_backward(grad, *arrays.values(), *saved, **options)
    for name, dx in zip(arrays, gradients, strict=True):

        def function(x, name=name):
            return fastattn.ragged_attention(**{**arrays, name: x}, **options)

        assert_gradient(function, arrays[name], grad, dx, rng)


def test_equal_sequences_get_different_masks():
    q, v = np.zeros((200, 1, 1)), np.tile(np.eye(100), (2, 1))[:, None]
    mask = fastattn.ragged_attention(q, q, v, lengths=[100, 100], dropout=0.5, seed=0) != 0
    assert_frequency(mask[:100] == mask[100:], 0.5)


def test_a_seed_alone_changes_nothing():
    x = normal(np.random.default_rng(0), (2, 40, 8))
    assert_same_bits(fastattn.attention(x, x, x, dropout=0, seed=1), fastattn.attention(x, x, x))


def test_backward_needs_the_seed():
    x = np.ones((3, 3, 4))
    arguments = x, x, x, x, x, x[..., 0]
    with pytest.raises(ValueError, match="seed"):
        fastattn.attention_backward(*arguments, dropout=0.1)
    with pytest.raises(ValueError, match="seed"):
        fastattn.ragged_attention_backward(*arguments, lengths=[3], dropout=0.1)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("dropout", rate, ValueError) for rate in (-0.1, 1, np.nan)),
        ("dropout", "0.1", TypeError),
        *(("seed", seed, ValueError) for seed in (-1, 2**64)),
        ("seed", 1.5, TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    with pytest.raises(error, match=name):
        kept(**{name: value})
