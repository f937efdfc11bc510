"""What every operator promises about its inputs: their forms, layouts and types."""

import tempfile
from functools import partial

import numpy as np
import pytest

import fastattn

from fresh_process import run_python
from operator_cases import ARITHMETIC, OPERATORS, RAGGED, each
from support import (
    HALF_TYPES,
    LAYOUTS,
    Tensor,
    assert_close,
    assert_same_bits,
    guarded,
    normal,
    peak_memory,
    widen,
)


def convert(function, arrays):
    return {name: function(array) for name, array in arrays.items()}


@each(OPERATORS)
def test_any_layout_gives_the_same_bits_and_is_left_unchanged(operator):
    arrays = operator.arrays()
    for layout in LAYOUTS.values():
        arranged = convert(layout, arrays)
        assert_same_bits(operator(arranged), operator(arrays))
        assert all(np.array_equal(arranged[name], arrays[name]) for name in arrays)


@each(OPERATORS)
def test_lists_buffers_and_tensors(operator):
    arrays = operator.arrays(np.float64)
    for form in (np.ndarray.tolist, memoryview, Tensor):
        assert_same_bits(operator(convert(form, arrays)), operator(arrays))


@each(OPERATORS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_zero_strides(operator, axis):
    for dtype in (np.float32, np.float16):
        arrays = convert(
            lambda x: np.broadcast_to(guarded(x.take([0], axis)), x.shape), operator.arrays(dtype)
        )
        assert_same_bits(operator(arrays), operator(convert(np.ascontiguousarray, arrays)))


@each(OPERATORS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_16_bit_types_compute_in_float32_and_keep_their_type(operator, dtype):
    arrays = operator.arrays(dtype)
    wide = operator(convert(lambda x: x.astype(np.float32), arrays))
    expected = tuple(x.astype(dtype) if x.dtype == np.float32 else x for x in wide)
    assert_same_bits(operator(arrays), expected)


@each([operator for operator in ARITHMETIC if len(operator.shapes) > 1])
@pytest.mark.parametrize(
    ("one", "rest", "result"),
    [("f8", "f4", "f8"), ("f4", "f2", "f4"), (*HALF_TYPES, "f4")],
    ids=str,
)
def test_mixed_types_promote(operator, one, rest, result):
    arrays = operator.arrays(rest)
    name = next(iter(arrays))
    arrays[name] = arrays[name].astype(one)
    assert_same_bits(operator(arrays), operator(convert(lambda x: x.astype(result), arrays)))


def test_options_do_not_decide_the_result_type():
    x = np.ones((4, 2), np.float32)
    assert fastattn.apply_scales_to_input(x, x, 1, alpha=np.float64(2)).dtype == x.dtype
    assert fastattn.sequence_pad(x, lengths=[1, 3], pad_value=np.ones(2)).dtype == x.dtype


@each(ARITHMETIC)
def test_only_floating_data_is_accepted(operator):
    arrays = operator.arrays()
    for name, array in arrays.items():
        for dtype in ("int32", "bool", "complex64", "object"):
            with pytest.raises(TypeError, match=rf"\b{name}\b.*{dtype}"):
                operator(arrays | {name: array.astype(dtype)})


@each(OPERATORS)
def test_a_scalar_is_no_operand(operator):
    for name in operator.shapes:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            operator(operator.arrays() | {name: np.float32(1)})


@pytest.mark.parametrize("layout", ["contiguous", "column_slice", "reversed_rows", "read_only"])
def test_usable_input_is_not_copied(layout):
    x, out = LAYOUTS[layout](np.ones((4000, 64), np.float32)), np.empty((4000, 64), np.float32)
    cut = {"offsets": [0, 2000, 4000]}
    calls = [
        partial(fastattn.attention_dot_products, x[:-3], x, 4),
        partial(fastattn.restricted_attention, x[:-3], x[:, :60], x, out=out[:-3]),
        partial(fastattn.sequence_softmax, x, out=out, **cut),
        partial(fastattn.sequence_softmax_backward, x, x, out=out, **cut),
        partial(fastattn.sequence_sum, x, **cut),
        partial(
            fastattn.attention_padding_mask, x, source_offsets=[0, 9], mask_value=0, out=out, **cut
        ),
    ]
    for call in calls:
        assert peak_memory(call) < x.nbytes // 2, call.func.__name__


def test_conversion_leaves_broadcast_axes_unexpanded():
    x = np.broadcast_to(np.ones(64, ">f4"), (4000, 64))
    assert peak_memory(lambda: fastattn.sequence_sum(x, lengths=[4000])) < x.nbytes // 2


ROWS_WITHOUT_COLUMNS = """
import faulthandler

import numpy as np

import fastattn

faulthandler.dump_traceback_later(60, exit=True)
rows = 2**58
x, pair = np.empty((rows, 0), np.float32), np.ones((1, 2), np.float32)
assert fastattn.apply_scales_to_input(x[:1], pair, rows - 1).shape == x.shape
for threads in 1, 2:
    fastattn.set_num_threads(threads)
    assert fastattn.restricted_attention_backward(x[:1], pair, x, x, pair)[1].shape == x.shape
assert fastattn.sequence_softmax(x, lengths=[rows]).shape == x.shape
fastattn.attention_padding_mask(x, offsets=[0, rows], source_offsets=[0, 1], mask_value=0)
"""


def test_rows_without_columns_take_no_time():
    run_python(ROWS_WITHOUT_COLUMNS)


def test_rows_further_apart_than_32_bits_can_count():
    with tempfile.TemporaryFile() as file:
        sparse = np.memmap(file, np.float32, "w+", shape=(3, 2**30))
    compact = normal(np.random.default_rng(0), (3, 14))
    far, offsets = sparse[:, :14], np.int32([0, 1, 3])
    far[...] = compact
    calls = [
        *(partial(function, offsets=offsets) for function in RAGGED.values()),
        fastattn.RestrictedAttention(1, 4, 3, 1, 1),
        lambda x: fastattn.attention_dot_products(x[:1], x, 3),
        lambda x: fastattn.apply_scales_to_input(x, x, 1),
        partial(
            fastattn.attention_padding_mask, offsets=[0, 3], source_offsets=[0, 9], mask_value=0
        ),
    ]
    for call in calls:
        assert_same_bits(call(far), call(compact))
    fastattn.sequence_softmax(far, offsets=offsets, out=far)
    assert_close(far, fastattn.sequence_softmax(*widen(compact), offsets=offsets))


def test_softmax_gradient_needs_equal_shapes():
    with pytest.raises(ValueError, match="grad"):
        fastattn.sequence_softmax_backward(np.ones((3, 1)), np.ones((3, 2)), lengths=[3])


def test_a_gpu_array_without_dlpack_is_not_copied_to_the_host():
    class DeviceArray:
        __cuda_array_interface__ = ()

        def __array__(self, dtype=None, copy=None):
            return np.zeros(2, np.float32)

    with pytest.raises(TypeError, match="x is on a GPU"):
        fastattn.sequence_softmax(DeviceArray(), lengths=[2])
