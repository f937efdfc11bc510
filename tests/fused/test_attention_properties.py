"""Fused attention against the float64 reference, across the tile edges of every target."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from attention_cases import (
    Problem,
    assert_within,
    draw_bias,
    draw_pattern,
    draw_problem,
    draw_ragged_problem,
    draw_score_options,
    draw_shared_options,
    heads_first,
    pick,
    seeded_arrays,
    size,
    spoil,
)
from support import (
    HALF_TYPES,
    KERNEL_TYPES,
    assert_same_bits,
    assert_same_bits_on_any_team,
    normal,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")
regimes = pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decoding"])
many, fewer = settings(max_examples=20), settings(max_examples=10)


@regimes
@pytest.mark.parametrize("dtype", KERNEL_TYPES + HALF_TYPES, ids=str)
@many
@given(data=st.data())
def test_error_rule(dtype, decoding, data):
    arrays = seeded_arrays(data, dtype)
    problem = draw_problem(arrays, decoding)
    out, _ = arrays.output(problem.q.shape[:-1] + problem.v.shape[-1:])
    problem.check(*problem.run(out=out))


@regimes
@fewer
@given(data=st.data())
def test_weights(decoding, data):
    problem = draw_problem(seeded_arrays(data), decoding)
    weights = fastattn.attention_weights(problem.q, problem.k, **problem.options)
    expected = reference.attention_weights(*widen(problem.q, problem.k), **problem.options)
    assert weights.dtype.name == problem.q.dtype.name
    assert_within(weights, expected, problem.error_unit())
    assert not weights[~problem.visible()].any()


def seen_by(visible, spoiled):
    """Which rows see one of the keys marked in a (..., kv_heads, keys) array."""
    spoiled = np.repeat(spoiled, visible.shape[-3] // spoiled.shape[-2], -2)
    return (visible & spoiled[..., None, :]).any(-1)


@regimes
@many
@given(data=st.data())
def test_hidden_contents_do_not_change_the_bits(decoding, data):
    arrays = seeded_arrays(data)
    problem, rng = draw_problem(arrays, decoding), arrays.rng
    options, unseen = dict(problem.options), problem.unseen()
    if "bias" in options:
        bias = options.pop("bias")
        shape = (1,) * (problem.q.ndim - bias.ndim) + bias.shape
        shared = tuple(axis for axis, n in enumerate(shape) if n == 1)
        used = replace(problem, options=options).visible().any(shared).reshape(bias.shape)
        options["bias"] = spoil(rng, bias, ~used)
    k, v = (spoil(rng, x, unseen) for x in (problem.k, problem.v))
    assert_same_bits(Problem(problem.q, k, v, options).run(), problem.run())


@regimes
@pytest.mark.parametrize("name", ["k", "v"])
@fewer
@given(data=st.data())
def test_nan_reaches_only_the_rows_that_see_it(name, decoding, data):
    arrays = seeded_arrays(data)
    problem = draw_problem(arrays, decoding)
    array = getattr(problem, name).copy()
    spoiled = np.zeros(array.shape[:-1], bool)
    spoiled.flat[arrays.rng.integers(spoiled.size, size=2)] = True
    array[spoiled] = np.nan
    rows = seen_by(problem.visible(), spoiled)
    (output, lse), (clean, clean_lse) = replace(problem, **{name: array}).run(), problem.run()
    assert np.isnan(output[rows]).all()
    assert np.array_equal(np.isnan(lse), rows & (name == "k"))
    assert_same_bits((output[~rows], lse[~rows]), (clean[~rows], clean_lse[~rows]))


@regimes
@fewer
@given(data=st.data())
def test_same_bits_for_any_thread_count_and_batch(decoding, data):
    problem = draw_problem(seeded_arrays(data), decoding, batches=[(2,), (3,), (2, 2)])
    assert_same_bits_on_any_team(problem.run)
    output, lse = problem.run()
    for index in np.ndindex(problem.q.shape[:-3]):
        assert_same_bits(problem.entry(index).run(), (output[index], lse[index]))


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@many
@given(data=st.data())
def test_short_sequences_with_many_heads(dtype, data):
    """Values of whole vectors take the brief tile, and one column more takes the general one."""
    arrays = seeded_arrays(data, dtype)
    rng, kv_heads = arrays.rng, 40  # so that each task has several
    heads, queries, keys = kv_heads * pick(rng, 1, 2), size(rng, 70), size(rng, 130)
    options = {**draw_shared_options(rng, keys), "q_offset": "end"}
    options |= draw_score_options(rng, (heads, queries), heads, ())
    for name, draw in ("mask", draw_pattern), ("bias", draw_bias):
        if rng.random() < 0.4:
            options[name] = draw(rng, (heads, queries, keys))
    q, k = arrays.input(heads, queries, 5), arrays.input(kv_heads, keys, 5)
    v = arrays.input(kv_heads, keys, pick(rng, 8, 16, 32, 48) + 1)
    general, brief = Problem(q, k, v, options), Problem(q, k, v[..., 1:], options)
    brief.check(*brief.run())

    output, lse = general.run(dropout=0.25, seed=1)
    assert_same_bits(brief.run(dropout=0.25, seed=1), (output[..., 1:], lse))
    kept = fastattn.attention_weights(q, k, **options, dropout=0.25, seed=1)
    expected = kept @ np.repeat(v, heads // kv_heads, 0)
    assert_within(output, expected, 2 * general.error_unit() * np.abs(v).max())


@pytest.mark.parametrize("value_dim", [16, 32, 64])
def test_one_hidden_nan_is_found_in_any_column(value_dim):
    q, k, clean = (normal(np.random.default_rng(n), (1, 16, n)) for n in (8, 8, value_dim))
    for column in range(value_dim):
        v = clean.copy()
        v[0, 15, column] = np.nan
        output = fastattn.attention(q, k, v, causal=True)
        assert np.argwhere(np.isnan(output)).tolist() == [[0, 15, column]]


def test_a_long_cache_of_which_one_block_is_visible():
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (1, 16, 8)), normal(rng, (1, 2000, 8)), normal(rng, (1, 2000, 16))
    problem = Problem(q, k, v, {"mask": np.arange(2000)[None] < 100, "scale": None})
    problem.check(*problem.run())


@pytest.mark.parametrize(("queries", "keys"), [(1, 5001), (3, 4097), (300, 700)])
def test_one_long_head_has_the_same_bits_for_any_thread_count(queries, keys):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, n, 128), np.float32) for n in (queries, keys, keys))
    problem = Problem(q, k, v, {"causal": True, "q_offset": "end", "scale": None})
    problem.check(*problem.run())
    assert_same_bits_on_any_team(problem.run)


@many
@given(st.data())
def test_ragged_sequences_are_as_if_alone(data):
    arrays = seeded_arrays(data)
    problem = draw_ragged_problem(arrays, max_sequences=5, max_queries=260, max_keys=600)
    q, k, v = problem.q, problem.k, problem.v
    attend = partial(fastattn.ragged_attention, return_lse=True, **problem.options)

    out, _ = arrays.output(q.shape[:-1] + v.shape[-1:])
    output, lse = attend(q, k, v, out=out, **problem.split)
    assert_same_bits_on_any_team(partial(attend, q, k, v, **problem.split))
    for i, (rows, keys, dense) in enumerate(problem.sequences()):
        split = {"lengths": [len(q[rows])], "kv_lengths": [len(k[keys])]}
        alone = attend(q[rows], k[keys], v[keys], **split, **problem.options_for(i))
        assert_same_bits(alone, (output[rows], lse[rows]))
        got = heads_first(output[rows], lse[rows])
        dense.check(*got)
        assert_same_bits(dense.run(), got)
