"""Joining results over disjoint keys."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from attention_cases import ones, operands
from support import Arrays, assert_close, assert_same_bits_on_any_team, normal, sizes, widen

pytestmark = pytest.mark.usefixtures("isa")


@given(st.data(), st.integers(1, 5), st.lists(st.integers(0, 4), max_size=3), sizes(0, 70))
def test_matches_reference(data, parts, rows, dim):
    arrays = Arrays(data)
    logs = 30 * arrays.rng.standard_normal((parts, *rows))
    logs[arrays.rng.random(logs.shape) < 0.3] = -np.inf
    values = np.where(logs[..., None] == -np.inf, np.nan, normal(arrays.rng, (*logs.shape, dim)))
    outputs, lses = [arrays.arrange(x) for x in values], logs.astype(np.float32)
    output, lse = fastattn.merge_attention(outputs, lses)
    assert (output.dtype.name, lse.itemsize) == (arrays.dtype.name, max(4, output.itemsize))
    expected, expected_lse = reference.merge_attention(widen(*outputs), widen(*lses))
    assert_close(output, expected)
    assert_close(lse, np.asarray(expected_lse))


def test_parts_join_to_the_whole():
    q, k, v = operands()
    options = {"causal": True, "alibi_slopes": [0.1, 0.2, 0.3, 0.4], "return_lse": True}
    sinks = [0.0, 1.0, 2.0, 3.0]
    first = fastattn.attention(q, k[:, :, :9], v[:, :, :9], q_offset=4, sinks=sinks, **options)
    second = fastattn.attention(q, k[:, :, 9:], v[:, :, 9:], q_offset=-5, **options)
    merged = fastattn.merge_attention(*zip(first, second, strict=True))
    whole = fastattn.attention(q, k, v, q_offset=4, sinks=sinks, **options)
    for got, expected in zip(merged, whole, strict=True):
        assert_close(got, expected)


def test_extreme_lses():
    lses = np.array([[1e30, -1e300, np.nan, np.inf], [1e30, -np.inf, 0, 0]])
    output, _ = fastattn.merge_attention([ones(4, 1), 3 * ones(4, 1)], lses)
    np.testing.assert_array_equal(output[:, 0], [2, 1, np.nan, np.nan])


def test_same_bits_for_any_thread_count():
    x = normal(np.random.default_rng(0), (3, 9001, 33))
    assert_same_bits_on_any_team(lambda: fastattn.merge_attention(x[..., 1:], x[..., 0]))


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([ones(2, 3)] * 2, [ones(2)], ValueError, "equally many"),
        ([ones(2, 3), ones(2, 4)], [ones(2)] * 2, ValueError, r"outputs\[1\]"),
        ([ones(2, 3)] * 2, [ones(2), ones(2, 1)], ValueError, r"lses\[1\]"),
        ([1.0], [1.0], ValueError, r"outputs\[0\]"),
        ([ones(2, 3)], [[1, 2]], TypeError, r"lses\[0\]"),
        (None, [ones(2)], TypeError, "outputs"),
    ],
)
def test_bad_parts_are_refused(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        fastattn.merge_attention(outputs, lses)
