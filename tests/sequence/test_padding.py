"""Paddle-Lite's attention_padding_mask."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastattn import attention_padding_mask, reference

from support import (
    Arrays,
    assert_same_bits,
    assert_same_bits_on_any_team,
    golden,
    normal,
    poisoned,
    sizes,
)

pytestmark = pytest.mark.usefixtures("device")

UPSTREAM = {"offsets": [0, 3, 6, 9, 12], "source_offsets": [0, 4, 6], "mask_value": -9e7}


@pytest.mark.parametrize("case", golden("lite_mask_by_length", "lite_mask_by_pad_id"))
def test_matches_paddle_lite(case):
    by_id = hasattr(case, "pad_id")
    masked, pad_begin = attention_padding_mask(
        case.x,
        offsets=case.x_offsets,
        source_offsets=case.source_offsets,
        mask_value=case.mask,
        **({"source_ids": case.source_ids, "pad_id": case.pad_id} if by_id else {}),
    )
    assert_same_bits(masked, case.expect_out)
    expected = case.expect_pad_begin if by_id else np.diff(case.source_offsets)
    assert_same_bits(pad_begin, expected.astype(np.int32))


@pytest.mark.parametrize("in_place", [False, True])
def test_groups_take_the_sources_in_turn(in_place):
    scores = np.arange(48, dtype=np.float32).reshape(12, 4)
    expected = scores.copy()
    expected[3:6, 2:] = expected[9:12, 2:] = -9e7
    masked, pad_begin = attention_padding_mask(scores, out=scores if in_place else None, **UPSTREAM)
    assert_same_bits((masked, pad_begin), (expected, np.int32([4, 2])))
    assert np.array_equal(scores, expected) == in_place


@given(st.data(), st.integers(1, 3), st.integers(1, 4), st.integers(0, 5), sizes(1, 130))
def test_matches_reference(data, heads, sources, rows, width):
    arrays = Arrays(data)
    lengths = arrays.rng.integers(0, width + 3, sources)
    options = {
        "offsets": np.arange(heads * sources + 1) * rows,
        "source_offsets": np.cumsum([0, *lengths]),
        "mask_value": data.draw(st.sampled_from([-1e4, -np.inf, 0.0])),
    }
    if data.draw(st.booleans(), label="by pad id"):
        ids = arrays.rng.integers(0, 3, (sources, width)) * (np.arange(width) < lengths[:, None])
        ids = ids.astype(data.draw(st.sampled_from(["f4", "f8", "i4", "i8", "u1"])))
        options |= {
            "source_offsets": np.arange(sources + 1) * width,
            "source_ids": ids.reshape(data.draw(st.sampled_from([(-1,), (-1, 1)]))),
            "pad_id": 0,
        }
    scores = normal(arrays.rng, (heads * sources * rows, width), arrays.dtype)
    expected = reference.attention_padding_mask(scores, **options)
    out, _ = arrays.output(scores.shape)
    assert_same_bits(attention_padding_mask(arrays.arrange(scores), out=out, **options), expected)
    out[...] = scores
    assert_same_bits(attention_padding_mask(out, out=out, **options), expected)


def test_the_value_is_assigned_and_the_rest_is_untouched():
    scores = np.float32([[np.nan, -0.0, np.nan, np.inf]] * 3)
    masked, pad_begin = attention_padding_mask(
        scores, offsets=[0, 1, 2, 3], source_offsets=[0, 2, 2, 11], mask_value=5
    )
    assert_same_bits(masked, np.float32([[np.nan, -0.0, 5, 5], [5, 5, 5, 5], scores[2]]))
    assert pad_begin.tolist() == [2, 0, 4]


@pytest.mark.parametrize(
    ("ids", "pad_id", "expected"),
    [
        ([1, 9, 2, 9], 9, 3),
        ([9, 9, 9, 9], 9, 0),
        ([9, 9, 9, 1], 9, 4),
        (np.float32([1, 8.9, 9.9, 9]), 9, 2),
        ([1, 2**24 + 1, 2**24, 2**24], 2**24, 2),
        ([1, 2**53 + 1, 2**53, 2**53], 2**53, 2),
    ],
)
def test_only_trailing_pad_ids_count(ids, pad_id, expected):
    cut = {"offsets": [0, 1], "source_offsets": [0, 4]}
    masked, pad_begin = attention_padding_mask(
        np.ones((1, 4)), mask_value=0, source_ids=ids, pad_id=pad_id, **cut
    )
    assert pad_begin.tolist() == [expected]
    assert masked[0].tolist() == [1] * expected + [0] * (4 - expected)


def test_same_bits_for_any_thread_count():
    rng = np.random.default_rng(0)
    scores = normal(rng, (35 * 129, 129))
    options = {
        "offsets": np.arange(36) * 129,
        "source_offsets": np.cumsum([0, *rng.integers(0, 130, 7)]),
        "mask_value": -9e7,
    }
    assert_same_bits_on_any_team(lambda: attention_padding_mask(scores, **options))
    expected = reference.attention_padding_mask(scores, **options)
    assert_same_bits(attention_padding_mask(scores, out=scores, **options), expected)


def test_scores_with_no_columns():
    masked, pad_begin = attention_padding_mask(np.ones((12, 0)), **UPSTREAM)
    assert masked.shape == (12, 0)
    assert pad_begin.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("offsets", {"offsets": [0, 2, 6, 9, 12]}),
        ("offsets", {"offsets": [0, 4, 8, 12]}),
        ("offsets", {"offsets": [0, 4, 8, 12, 16]}),
        ("source_offsets", {"source_offsets": [0]}),
        ("source_offsets", {"source_offsets": []}),
        ("source_offsets", {"source_offsets": [0, 4, 2]}),
        ("source_offsets", {"source_offsets": [1, 4, 6]}),
        ("source", {"source_ids": np.ones(6), "pad_id": 0}),
        ("source", {"source_ids": np.ones(8), "pad_id": 0, "source_offsets": [0, 5, 8]}),
        ("source", {"source_ids": np.ones(6), "pad_id": 0, "source_offsets": [0, 3, 6]}),
        ("source", {"source_ids": np.ones(7), "pad_id": 0, "source_offsets": [0, 4, 8]}),
        ("source_ids", {"source_ids": np.ones((8, 2)), "pad_id": 0, "source_offsets": [0, 4, 8]}),
        ("pad_id", {"source_ids": np.ones(8), "source_offsets": [0, 4, 8]}),
        ("source_ids", {"pad_id": 0}),
        ("mask_value", {"mask_value": None}),
        ("scores", {"scores": np.ones(12, np.float32)}),
    ],
)
def test_bad_layouts_are_refused_before_any_write(name, bad):
    arguments = {"scores": np.ones((12, 4), np.float32)} | UPSTREAM | bad
    out = poisoned(arguments["scores"].shape)
    with pytest.raises((ValueError, TypeError), match=name):
        attention_padding_mask(**arguments, out=out)
    assert np.isnan(out).all()
