"""The kernels around a decoder's attention: rope and RMSNorm."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import nn, reference

from support import (
    Arrays,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    normal,
    poisoned,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")
X = normal(np.random.default_rng(0), (3, 2, 8))


@given(
    st.data(), st.integers(0, 20), st.integers(0, 3), sizes(0, 130), st.booleans(), st.booleans()
)
def test_rope_matches_reference(data, tokens, heads, dim, interleaved, partial):
    arrays, options = Arrays(data), {"interleaved": interleaved, "theta": 5e5}
    if partial or dim % 2:
        options["frequencies"] = arrays.rng.uniform(-2, 2, arrays.rng.integers(dim // 2 + 1))
    x, positions = arrays.input(tokens, heads, dim), arrays.rng.integers(-9, 2_000_000, tokens)
    out, _ = arrays.output(x.shape)
    assert fastattn.rope(x, positions, out=out, **options) is out
    assert_close(out, reference.rope(*widen(x), positions, **options))
    copy = x.astype(out.dtype)
    assert_same_bits(fastattn.rope(copy, positions, out=copy, **options), out)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, -2, 1, -4, 5]), (True, [-2, 1, -3, -4, 5])]
)
def test_rope_pairs(interleaved, expected):
    x, quarter_and_half = np.float32([[[1, 2, 3, 4, 5]]]), [np.pi / 2, np.pi]
    y = fastattn.rope(x, [1], frequencies=quarter_and_half, interleaved=interleaved)
    assert_close(y[0, 0], np.array(expected))


def test_rope_at_position_0_changes_nothing():
    assert_same_bits(fastattn.rope(X, [0, 0, 0]), X)


def test_rope_keeps_lengths_at_any_position():
    y = fastattn.rope(X, [2**40, 2**63 - 1, -(2**63)])
    assert_close(np.linalg.norm(y, axis=-1), np.linalg.norm(X, axis=-1))


def test_rope_has_the_same_bits_for_any_thread_count():
    x = normal(np.random.default_rng(0), (500, 4, 64))
    assert_same_bits_on_any_team(lambda: fastattn.rope(x, np.arange(500)))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", X[0], ValueError),
        ("x", X[..., :7], ValueError),
        ("positions", [0, 1], ValueError),
        ("positions", [0.0, 1.0, 2.0], TypeError),
        ("theta", 0, ValueError),
        ("frequencies", np.ones(5), ValueError),
        ("frequencies", [1.0, np.nan], ValueError),
        ("frequencies", 1.0, ValueError),
    ],
)
def test_rope_refuses(name, value, error):
    out = poisoned(X.shape)
    with pytest.raises(error, match=f"^{name} must"):
        fastattn.rope(**{"x": X, "positions": [0, 1, 2], name: value}, out=out)
    assert np.isnan(out).all()


@given(st.data(), st.sampled_from([(), (0,), (37,), (2, 3)]), sizes(1, 200))
def test_rms_norm(data, rows, size):
    arrays, norm = Arrays(data), nn.RMSNorm(size, eps=0.01)
    x, weight = arrays.arrange(arrays.rng.normal(3, 1, (*rows, size))), normal(arrays.rng, size)
    norm.load_state_dict({"weight": weight}, source="torch")
    (wide,) = widen(x)
    assert_close(norm(x), wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 0.01) * weight)
    assert_same_bits(pickle.loads(pickle.dumps(norm))(x), norm(x))
    assert list(norm.state_dict()) == ["gamma"]
