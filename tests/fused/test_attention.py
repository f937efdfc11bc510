"""Fused attention on small known cases, and what it promises about its arguments."""

import tempfile
from functools import partial

import numpy as np
import pytest

import fastattn
from fastattn import reference

from attention_cases import LOWEST, column, ones, operands, ragged_operands
from support import (
    BFLOAT16,
    HALF_TYPES,
    LAYOUTS,
    OUT_LAYOUTS,
    assert_close,
    assert_same_bits,
    normal,
    peak_memory,
    poisoned,
    widen,
)

NAN, INF = np.nan, np.inf


def known(name, v, expected, q=0, k=None, **options):
    """One head of dim 1, where q and k default to zeros."""
    k = np.zeros(len(v)) if k is None else k
    return pytest.param(q, column(k), column(v), options, expected, id=name)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("q", "k", "v", "options", "expected"),
    [
        known("all masked", [1, 3], 0, mask=[[False, False]]),
        known("all -inf", [1, 3], 0, bias=[[-INF, -INF]]),
        known("leading tiles hidden", range(1025), 1024, bias=[[-INF] * 1024 + [0]]),
        known("finite bias", [1, 3], 2, bias=[[LOWEST, LOWEST]]),
        known("bias beyond float32", [1, 3], 2, bias=[[-1e300, -1e300]]),
        known("NaN in a hidden key", [1, 3], 1, k=[0, NAN], mask=[[True, False]]),
        known("NaN in an unused slot", [1, NAN], 1, kv_lengths=[1]),
        known("NaN bias hidden", [1, 3], 1, bias=[[0, NAN]], mask=[[True, False]]),
        known("+inf bias hidden", [1, 3], 1, bias=[[0, INF]], kv_lengths=1),
        known("NaN query, 2 keys", [1, 3], NAN, q=NAN),
        known("NaN query, 64 keys", range(64), NAN, q=NAN),
        known("NaN query, softcap", [1, 3], NAN, q=NAN, softcap=1),
        known("+inf logit", [1, 3], NAN, bias=[[0, INF]]),
        known("very negative scores", [1, 3], 2, q=1000, k=[-1000, -1000]),
        known("large close logits", [0, 1], 0.731059, q=1, k=[100000, 100001]),
        known("extreme logits", [1, 3], 3, q=1, k=[LOWEST, -LOWEST]),
        known("softcap before bias", [1, 1000], 1, softcap=1, bias=[[0, -INF]]),
        known("softcap saturates", [0, 1], 0.880797, q=1, k=[-1e30, 1e30], softcap=1),
        known("no keys", [], 0),
    ],
)
def test_known_values(isa, queries, q, k, v, options, expected):
    q = column([q] * queries)
    output, lse = fastattn.attention(q, k, v, scale=1, return_lse=True, **options)
    assert_close(output, column([expected] * queries))
    assert np.all(np.isneginf(lse) == (expected == 0))
    assert np.all(np.isnan(lse) == np.isnan(expected))
    assert_close(reference.attention(*widen(q, k, v), scale=1, **options), output, 1e-5)


@pytest.mark.parametrize(
    ("v", "options", "expected"),
    [
        ([1, NAN], {"causal": True}, [1, NAN]),
        ([1, 2, 3, 99], {"causal": True, "kv_lengths": [3], "q_offset": "end"}, [2]),
        ([1, 3], {"causal": True, "scale": 0}, [1, 2]),
        ([1, 3], {"causal": True, "q_offset": -1}, [0, 1, 2]),
        ([1, 3], {"causal": True, "q_offset": 2**63 - 1}, [2, 2]),
        ([1, 3], {"causal": True, "q_offset": 1 - 2**63}, [0, 0]),
        ([1, 3], {"window": (2**63 - 1, 2**63 - 1), "q_offset": 2**63 - 1}, [2, 3]),
        ([1, 3, 8], {"window": (0, 0)}, [1, 3, 8]),
        ([1, 3, 8], {"window": (1, None)}, [4, 4, 5.5]),
        ([1, 3, 8], {"window": (None, 1)}, [2, 4, 4]),
        ([1, 3, 8], {"window": (1, 1), "causal": True}, [1, 2, 5.5]),
    ],
)
def test_positions(isa, v, options, expected):
    arrays = column(np.zeros(len(expected))), column(np.zeros(len(v))), column(v)
    for attention in (fastattn.attention, reference.attention):
        assert_close(attention(*arrays, **options), column(expected))


@pytest.mark.parametrize("queries", [1, 40])
def test_tiny_weights_are_zero_and_not_subnormal(isa, queries):
    q, k = ones(1, queries, 1), column([0, *np.linspace(-100, -90, 200)])
    assert not fastattn.attention_weights(q, k)[..., 1:].any()
    assert not fastattn.attention(q, k, column([0] + [1e30] * 200)).any()


def test_consecutive_query_heads_share_a_key_head(isa):
    output = fastattn.attention(ones(4, 1, 1), ones(2, 1, 1), np.float32([[[10]], [[20]]]))
    assert output.ravel().tolist() == [10, 10, 20, 20]


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 0), (3, 2), (1, 2)])
def test_head_counts_must_divide(heads, kv_heads):
    q, k = ones(heads, 1, 1), ones(kv_heads, 1, 1)
    with pytest.raises(ValueError, match="head"):
        fastattn.attention(q, k, k)
    with pytest.raises(ValueError, match="head"):
        fastattn.ragged_attention(*(x.swapaxes(0, 1) for x in (q, k, k)), lengths=[1])


@pytest.mark.parametrize("axis", range(5), ids=["batch", "queries", "keys", "dim", "value_dim"])
def test_empty_axes(axis):
    batch, queries, keys, dim, value_dim = (0 if i == axis else 3 for i in range(5))
    q, k = ones(batch, 2, queries, dim), ones(batch, 2, keys, dim)
    v = ones(batch, 2, keys, value_dim)
    got, expected = (m.attention(q, k, v, return_lse=True) for m in (fastattn, reference))
    assert_close(got[0], expected[0])
    assert_close(got[1], expected[1])
    assert_close(fastattn.attention_weights(q, k), reference.attention_weights(q, k))


def test_empty_sequences_are_skipped():
    q, v = ones(2, 1, 1), np.float32([[[1]], [[3]]])
    attend = partial(fastattn.ragged_attention, q, q, v)
    assert attend(offsets=[0, 0, 2, 2]).ravel().tolist() == [2, 2]
    assert attend(lengths=[1, 1, 0], kv_lengths=[0, 1, 1]).ravel().tolist() == [0, 1]


def test_rows_further_apart_than_32_bits_can_count():
    with tempfile.TemporaryFile() as file:
        sparse = np.memmap(file, np.float32, "w+", shape=(3, 1, 2**30))
    far, compact = sparse[..., :14], normal(np.random.default_rng(0), (3, 1, 14))
    far[...] = compact
    for call in (
        lambda x: fastattn.ragged_attention(x, x, x, offsets=np.int32([0, 1, 3])),
        lambda x: fastattn.attention(*[x.swapaxes(0, 1)] * 3),
        lambda x: fastattn.attention(x, x, x),
    ):
        assert_same_bits(call(far), call(compact))


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_bits(layout, queries):
    def attend(q, k, v, bias):
        return fastattn.attention(q, k, v, bias=bias, return_lse=True)

    arrays = [*operands(queries=queries), normal(np.random.default_rng(1), (queries, 23))]
    assert_same_bits(attend(*map(LAYOUTS[layout], arrays)), attend(*arrays))


def test_lists_and_broadcast_operands():
    q, k, v = operands(np.float64)
    k = np.broadcast_to(k[:1, :1], k.shape)
    assert_same_bits(fastattn.attention(q.tolist(), k, v), fastattn.attention(q, k.copy(), v))


@pytest.mark.parametrize(
    ("q_type", "kv_type", "result"),
    [("f4", "f2", "f4"), ("f2", "f2", "f2"), ("f2", BFLOAT16, "f4"), ("f4", "f8", "f8")],
)
def test_only_data_operands_decide_the_type(q_type, kv_type, result):
    q, (_, k, v) = operands(q_type)[0], operands(kv_type)
    output, lse = fastattn.attention(q, k, v, bias=np.zeros((19, 23)), return_lse=True)
    assert (output.dtype, lse.dtype) == (np.dtype(result), np.promote_types(result, "f4"))
    assert fastattn.attention_weights(q, k).dtype == result
    assert_close(output, reference.attention(*widen(q, k, v)))


@pytest.mark.parametrize("layout", OUT_LAYOUTS)
def test_out_is_overwritten_and_returned(layout):
    for call in (
        partial(fastattn.attention, *operands(), kv_lengths=[0, 20]),
        partial(fastattn.ragged_attention, *ragged_operands(), lengths=[4, 15]),
    ):
        out = poisoned(call().shape, layout=layout)
        assert call(out=out, return_lse=True)[0] is out
        assert_same_bits(out, call())


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_out_may_be_an_input(name):
    rng = np.random.default_rng(0)
    arrays = {key: normal(rng, (2, 100, 100)) for key in ("q", "k", "v", "bias")}
    expected = fastattn.attention(**arrays)
    assert_same_bits(fastattn.attention(**arrays, out=arrays[name]), expected)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), *HALF_TYPES], ids=str)
def test_strided_and_16_bit_input_is_not_copied(set_threads, dtype, queries):
    set_threads(1)
    q, k, v = np.ones((8192, 3, 4, 64), dtype).swapaxes(0, 1)
    dense = [x.swapaxes(0, 1) for x in (q[:queries], k, v)]
    split = {"lengths": [queries], "kv_lengths": [8192]}
    limit = k.nbytes // 2
    assert peak_memory(lambda: fastattn.attention(*dense)) < limit
    assert peak_memory(lambda: fastattn.ragged_attention(q[:queries], k, v, **split)) < limit


def test_broadcast_masks_are_not_expanded(set_threads):
    set_threads(1)
    x = ones(1, 2048, 4)
    mask, bias = (np.broadcast_to(np.ones(2048, t), (2048, 2048)) for t in (bool, np.float64))
    assert peak_memory(lambda: fastattn.attention(x, x, x, mask=mask, bias=bias)) < mask.size // 2


def assert_refused(call, arguments, shape, error, name):
    out = poisoned(shape)
    with pytest.raises(error, match=rf"\b{name}\b"):
        call(**{"out": out, **arguments})
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", ones(19, 9), ValueError),
        ("q", np.ones((2, 4, 19, 9), int), TypeError),
        ("k", ones(2, 2, 23, 8), ValueError),
        ("k", ones(1, 2, 23, 9), ValueError),
        ("k", ones(2, 23, 9), ValueError),
        ("v", ones(2, 2, 22, 5), ValueError),
        ("v", ones(2, 4, 23, 5), ValueError),
        ("mask", ones(19, 23), TypeError),
        ("mask", np.ones((19, 23), int), TypeError),
        *(("mask", ones(*s) > 0, ValueError) for s in [(23,), (4, 19, 23), (19, 22), (2, 23)]),
        ("bias", ones(19, 23) > 0, TypeError),
        *(("bias", ones(*s), ValueError) for s in [(23,), (4, 19, 23), (2, 2, 19, 23)]),
        *(("window", w, (TypeError, ValueError)) for w in [3, (1,), (1, 2, 3), (1.5, 0)]),
        ("window", (-1, 0), ValueError),
        *(("q_offset", x, ValueError) for x in ["start", [1, 2, 3], 2**63]),
        ("q_offset", 1.5, TypeError),
        *(("kv_lengths", x, ValueError) for x in [[1, 24], [-1, 2], [1, 2, 3], [[1, 2]]]),
        ("kv_lengths", [1.0, 2.0], TypeError),
        *(("softcap", x, ValueError) for x in [0, -1, INF, NAN]),
        ("scale", NAN, ValueError),
        ("scale", "1", TypeError),
        ("out", ones(2, 4, 19, 9), ValueError),
        ("out", np.ones((2, 4, 19, 5)), TypeError),
    ],
)
def test_bad_dense_arguments(name, value, error):
    arguments = {**dict(zip("qkv", operands(), strict=True)), "q_offset": 0, name: value}
    assert_refused(fastattn.attention, arguments, (2, 4, 19, 5), error, name)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (2, 2)}])
def test_unequal_lengths_need_q_offset(options):
    call = partial(fastattn.attention, *operands())
    assert_refused(call, options, (2, 4, 19, 5), ValueError, "q_offset")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("offsets", {"offsets": x}) for x in [[], [0, 2, 1, 3], [0, 9], [-1, 3]]),
        ("lengths", {}),
        ("lengths", {"lengths": [3], "offsets": [0, 3]}),
        ("kv_lengths", {"lengths": [3], "kv_lengths": [2]}),
        ("kv_lengths", {"lengths": [3], "kv_lengths": [1, 2]}),
        ("kv_offsets", {"lengths": [3], "kv_lengths": [3], "kv_offsets": [0, 3]}),
        ("kv_(lengths|offsets)", {"lengths": [3], "k": ones(4, 1, 1), "v": ones(4, 1, 1)}),
        ("q", {"lengths": [3], "q": ones(3, 1)}),
        ("v", {"lengths": [3], "v": ones(2, 1, 1)}),
    ],
)
def test_bad_ragged_arguments(name, arguments):
    arguments = {**dict.fromkeys("qkv", ones(3, 1, 1)), **arguments}
    assert_refused(fastattn.ragged_attention, arguments, (3, 1, 1), ValueError, name)


@pytest.mark.parametrize(("queries", "keys"), [(1, 2), (40, 300), (1, 3000), (20, 3000)])
def test_the_mean_of_huge_values_is_finite(isa, queries, keys):
    q, k = np.zeros((1, queries, 4), np.float32), np.zeros((1, keys, 4), np.float32)
    v = np.full((1, keys, 3), 3e38, np.float32)
    np.testing.assert_allclose(fastattn.attention(q, k, v), 3e38, rtol=16 * 2.0**-23)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_large_scale_does_not_overflow_the_query(isa, queries):
    q = np.full((1, queries, 1), 2.0**127, np.float32)
    k, v = np.float32([[[-(2.0**-126)], [-(2.0**-125)]]]), np.float32([[[0], [1]]])
    got = fastattn.attention(q, k, v, scale=2)  # logits of -4 and -8
    np.testing.assert_allclose(got, 1 / (1 + np.exp(4)), rtol=1e-5)
    with pytest.raises(ValueError, match="scale"):
        fastattn.attention(q, k, v, scale=1e39)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [((2, 3), (2, 3, 7)), ((2, 3), (4, 5, 7)), ((2, 3), (7,)), ((2,), (2, 5, 7)), ((), ())],
)
def test_the_hint_for_a_bias_with_too_few_axes_works(batch, shape):
    q, k, bias = np.ones((*batch, 4, 5, 8)), np.ones((*batch, 4, 7, 8)), np.zeros(shape)
    with pytest.raises(ValueError, match=r"as in bias\[") as refusal:
        fastattn.attention(q, k, k, bias=bias)
    mended = eval(str(refusal.value).rpartition("as in ")[2])
    assert_close(fastattn.attention(q, k, k, bias=mended), q)
