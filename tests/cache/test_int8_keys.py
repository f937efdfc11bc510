"""Keys in int8, which are stored relative to their page's first when that is more exact."""

import numpy as np
import pytest

import fastattn
from fastattn import PagedKVCache

from support import assert_same_bits_on_any_team, normal, relative_error

pytestmark = pytest.mark.usefixtures("isa")
TOKENS = 700


def problem(dim=128):
    return normal(np.random.default_rng(0), (3, TOKENS, 2, dim))


def attended(q, k, v, dtype="int8", page_size=32, **options):
    cache = PagedKVCache(2, k.shape[2], dtype=dtype, page_size=page_size)
    cache.append([0], k, v, lengths=[len(k)])
    return cache.attend([0], q, lengths=[len(q)], **options)


def error(q, k, v, **options):
    return relative_error(attended(q, k, v, **options), attended(q, k, v, "float32", **options))


@pytest.mark.parametrize("queries", [1, 2, 7, 200])
@pytest.mark.parametrize(("dim", "first", "turned"), [(128, 0, 0), (128, 31, 1), (45, 3, 0)])
def test_a_key_bias_does_not_use_up_the_levels(queries, dim, first, turned):
    q, k, v = problem(dim)
    k[..., first::32] += 300
    if turned:
        k = fastattn.rope(k, np.arange(TOKENS), theta=1e6)
    assert error(q[:queries], k, v) < 0.02


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("odd", [1e30, 1e3, np.inf, np.nan])
def test_a_hidden_first_key_does_not_spoil_its_page(queries, odd):
    q, k, v = (x[:30] for x in problem())
    k[0, :, ::3] = odd
    assert error(q[:queries], k, v, window=(8, 0)) < 0.02


def test_a_feature_that_would_overflow_is_refused():
    zeros, v = np.zeros((1, 2, 4), np.float32), np.float32([[[-7e37, 1e37, 7e37, 0]] * 2])
    assert abs(attended(zeros, v, v) - v).max() < 14e37 / 500
    with pytest.raises(ValueError, match="v must be under 1e"):
        attended(zeros, zeros, 4 * v)


@pytest.mark.parametrize("page_size", [1, 5, 100])
def test_bits_do_not_depend_on_the_thread_count(page_size):
    q, k, v = problem()
    assert_same_bits_on_any_team(lambda: attended(q[:3], k + 300, v, page_size=page_size))
