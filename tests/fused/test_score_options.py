"""ALiBi, relative bias, sinks and chunks, by known values. The property tests mix them."""

import numpy as np
import pytest

import fastattn

from attention_cases import Problem, column, ones, operands, ragged_operands
from support import assert_close, assert_same_bits, normal, peak_memory, poisoned

pytestmark = pytest.mark.usefixtures("isa")
LN2 = np.log(2)


def weights(queries, keys, **options):
    """Where every score is 0."""
    return fastattn.attention_weights(ones(1, queries, 0), ones(1, keys, 0), **options)[0]


def test_alibi_falls_off_on_both_sides():
    assert_close(weights(1, 4, alibi_slopes=[LN2], q_offset=1), np.array([[2, 4, 2, 1]]) / 9)


def test_relative_bias_is_clipped_at_its_ends():
    table = np.log([[1.0, 2.0, 3.0]])
    assert_close(weights(1, 5, relative_bias=table, q_offset=2), np.array([[1, 1, 2, 3, 3]]) / 10)


@pytest.mark.parametrize(
    ("chunk", "offset", "seen"),
    [
        (2, 3, ["..xx..", "....xx"]),
        ((2, 1), 3, ["xxxx..", "..xxxx"]),
        ((2, None), 3, ["xxxx..", "xxxxxx"]),
        ((4, None), -1, ["......", "xxxx.."]),
        ((2**63 - 1, 2**63 - 1), 2**60, ["xxxxxx", "xxxxxx"]),
        ((3, 2**63 - 1), -(2**60), ["......", "......"]),
    ],
)
def test_chunks(chunk, offset, seen):
    visible = weights(2, 6, chunk=chunk, q_offset=offset) > 0
    assert ["".join(row) for row in np.where(visible, "x", ".")] == seen


@pytest.mark.parametrize("queries", [1, 40])
def test_a_sink_counts_once_however_the_keys_are_cut(queries):
    q, k, v = ones(1, queries, 0), ones(1, 6000, 0), ones(1, 6000, 1)
    output, lse = fastattn.attention(q, k, v, sinks=np.log([2000]), return_lse=True)
    assert_close(output, np.full(output.shape, 0.75))
    assert_close(lse, np.full(lse.shape, np.log(8000)))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("keys", [0, 3])
def test_with_no_key_in_sight_the_lse_is_the_sink(queries, keys):
    sinks = np.float32([1.5, -1e30, 1e30, -np.inf])
    q, k = ones(4, queries, 2), ones(2, keys, 2)
    output, lse = fastattn.attention(q, k, k, kv_lengths=0, sinks=sinks, return_lse=True)
    assert not output.any()
    assert (sinks == lse.T).all()


def test_a_sink_that_is_not_a_number_spoils_its_head_alone():
    output = fastattn.attention(*operands(), sinks=[0, np.nan, np.inf, 0])
    assert np.isnan(output[:, 1:3]).all()
    assert np.isfinite(output[:, ::3]).all()


@pytest.mark.parametrize("name", ["bias", "relative_bias"])
def test_either_bias_hides_whatever_the_other_holds(name):
    options = {"bias": np.float32([[0, np.nan]]), "relative_bias": np.float32([[0, 0, np.nan]])}
    options[name][0, -1] = -np.inf
    q, k = ones(1, 1, 1), column([1, np.nan])
    assert fastattn.attention(q, k, column([5, np.nan]), q_offset=0, **options).item() == 5


@pytest.mark.parametrize("quantize", [None, "int16"])
@pytest.mark.parametrize("queries", [2, 300])
def test_a_bias_that_hides_whole_blocks(queries, quantize):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (2, n, 64)) for n in (queries, 900, 900))
    i, j = np.ogrid[900 - queries : 900, :900]
    mask = (j < 4) | (abs(j - i) < 70)
    k[:, ~mask.any(0)] = v[:, ~mask.any(0)] = np.nan
    output = fastattn.attention(q, k, v, bias=np.where(mask, 0, -np.inf), quantize=quantize)
    expected, _ = Problem(q, k, v, {"mask": mask}).exact()
    assert_close(output, expected, 1e-3 if quantize else None)


def test_out_may_be_the_table():
    q, k, v = ragged_operands()
    table = normal(np.random.default_rng(0), (*q.shape[:-1], v.shape[-1]))
    expected = fastattn.ragged_attention(q, k, v, lengths=[19], relative_bias=table)
    fastattn.ragged_attention(q, k, v, lengths=[19], relative_bias=table, out=table)
    assert_same_bits(table, expected)


def test_memory_does_not_follow_the_length():
    q, out = np.zeros((2, 1, 32_768, 8), np.float32)
    tables = np.broadcast_to(ones(129), (1, 32_768, 129))
    options = {"alibi_slopes": [0.1], "relative_bias": tables, "sinks": [0.0], "chunk": (64, 2)}
    assert peak_memory(lambda: fastattn.attention(q, q, q, out=out, **options)) < 200_000


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("alibi_slopes", ones(2), ValueError),
        ("alibi_slopes", ones(3, 4), ValueError),
        ("alibi_slopes", 0.5, ValueError),
        ("alibi_slopes", [0.5, 0.5, np.inf, 0.5], ValueError),
        ("alibi_slopes", [1, 2, 3, 4], TypeError),
        ("relative_bias", ones(4, 6), ValueError),
        ("relative_bias", ones(4, 0), ValueError),
        ("relative_bias", ones(2, 5), ValueError),
        ("relative_bias", ones(5), ValueError),
        ("relative_bias", ones(4, 19, 5), ValueError),
        ("relative_bias", ones(4, 5) > 0, TypeError),
        ("sinks", ones(2), ValueError),
        ("sinks", ones(2, 4), ValueError),
        ("sinks", "first", TypeError),
        ("chunk", 0, ValueError),
        ("chunk", (0, 1), ValueError),
        ("chunk", (4, -1), ValueError),
        ("chunk", (4, 1, 1), ValueError),
        ("chunk", (None, 1), TypeError),
        ("chunk", 2.0, TypeError),
        ("chunk", True, TypeError),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value, error):
    out = poisoned((2, 4, 19, 5))
    with pytest.raises(error, match=name):
        fastattn.attention(*operands(keys=19), out=out, **{name: value})
    assert np.isnan(out).all()
    with pytest.raises(error, match=name):
        fastattn.ragged_attention(*ragged_operands(), lengths=[9, 10], **{name: value})


@pytest.mark.parametrize("offset", [None, 2**62, [0, -(2**63)]])
@pytest.mark.parametrize(
    "option", [{"alibi_slopes": ones(4)}, {"relative_bias": ones(4, 3)}, {"chunk": 4}]
)
def test_positions_must_be_known(option, offset):
    with pytest.raises(ValueError, match="q_offset"):
        fastattn.attention(*operands(), q_offset=offset, **option)
