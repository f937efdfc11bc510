"""What every operator promises about `out`."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fastattn

from operator_cases import ACCUMULATING, WITH_OUT, each
from support import (
    LAYOUTS,
    OUT_LAYOUTS,
    assert_same_bits,
    poisoned,
)


@each(WITH_OUT)
def test_out_is_overwritten_and_returned_in_any_layout(operator):
    arrays = operator.arrays()
    for layout in OUT_LAYOUTS:
        outs = operator.poisoned(layout)
        got = operator(arrays, outs)
        assert all(result is out for result, out in zip(got, outs, strict=False))
        assert_same_bits(got, operator(arrays))


@each(WITH_OUT)
def test_disjoint_column_slices_of_one_array_do_not_overlap(operator):
    arrays, outs = operator.arrays(), operator.poisoned()
    parts = [*arrays.values(), *outs]
    stops = np.cumsum([part.shape[-1] + 1 for part in parts])
    packed = np.full((18, *parts[0].shape[1:-1], stops[-1]), 7, np.float32)
    expected, views = packed.copy(), []
    final = [*arrays.values(), *operator(arrays)]
    for part, value, stop in zip(parts, final, stops, strict=False):
        index = slice(len(part)), ..., slice(stop - part.shape[-1], stop)
        packed[index], expected[index] = part, value
        views.append(packed[index])
    operator(dict(zip(arrays, views, strict=False)), views[len(arrays) :])
    assert_same_bits(packed, expected)


@each(WITH_OUT)
@pytest.mark.parametrize("shift", [0, 1, 7])
def test_an_out_that_overlaps_an_input_is_right(operator, shift):
    arrays = operator.arrays()
    for name, array in arrays.items():
        memory, outs = np.zeros(1000, np.float32), operator.poisoned()
        view = memory[: array.size].reshape(array.shape)
        view[...] = array
        outs[-1] = memory[shift : shift + outs[-1].size].reshape(outs[-1].shape)
        assert_same_bits(operator(arrays | {name: view}, outs), operator(arrays))


def test_gradients_may_not_overlap_each_other():
    queries, keys = np.ones((4, 6)), np.ones((6, 3))
    dq, dk = poisoned(queries.shape, np.float64), poisoned(keys.shape, np.float64)
    with pytest.raises(ValueError, match="out"):
        fastattn.restricted_attention_backward(
            np.ones((4, 3)), queries, keys, keys, np.ones((4, 3)), out=(dq, dk, dk)
        )
    assert np.isnan(dq).all()


BAD_OUTS = {
    "short": lambda out: out[:-1],
    "extra_axis": lambda out: out[None],
    "wider_type": lambda out: out.astype(np.float64),
    "read_only": LAYOUTS["read_only"],
    "list": np.ndarray.tolist,
    "one_row": lambda out: as_strided(out, strides=(0, *out.strides[1:])),
    "sliding_rows": lambda out: as_strided(out, strides=(out.itemsize, *out.strides[1:])),
}


@each(WITH_OUT)
@pytest.mark.parametrize("spoil", BAD_OUTS.values(), ids=BAD_OUTS)
def test_a_bad_out_is_refused_before_any_write(operator, spoil):
    outs = operator.poisoned()
    outs[-1] = spoil(outs[-1])
    with pytest.raises((ValueError, TypeError), match=r"\bout\b"):
        operator(operator.arrays(), outs)
    assert all(np.isnan(out).all() for out in outs)


@each(ACCUMULATING)
def test_accumulate_needs_out(operator):
    with pytest.raises((ValueError, TypeError), match=r"\bout\b"):
        operator(operator.arrays(), accumulate=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_in_place_in_the_other_byte_order(dtype):
    x = np.ones((2, 2), np.dtype(dtype).newbyteorder())
    assert fastattn.sequence_softmax(x, lengths=[2], out=x) is x
    fastattn.attention_padding_mask(x, offsets=[0, 2], source_offsets=[0, 1], mask_value=-9, out=x)
    assert x.tolist() == [[0.5, -9], [0.5, -9]]
