"""Relative keys and queries, across the edges of tiles. The property tests mix them with others."""

import numpy as np
import pytest

import fastattn
from fastattn import reference

from attention_cases import RELATIVE_TABLES, Problem, column, ones, operands
from support import BOUNDS, assert_close, assert_same_bits, guarded, normal, relative_error

pytestmark = pytest.mark.usefixtures("isa")
each_table = pytest.mark.parametrize("name", RELATIVE_TABLES)


def problem(queries, keys, radius, group=1, dim=64, dtype=np.float32):
    rng = np.random.default_rng(0)
    q = normal(rng, (2 * group, queries, dim), dtype)
    k, v = normal(rng, (2, 2, keys, dim), dtype)
    shape = 2 * group, 2 * radius + 1, dim
    tables = {name: guarded(normal(rng, shape, dtype) / 4) for name in RELATIVE_TABLES}
    return Problem(q, k, v, {"scale": None, "q_offset": (keys - queries) // 2, **tables})


@each_table
def test_a_table_is_indexed_by_key_minus_query_and_clipped(name):
    table = {name: column(np.log([1, 2, 3]))}
    weights = fastattn.attention_weights(ones(1, 1, 1), ones(1, 5, 1), q_offset=2, **table)
    assert_close(weights[0], np.array([[1, 1, 2, 3, 3]]) / 10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("radius", [0, 15, 64, 300])
@pytest.mark.parametrize(
    ("queries", "keys", "group"),
    [(1, 300, 1), (1, 129, 12), (3, 130, 35), (17, 127, 1), (33, 257, 3), (161, 290, 2)],
)
def test_across_the_edges_of_tiles(queries, keys, group, radius, dtype):
    case = problem(queries, keys, radius, group, 19, dtype)
    case.check(*case.run())


@pytest.mark.parametrize("quantize", BOUNDS)
@pytest.mark.parametrize(("radius", "group"), [(8, 1), (70, 3), (400, 1)])
def test_in_integers(quantize, radius, group):
    case = problem(150, 300, radius, group)
    assert relative_error(case.run(quantize=quantize)[0], case.exact()[0]) <= BOUNDS[quantize]


@pytest.mark.parametrize("quantize", [None, *BOUNDS])
@pytest.mark.parametrize("queries", [1, 203])
def test_the_distances_of_hidden_pairs_may_hold_nan(quantize, queries):
    case = problem(queries, 203, 40)
    clean = case.run(causal=True, quantize=quantize)
    for name in RELATIVE_TABLES:
        case.options[name][:, 41:] = np.nan
    assert_same_bits(case.run(causal=True, quantize=quantize), clean)


def test_decoding_from_a_cache_of_bytes():
    case, cache = problem(1, 150, 20), fastattn.PagedKVCache(2, 64, dtype="int8")
    q, k, v = (x.swapaxes(0, 1) for x in (case.q, case.k + 5, case.v))
    cache.append([0], k, v, lengths=[150])
    tables = {name: case.options[name] for name in RELATIVE_TABLES}
    exact = reference.ragged_attention(q, k, v, lengths=[1], kv_lengths=[150], **tables)
    assert relative_error(cache.attend([0], q, **tables), exact) <= BOUNDS["int8"]


@each_table
@pytest.mark.parametrize("shape", [(4, 6, 9), (4, 0, 9), (2, 5, 9), (4, 5, 8), (5, 9)])
def test_wrong_shapes(name, shape):
    with pytest.raises(ValueError, match=f"{name} must"):
        fastattn.attention(*operands(), q_offset=0, **{name: ones(*shape)})


@each_table
def test_unequal_lengths_need_an_offset(name):
    with pytest.raises(ValueError, match="q_offset must be given"):
        fastattn.attention(*operands(), **{name: ones(1, 3, 9)})


@each_table
def test_the_backward_pass_refuses(name):
    x = ones(1, 3, 2)
    with pytest.raises(ValueError, match=f"{name} must be None"):
        fastattn.attention_backward(x, x, x, x, x, x[..., 0], **{name: x})
