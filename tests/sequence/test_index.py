"""Sequences that an `index` names, with their rows in any order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from support import (
    Arrays,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    normal,
    peak_memory,
    poisoned,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")

indices = st.lists(st.integers(0, 3) | st.integers(0, 900), max_size=150)
steps = st.sampled_from([(), (0,), (1,), (1, 1), (2, 3)]) | st.tuples(sizes(1, 40))


def every_result(x, grad, **cut):
    y = fastattn.sequence_softmax(x, **cut)
    return y, fastattn.sequence_softmax_backward(grad, y, **cut), fastattn.sequence_sum(x, **cut)


@given(st.data(), indices, steps, st.sampled_from(["i2", "u4", "i8", "u8"]), st.integers(0, 2))
def test_matches_reference(data, index, step, index_type, spare):
    arrays, index = Arrays(data), np.array(index, index_type)
    x, grad = arrays.input(len(index), *step), arrays.input(len(index), *step)

    y, _ = arrays.output(x.shape)
    fastattn.sequence_softmax(x, index=index, out=y)
    assert_close(y, reference.sequence_softmax(*widen(x), index=index))

    dx, _ = arrays.output(x.shape)
    fastattn.sequence_softmax_backward(grad, y, index=index, out=dx)
    assert_close(dx, reference.sequence_softmax_backward(*widen(grad, y), index=index))

    count = int(index.max(initial=0)) + 1 + spare
    sums, _ = arrays.output((count, *step))
    fastattn.sequence_sum(x, index=index, count=count, out=sums)
    assert_close(sums, reference.sequence_sum(*widen(x), index=index, count=count))


@pytest.mark.parametrize(("groups", "step"), [(9000, ()), (3, ()), (700, (5,))])
def test_bits_are_those_of_sorted_rows_for_any_thread_count(groups, step):
    rng = np.random.default_rng(0)
    index = rng.integers(0, groups, 100_000)
    x, grad = normal(rng, (2, len(index), *step))
    assert_same_bits_on_any_team(lambda: every_result(x, grad, index=index))
    y, dx, sums = every_result(x, grad, index=index)
    order = np.argsort(index, kind="stable")
    expected = every_result(x[order], grad[order], lengths=np.bincount(index))
    assert_same_bits((y[order], dx[order], sums), expected)


def test_sums_reach_the_largest_index():
    assert fastattn.sequence_sum([1.0, 2.0, 4.0], index=[3, 0, 3]).tolist() == [2, 0, 0, 5]
    assert fastattn.sequence_sum(np.ones((0, 2)), index=[]).shape == (0, 2)


def test_out_may_be_the_input():
    x = np.log(np.float32([1, 5, 3, 5]))
    fastattn.sequence_softmax(x, index=[1, 0, 1, 0], out=x)
    assert_close(x, np.array([0.25, 0.5, 0.75, 0.5]))


@pytest.mark.parametrize(("largest", "rows"), [(10**6, 2_200_000), (2**62, 20_000)])
def test_many_rows_with_scattered_names(largest, rows, set_threads):
    set_threads(2)
    rng = np.random.default_rng(0)
    names = np.unique(rng.integers(0, largest, 3000))
    numbers = rng.integers(0, len(names), rows)
    y = fastattn.sequence_softmax(np.zeros(len(numbers), np.float32), index=names[numbers])
    assert_close(y, 1 / np.bincount(numbers)[numbers])


@pytest.mark.parametrize("huge", [10**9, 2**63 - 1])
def test_a_huge_index_costs_no_memory(huge):
    x, index, y = np.zeros(3), [huge, 5, huge], np.empty(3)
    assert peak_memory(lambda: fastattn.sequence_softmax(x, index=index, out=y)) < 100_000
    assert y.tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"index": [0, -1, 1]}, ValueError, "negative, got -1 at row 1"),
        ({"index": [0, 2, 1], "count": 2}, ValueError, "below count, 2, got 2 at row 1"),
        ({"index": [0, 0, 1], "count": -1}, ValueError, "count"),
        ({"index": [0, 2**45, 0]}, ValueError, "out must have"),
        ({"index": [0, 2**63 - 1, 0]}, ValueError, "largest index"),
        ({}, ValueError, "or else index"),
        ({"index": [0, 1]}, ValueError, "one for each row"),
        ({"index": [[0], [1], [1]]}, ValueError, "one for each row"),
        ({"index": [0.0, 1.5, 1.0]}, TypeError, "index"),
        ({"index": [0, 1, 1], "lengths": [1, 2]}, ValueError, "replaces"),
        ({"lengths": [1, 2], "count": 2}, ValueError, "count needs index"),
    ],
)
def test_a_bad_index_is_refused_before_a_write(bad, error, message):
    out = poisoned((2,))
    with pytest.raises(error, match=message):
        fastattn.sequence_sum(np.ones(3, np.float32), out=out, **bad)
    assert np.isnan(out).all()


def test_no_step_of_the_sort_is_too_long_for_ctrl_c(set_threads):
    """Signals are handled between tasks, so their number must grow with the rows."""
    set_threads(1)

    def tasks(rows):
        x, index = np.zeros(rows, np.float32), np.arange(rows) % 2
        return fastattn._kernels.count_tasks(lambda: fastattn.sequence_softmax(x, index=index))

    assert len(tasks(2**20 + 1)) == len(tasks(2**10)) + 4
