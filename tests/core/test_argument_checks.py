"""Each kind of argument is checked alike by every function that takes it."""

import warnings

import numpy as np
import pytest

import fastattn
from fastattn import reference

DENSE = np.ones((1, 2, 3, 4), np.float32)
RAGGED = DENSE[0]
QUERIES, KEYS, SCALES = np.ones((4, 5)), np.ones((6, 2)), np.ones((4, 3))
ROWS = np.ones((4, 2))


def band_backward(**options):
    out = np.zeros_like(QUERIES), np.zeros_like(KEYS), np.zeros_like(KEYS)
    fastattn.restricted_attention_backward(ROWS, QUERIES, KEYS, KEYS, SCALES, out=out, **options)


FLAGS = [
    ("causal", lambda **x: fastattn.attention(DENSE, DENSE, DENSE, **x)),
    ("return_lse", lambda **x: fastattn.attention(DENSE, DENSE, DENSE, **x)),
    ("return_lse", lambda **x: fastattn.ragged_attention(RAGGED, RAGGED, RAGGED, lengths=[2], **x)),
    ("output_context", lambda **x: fastattn.restricted_attention(QUERIES, KEYS, KEYS, **x)),
    ("output_context", lambda **x: fastattn.RestrictedAttention(1, 1, 1, 1, 1, **x)),
    ("accumulate", lambda **x: fastattn.apply_scales_to_output(KEYS, SCALES, out=0 * ROWS, **x)),
    ("accumulate", lambda **x: fastattn.apply_scales_to_input(ROWS, SCALES, 1, out=0 * KEYS, **x)),
    ("accumulate", lambda **x: fastattn.restricted_attention(QUERIES, KEYS, KEYS, out=-ROWS, **x)),
    ("accumulate", band_backward),
]


@pytest.mark.parametrize(("name", "call"), FLAGS)
def test_a_flag_is_true_or_false(name, call):
    for value in True, False, np.True_, 0, 1.0, np.array(True):
        call(**{name: value})
    for value in [np.array([True, False]), *(["top_left", 2, None] if name == "causal" else [])]:
        with pytest.raises(TypeError, match=f"^{name} must be True or False, got"):
            call(**{name: value})


def test_other_flags_go_by_their_truth():
    once = fastattn.apply_scales_to_output(KEYS, SCALES)
    out = np.full_like(once, np.nan)
    for turn in range(3):
        fastattn.apply_scales_to_output(KEYS, SCALES, out=out, accumulate=turn)
    assert np.array_equal(out, 3 * once)


@pytest.mark.parametrize(
    "call",
    [
        lambda seed: fastattn.attention(DENSE, DENSE, DENSE, dropout=0.5, seed=seed),
        lambda seed: fastattn.init_projections(2, 2, seed=seed),
    ],
)
def test_a_seed_is_any_unsigned_64_bit_integer(call):
    for seed in 0, 2**63, np.uint64(2**64 - 1):
        call(seed)
    for seed, error in (-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError):
        with pytest.raises(error, match=r"^seed must be"):
            call(seed)


@pytest.mark.parametrize(
    "call",
    [
        lambda **x: fastattn.attention_backward(*[DENSE] * 5, DENSE[..., 0], **x),
        lambda **x: fastattn.multi_head_attention_backward(*[RAGGED] * 4, **x),
    ],
)
@pytest.mark.parametrize(("dropout", "name"), [(0.5, "seed"), (2.0, "dropout")])
def test_a_backward_pass_without_a_seed_names_the_fault(call, dropout, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        call(dropout=dropout)


@pytest.mark.parametrize("count", [np.array([1, 2]), np.array(1.5)])
def test_an_array_is_no_thread_count(count):
    with pytest.raises(TypeError, match=r"^n must be an integer"):
        fastattn.set_num_threads(count)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("q", lambda x: fastattn.attention(x, DENSE, DENSE)),
        ("bias", lambda x: fastattn.attention(DENSE, DENSE, DENSE, bias=x)),
        ("q", lambda x: fastattn.ragged_attention(x, RAGGED, RAGGED, lengths=[2])),
        ("queries", lambda x: fastattn.multi_head_attention(x, RAGGED, RAGGED)),
        ("a", lambda x: fastattn.attention_dot_products(x, KEYS, 3)),
        ("x", fastattn.RestrictedAttention(1, 1, 1, 1, 1)),
        ("x", lambda x: fastattn.sequence_softmax(x, lengths=[1])),
        ("x", lambda x: fastattn.sequence_pad(x, lengths=[1])),
        ("padded", lambda x: fastattn.sequence_unpad(x, [1])),
        ("k", lambda x: fastattn.KVCache(1, 2, 4).append(x, DENSE)),
    ],
)
def test_a_wrong_rank_is_told_the_axes_and_its_shape(name, call):
    with pytest.raises(ValueError, match=rf"^{name} must be \(.+, got shape \(\)"):
        call(np.ones(()))


def test_projected_results_overflow_16_bits_without_a_warning():
    x = np.full((1, 2, 2), 6e4, np.float16)
    projections = [(10 * np.eye(2), np.zeros(2))] * 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output = fastattn.multi_head_attention(x, x, x, projections=projections)
        _, _, dv, _ = fastattn.multi_head_attention_backward(x, x, x, x, projections=projections)
    assert np.isposinf(output).all()
    assert np.isposinf(dv).all()


def test_the_default_scale_allows_keys_without_columns():
    operands = SCALES, KEYS[:, :0], KEYS
    output, weights = fastattn.restricted_attention(*operands)
    np.testing.assert_allclose(output, reference.restricted_attention(*operands)[0])
    gradients = fastattn.restricted_attention_backward(ROWS, *operands, weights)
    expected = reference.restricted_attention_backward(ROWS, *operands, weights)
    for gradient, twin in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, twin, atol=1e-12)
