"""What every operator promises about its arguments: forms, types, `out`, and ragged splits."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fastattn

from fresh_process import run_python
from support import (
    HALF_TYPES,
    LAYOUTS,
    OUT_LAYOUTS,
    Tensor,
    assert_close,
    assert_same_bits,
    guarded,
    normal,
    peak_memory,
    poisoned,
    results,
    widen,
)

LAYER = fastattn.RestrictedAttention(2, 3, 4, 2, 1)
CUT = {"lengths": [5, 0, 1, 6]}
BAND = {"queries": (12, 2, 9), "keys": (18, 2, 5), "values": (18, 2, 11)}


@dataclass
class Operator:
    function: object
    shapes: dict
    options: dict
    outs: int = 1  # How many of the results `out` takes.

    def __str__(self):
        return getattr(self.function, "__name__", "layer")

    def __call__(self, arrays, outs=None, **options):
        if outs is not None:
            options["out"] = outs[0] if self.outs == 1 else tuple(outs)
        return results(self.function(**arrays, **self.options, **options))

    def arrays(self, dtype=np.float32):
        rng = np.random.default_rng(0)
        return {name: normal(rng, shape, dtype) for name, shape in self.shapes.items()}

    def poisoned(self, layout="page_end"):
        return [poisoned(x.shape, layout=layout) for x in self(self.arrays())[: self.outs]]


ACCUMULATING = [
    Operator(fastattn.apply_scales_to_output, {"b": (18, 5), "c": (12, 4)}, {}),
    Operator(fastattn.apply_scales_to_input, {"a": (12, 5), "c": (12, 4)}, {"row_shift": 2}),
    Operator(fastattn.restricted_attention, BAND, {}),
    Operator(
        fastattn.restricted_attention_backward,
        {"grad": (12, 2, 11), **BAND, "weights": (12, 2, 4)},
        {},
        outs=3,
    ),
]
MASK = Operator(
    fastattn.attention_padding_mask,
    {"scores": (12, 5)},
    {"offsets": [0, 6, 12], "source_offsets": [0, 4, 6], "mask_value": -8},
)
WITH_OUT = [
    *ACCUMULATING,
    Operator(fastattn.attention_dot_products, {"a": (12, 5), "b": (18, 5)}, {"context_dim": 4}),
    Operator(fastattn.sequence_softmax, {"x": (12, 5)}, CUT),
    Operator(fastattn.sequence_softmax_backward, {"grad": (12, 5), "y": (12, 5)}, CUT),
    Operator(fastattn.sequence_sum, {"x": (12, 5)}, CUT),
    MASK,
]
ARITHMETIC = [
    *WITH_OUT[:-1],
    Operator(LAYER, {"x": (12, 2, 28)}, {}, outs=0),
    Operator(LAYER.backward, {"grad": (12, 2, 16), "x": (12, 2, 28)}, {}, outs=0),
]
OPERATORS = [
    *ARITHMETIC,
    MASK,
    Operator(fastattn.sequence_pad, {"x": (12, 5)}, CUT, outs=0),
    Operator(fastattn.sequence_unpad, {"padded": (4, 7, 5)}, CUT, outs=0),
]
RAGGED = {
    "softmax": fastattn.sequence_softmax,
    "backward": lambda x, **cut: fastattn.sequence_softmax_backward(x, x, **cut),
    "sum": fastattn.sequence_sum,
    "pad": fastattn.sequence_pad,
}

each = partial(pytest.mark.parametrize, "operator", ids=str)
each_ragged = pytest.mark.parametrize("function", RAGGED.values(), ids=RAGGED)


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
def test_an_out_that_overlaps_an_input_is_right_or_refused(operator, shift):
    arrays = operator.arrays()
    for name, array in arrays.items():
        memory, outs = np.zeros(1000, np.float32), operator.poisoned()
        view = memory[: array.size].reshape(array.shape)
        view[...] = array
        outs[-1] = memory[shift : shift + outs[-1].size].reshape(outs[-1].shape)
        try:
            got = operator(arrays | {name: view}, outs)
        except ValueError:
            assert_same_bits(view, array)
        else:
            assert_same_bits(got, operator(arrays))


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


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_in_place_in_the_other_byte_order(dtype):
    x = np.ones((2, 2), np.dtype(dtype).newbyteorder())
    assert fastattn.sequence_softmax(x, lengths=[2], out=x) is x
    fastattn.attention_padding_mask(x, offsets=[0, 2], source_offsets=[0, 1], mask_value=-9, out=x)
    assert x.tolist() == [[0.5, -9], [0.5, -9]]


ROWS_WITHOUT_COLUMNS = """
import signal

import numpy as np

import fastattn

signal.alarm(60)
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


def test_rows_further_apart_than_32_bits_can_count(tmp_path):
    sparse = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, 2**30))
    (tmp_path / "sparse").unlink()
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


@each_ragged
def test_every_form_of_a_split_means_the_same(function):
    x = normal(np.random.default_rng(0), 300)
    lengths, offsets = [100, 0, 120, 80], [0, 100, 100, 220, 300]
    cuts = [
        *({"lengths": np.array(lengths, code)} for code in ("i1", "u1", ">i2", "i4", "u8")),
        *({"offsets": np.array(offsets, code)} for code in ("u2", "i4", "u4", ">i8", "u8")),
        {"lengths": tuple(lengths)},
        {"lengths": [lengths]},
        {"lengths": [[1, 3], lengths]},
        {"lengths": [[1, 1, 1, 1], lengths]},
        {"lengths": np.repeat(lengths, 2)[::2]},
        {"lengths": Tensor(np.array(lengths))},
        {"offsets": [[0, 1, 4], offsets]},
        {"offsets": LAYOUTS["unaligned"](np.array(offsets))},
        {"offsets": LAYOUTS["read_only"](np.array(offsets))},
        {"offsets": guarded(np.array(offsets))},
    ]
    for cut in cuts:
        assert_same_bits(function(x, **cut), function(x, lengths=lengths))


@each_ragged
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("offsets", []),
        ("offsets", [0, 2, 1, 3]),
        ("offsets", [0, 9]),
        ("offsets", [-1, 3]),
        ("offsets", [1, 3]),
        ("offsets", [0, 2]),
        ("offsets", np.uint64([0, 2**63, 3])),
        ("offsets", [0, 2**63 - 1, -2, 3]),
        ("lengths", []),
        ("lengths", [1, 1]),
        ("lengths", [4, -1]),
        ("lengths", [2**62] * 4 + [3]),
        ("lengths", np.uint64([2**64 - 1, 4])),
    ],
    ids=str,
)
def test_a_split_that_does_not_cover_the_rows_is_refused(function, name, value):
    with pytest.raises(ValueError, match=name):
        function(np.ones(3), **{name: value})


@each_ragged
@pytest.mark.parametrize(
    "cut",
    [
        {},
        {"lengths": [3], "offsets": [0, 3]},
        {"lengths": 3},
        {"lengths": [1.5, 1.5]},
        {"lengths": np.array([[1, 2]])},
        {"lengths": [2**70]},
    ],
    ids=str,
)
def test_a_split_of_the_wrong_kind_is_refused(function, cut):
    with pytest.raises((ValueError, TypeError), match="lengths"):
        function(np.ones(3), **cut)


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
