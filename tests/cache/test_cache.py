"""KVCache: what it holds after any run of changes, and decoding with it."""

import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import KVCache, PagedKVCache, reference

from support import HALF_TYPES, KERNEL_TYPES, Arrays, assert_close, assert_same_bits, normal, widen


def filled(lengths=(5, 2), **options):
    rng, shape = np.random.default_rng(0), (len(lengths), 2, max(lengths), 3)
    cache = KVCache(len(lengths), 2, 3, **options)
    cache.append(normal(rng, shape), normal(rng, shape), lengths=lengths)
    return cache


def contents(cache):
    views = cache.keys, cache.values
    return tuple(x[b, :, :n].copy() for b, n in enumerate(cache.lengths) for x in views)


@given(st.data())
def test_holds_what_was_appended_and_not_truncated(data):
    arrays, batch = Arrays(data), data.draw(st.integers(1, 3))
    dtype = data.draw(st.sampled_from(KERNEL_TYPES + HALF_TYPES))
    cache = KVCache(batch, 2, 3, value_dim=5, dtype=dtype, capacity=data.draw(st.integers(0, 9)))
    held = [np.zeros((2, 0, 8), dtype)] * batch
    for _ in range(6):
        before = [x.shape[1] for x in held]
        if data.draw(st.integers(0, 3)) == 3:
            lengths = [data.draw(st.integers(0, n)) for n in before]
            cache.truncate(lengths)
            held = [x[:, :n] for x, n in zip(held, lengths, strict=True)]
        else:
            rows = data.draw(st.integers(0, 7))
            lengths = data.draw(st.none() | st.tuples(*[st.integers(0, rows)] * batch))
            k, v = arrays.input(batch, 2, rows, 3), arrays.input(batch, 2, rows, 5)
            assert cache.append(k, v, lengths=lengths).tolist() == before
            new = np.concatenate([k.astype(dtype), v.astype(dtype)], -1)
            for b, count in enumerate(lengths or [rows] * batch):
                held[b] = np.concatenate([held[b], new[b, :, :count]], 1)
        assert cache.keys.shape == (batch, 2, max(x.shape[1] for x in held), 3)
        assert_same_bits(contents(cache), tuple(y for x in held for y in np.split(x, [3], -1)))
        assert all(x.ctypes.data % 64 == 0 for x in (cache.keys, cache.values) if x.size)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_decoding_step_by_step_matches_one_causal_call(dtype):
    rng, prompts = np.random.default_rng(0), np.array([20, 7])
    q, k, v = (normal(rng, (2, heads, 40, 16), dtype) for heads in (4, 2, 2))
    whole = reference.attention(*widen(q, k, v), causal=True)
    cache = KVCache(2, 2, 16, dtype=dtype)
    cache.append(k, v, lengths=prompts)
    for step in range(20):
        query, key, value, expected = (
            x[[0, 1], :, prompts + step][:, :, None] for x in (q, k, v, whole)
        )
        options = {"q_offset": cache.append(key, value), "kv_lengths": cache.lengths}
        got = fastattn.attention(query, cache.keys, cache.values, causal=True, **options)
        assert_close(got, expected)


@pytest.mark.parametrize(("capacity", "moves"), [(0, 11), (1000, 0)])
def test_storage_moves_only_to_double(capacity, moves):
    cache, row = KVCache(1, 1, 2, capacity=capacity), np.ones((1, 1, 1, 2))
    count = 0
    for _ in range(1000):
        before = cache.keys
        cache.append(row, row)
        count += before.ctypes.data != cache.keys.ctypes.data
    assert count == moves


@pytest.mark.parametrize("capacity", [0, 20])
@pytest.mark.parametrize("kept", [[1, 1], [0, 2], [5, 5]])
def test_appending_its_own_views(capacity, kept):
    cache, twin = filled((5, 5), capacity=capacity), filled((5, 5))
    k, v = cache.values[::-1], cache.keys[::-1]
    twin.truncate(kept)
    twin.append(k, v)
    cache.truncate(kept)
    cache.append(k, v)
    assert_same_bits(contents(cache), contents(twin))


def test_lengths_are_never_shared():
    cache, kept, row = filled(), np.array([3, 1]), np.ones((2, 2, 1, 3))
    cache.truncate(kept)
    for array in (kept, cache.append(row, row), cache.lengths):
        array[:] = 99
    assert cache.lengths.tolist() == [4, 2]
    with pytest.raises(AttributeError):
        cache.lengths = kept


def test_truncating_to_zero_empties_it():
    cache = filled()
    cache.truncate(0)
    assert cache.keys.shape == (2, 2, 0, 3)


def test_an_empty_batch():
    cache, rows = KVCache(0, 2, 3), np.ones((0, 2, 4, 3))
    assert cache.append(rows, rows).shape == cache.lengths.shape == (0,)


@pytest.mark.parametrize("dtype", ["float32", ">f8", "bfloat16"])
def test_a_finite_number_is_never_stored_as_infinity(dtype):
    cache, paged = KVCache(1, 1, 1, dtype="float16"), PagedKVCache(1, 1, dtype="float16")
    rows = np.array([65280, np.inf, np.nan, -65520], dtype).reshape(1, 1, 4, 1)
    with pytest.raises(ValueError, match="k must be under 65520"):
        cache.append(rows, rows)
    with pytest.raises(ValueError, match="v must be under 65520"):
        paged.append([0], rows[0, :, :1], rows[0, :, 3:])
    cache.append(rows, rows, lengths=3)
    assert np.array_equal(cache.keys.ravel(), [65280, np.inf, np.nan], equal_nan=True)
    assert len(paged) == 0


def test_values_of_another_type_than_the_keys_are_checked_too():
    cache, k = KVCache(1, 1, 1, dtype="float16"), np.ones((1, 1, 1, 1), np.float16)
    with pytest.raises(ValueError, match="v must be under 65520"):
        cache.append(k, np.full(k.shape, 1e5))
    cache.append(k, np.full(k.shape, 65519.0))
    assert cache.values.ravel().tolist() == [65504]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("k", np.ones((2, 2, 3)), ValueError),
        ("k", np.ones((1, 2, 4, 3)), ValueError),
        ("k", np.ones((2, 2, 4, 3), int), TypeError),
        ("v", np.ones((2, 2, 1, 3)), ValueError),
        ("v", np.ones((2, 2, 4, 1)), ValueError),
        ("lengths", [1], ValueError),
        ("lengths", [1, 5], ValueError),
        ("lengths", [1, -1], ValueError),
        ("lengths", [1.0, 2.0], TypeError),
    ],
)
def test_a_refused_append_changes_nothing(name, value, error):
    cache, rows = filled(capacity=20), np.ones((2, 2, 4, 3))
    with pytest.raises(error, match=f"^{name}"):
        cache.append(**{"k": rows, "v": rows, name: value})
    assert_same_bits((cache.keys, cache.lengths), (filled().keys, filled().lengths))


@pytest.mark.parametrize("lengths", [[1, 3], [-1, 0], [1], 3])
def test_a_refused_truncation_changes_nothing(lengths):
    cache = filled()
    with pytest.raises(ValueError, match=r"^lengths"):
        cache.truncate(lengths)
    assert cache.lengths.tolist() == [5, 2]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *((name, -1, ValueError) for name in ("batch", "kv_heads", "dim", "value_dim", "capacity")),
        *(("dtype", dtype, TypeError) for dtype in ("int8", "half precision", None)),
        ("dim", 2.0, TypeError),
    ],
)
def test_bad_constructor_arguments(name, value, error):
    with pytest.raises(error, match=f"^{name}"):
        KVCache(**{"batch": 1, "kv_heads": 1, "dim": 1, name: value})


def test_bfloat16_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="ml_dtypes"):
        KVCache(1, 1, 1, dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("clone", [copy.copy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_are_equal_and_independent(clone, dtype):
    cache, row = filled(dtype=dtype), np.ones((2, 2, 1, 3))
    other = clone(cache)
    assert_same_bits(contents(other), contents(cache))
    other.truncate(0)
    other.append(row, row)
    assert_same_bits(contents(cache), contents(filled(dtype=dtype)))


def test_a_pickle_has_no_spare_capacity():
    assert len(pickle.dumps(filled(capacity=10_000))) < 2000


def test_an_unknown_pickle_format_is_refused():
    with pytest.raises(ValueError, match="format"):
        KVCache.__new__(KVCache).__setstate__({**filled().__getstate__(), "format": 2})
