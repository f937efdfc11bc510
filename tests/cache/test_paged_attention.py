"""Attention over pages that the caller owns."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from attention_cases import draw_ragged_problem, ones, pick, seeded_arrays
from support import (
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    guarded,
    normal,
    peak_memory,
    poisoned,
)

pytestmark = pytest.mark.usefixtures("isa")


def paged(rng, k, v, kv_lengths, size):
    """Scatter packed keys and values. Unused slots hold NaN, and unused entries garbage."""
    needed = [-(-n // size) for n in kv_lengths]
    order = rng.permutation(sum(needed) + 2)
    pages = [np.full((len(order), x.shape[1], size, x.shape[2]), np.nan, x.dtype) for x in (k, v)]
    table = rng.choice([-1, 2**40], (len(needed), max(needed) + 1))
    for b, length in enumerate(kv_lengths):
        table[b, : needed[b]] = order[sum(needed[:b]) : sum(needed[: b + 1])]
        j = np.arange(length)
        for x, into in zip((k, v), pages, strict=True):
            into[table[b, j // size], :, j % size] = x[sum(kv_lengths[:b]) + j]
    return *pages, table


@pytest.mark.parametrize("max_queries", [9, 200])
@settings(max_examples=25)
@given(st.data())
def test_pages_give_the_bits_of_packed_keys(max_queries, data):
    arrays = seeded_arrays(data)
    batch = draw_ragged_problem(arrays, max_sequences=4, max_queries=max_queries, max_keys=1300)
    rng, counts = arrays.rng, np.diff(batch.kv_starts)
    options = {**batch.options, "offsets": batch.starts, "return_lse": True}
    if arrays.dtype.itemsize < 8:
        options["quantize"] = pick(rng, None, None, "int16", "int8")
    if not options.get("quantize"):
        options |= pick(rng, {}, {}, {"dropout": 0.3, "seed": 1})
    *pages, table = paged(rng, batch.k, batch.v, counts, pick(rng, 1, 3, 16, 32, 100, 256))
    layouts = guarded, arrays.arrange, lambda x: guarded(x.swapaxes(1, 2)).swapaxes(1, 2)
    pages = [pick(rng, *layouts)(x) for x in pages]
    expected = fastattn.ragged_attention(batch.q, batch.k, batch.v, kv_lengths=counts, **options)
    assert_same_bits(fastattn.paged_attention(batch.q, *pages, table, counts, **options), expected)


@pytest.mark.parametrize("index_type", ["i1", "u2", ">i4", "u8"])
def test_a_decoding_step_matches_the_reference(index_type):
    rng, counts = np.random.default_rng(0), [1500, 0, 33]
    q, (k, v) = normal(rng, (3, 8, 64)), normal(rng, (2, sum(counts), 2, 64))
    *pages, table = paged(rng, k, v, counts, 16)
    arguments = q, *pages, np.asfortranarray(table.astype(index_type)), counts
    assert_close(fastattn.paged_attention(*arguments), reference.paged_attention(*arguments))
    assert_same_bits_on_any_team(lambda: fastattn.paged_attention(*arguments))


@pytest.mark.parametrize("option", [{"window": (3, 0)}, {"chunk": 4}])
def test_only_entries_that_a_query_sees_are_checked(option):
    pages, table = guarded(ones(1, 1, 4, 2)), [[-7, 0, 99], [99, 99, 99]]
    output = fastattn.paged_attention(
        ones(1, 1, 2), pages, pages, table, [8, 9], lengths=[1, 0], **option
    )
    assert output.tolist() == [[[1, 1]]]
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] .* got -7"):
        fastattn.paged_attention(
            ones(5, 1, 2), pages, pages, table, [8, 9], lengths=[5, 0], **option
        )


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"page_table": [[0, 3], [1, 0]]}, ValueError, r"page_table\[0, 1\] .* 3 pages"),
        ({"page_table": [[0, 1], [-1, 0]]}, ValueError, r"page_table\[1, 0\]"),
        ({"page_table": np.uint64([[0, 2**63], [1, 0]])}, ValueError, "page_table"),
        ({"page_table": [[0.0, 1.0], [2.0, 0.0]]}, TypeError, "page_table"),
        ({"page_table": [0, 1]}, ValueError, "page_table"),
        ({"page_table": [[0, 1]]}, ValueError, "page_table"),
        ({"kv_lengths": [9, 1]}, ValueError, "kv_lengths"),
        ({"kv_lengths": [5, -1]}, ValueError, "kv_lengths"),
        ({"kv_lengths": [5]}, ValueError, "kv_lengths"),
        ({"lengths": [2, 1]}, ValueError, "lengths"),
        ({"key_pages": ones(3, 4, 2)}, ValueError, "key_pages"),
        ({"key_pages": ones(3, 1, 4, 2).astype("i1")}, TypeError, "key_pages"),
        ({"value_pages": ones(2, 1, 4, 2)}, ValueError, "value_pages"),
        (dict.fromkeys(["key_pages", "value_pages"], ones(0, 1, 4, 2)), ValueError, "0 pages"),
        (dict.fromkeys(["key_pages", "value_pages"], ones(3, 1, 0, 2)), ValueError, "kv_lengths"),
    ],
)
def test_bad_arguments_are_refused_before_a_write(bad, error, message):
    pages, out = ones(3, 1, 4, 2), poisoned((2, 1, 2))
    good = {
        "key_pages": pages,
        "value_pages": pages,
        "page_table": [[0, 1], [2, 0]],
        "kv_lengths": [5, 1],
    }
    with pytest.raises(error, match=message):
        fastattn.paged_attention(ones(2, 1, 2), **good | bad, out=out)
    assert np.isnan(out).all()


def test_the_unused_columns_of_a_wide_table_are_not_copied():
    q, pages = ones(2000, 1, 4), ones(3, 1, 16, 4)
    table, kv_lengths = np.zeros((2000, 2000), np.int32), np.full(2000, 15 * 16)

    def peak(table):
        return peak_memory(lambda: fastattn.paged_attention(q, pages, pages, table, kv_lengths))

    assert peak(table) < 1.1 * peak(table[:, :15].copy())
