"""How large calls are cut: into enough tasks for many cores, with the right results."""

from functools import partial

import numpy as np
import pytest

import fastattn
from fastattn import _kernels, nn, reference
from fastattn.layers import Linear

from support import assert_close, assert_same_bits, assert_same_bits_on_any_team, normal, widen

CORES = 64


def zeros(*shape):
    return np.broadcast_to(np.zeros(shape[-1], np.float32), shape)


def forward(q, k, **options):
    return partial(fastattn.attention, zeros(*q), zeros(*k), zeros(*k), **options)


def backward(q, k):
    operands = zeros(*q), zeros(*k), zeros(*k)
    return partial(fastattn.attention_backward, zeros(*q), *operands, zeros(*q), zeros(*q[:-1]))


def band(rows, heads):
    keys = zeros(rows + 18, heads, 16)
    return partial(fastattn.restricted_attention, zeros(rows, heads, 23), keys, keys)


def softmax(lengths, *columns):
    x = np.zeros((sum(lengths), *columns), np.float32)
    return partial(fastattn.sequence_softmax, x, lengths=lengths)


LARGE_CALLS = {
    "one query, many heads": lambda: forward((71, 1, 8), (1, 65536, 8)),
    "one query, one head": lambda: forward((1, 1, 8), (1, 65536, 8)),
    "a few bundles": lambda: forward((2, 200, 8), (2, 16384, 8)),
    "leading axes": lambda: forward((3000, 1, 4, 16, 32), (3000, 1, 4, 16, 32)),
    "backward, one head": lambda: backward((1, 8192, 1), (1, 8192, 1)),
    "backward, a few heads": lambda: backward((8, 4096, 1), (8, 4096, 1)),
    "backward, few queries": lambda: backward((1, 16, 8), (1, 65536, 8)),
    "backward, few keys": lambda: backward((1, 65536, 8), (1, 16, 8)),
    "backward, leading axes": lambda: backward((100, 1, 1, 16, 8), (100, 1, 1, 16, 8)),
    "band": lambda: band(1500, 8),
    "many sequences": lambda: softmax([100] * 5000),
    "one sequence": lambda: softmax([500_000]),
    "one wide sequence": lambda: softmax([20], 65536),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_large_call_has_a_task_for_every_core(name, set_threads):
    set_threads(CORES)
    counts = _kernels.count_tasks(LARGE_CALLS[name]())
    checks_first = name.startswith(("backward", "many")) and len(counts) > 1  # lse, or lengths
    assert counts[checks_first] >= CORES


def test_each_step_of_a_layer_has_a_task_for_every_core(set_threads):
    layer = nn.TransformerEncoderLayer(384, 1536, 12)
    layer(zeros(1, 1, 384))  # packs the weights
    set_threads(CORES)
    assert min(_kernels.count_tasks(partial(layer, zeros(1024, 384), lengths=[32] * 32))) >= CORES


def test_a_short_text_has_a_task_for_every_core(set_threads):
    set_threads(16)
    assert _kernels.count_tasks(forward((12, 128, 64), (12, 128, 64)))[0] % 16 == 0
    layer = nn.Linear(1536, 64)
    layer(zeros(1, 1536))  # packs the weights
    assert _kernels.count_tasks(partial(layer, zeros(96, 1536)))[0] >= 16


def test_the_log_times_each_task_of_the_team_that_would_have_run(set_threads):
    set_threads(8)
    (team, marks), (_, end) = _kernels.time_tasks(softmax([1000] * 1000))
    assert team == (8 if fastattn.info()["openmp"] else 1)
    assert _kernels.last_team_size() == 1
    assert len(marks) > 8
    assert (np.diff([0, *marks, *end]) > 0).all()


def assert_same_bits_on_large_teams(call, set_threads):
    set_threads(1)
    serial = call()
    for threads in (2, 5, 16):
        set_threads(threads)
        assert_same_bits(call(), serial)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("quantize", [None, "int16"])
@pytest.mark.parametrize("length", [128, 131, 700])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (70, 3)}, "mask", "huge"])
def test_slices_and_hands_change_no_bit(length, options, quantize, set_threads):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (3, length, 64)) for _ in range(3))
    if options == "mask":  # only some panels meet the NaN, and so are repaired
        options = {"mask": np.tri(length, k=-20, dtype=bool).T & (np.arange(length) != 60)}
        v[:, 60] = np.nan
    elif options == "huge":  # only some overflow
        options, v = {"causal": True}, v * np.float32(1e-37)
        v[:, 100:] = 3e38
    call = partial(fastattn.attention, q, k, v, quantize=quantize, **options)
    assert_same_bits_on_large_teams(call, set_threads)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("quantize", [None, "int16", "int8"])
@pytest.mark.parametrize("rows", [7, 17, 96, 250])
def test_smaller_blocks_of_rows_change_no_bit(rows, quantize, set_threads):
    rng = np.random.default_rng(0)
    x, layer = normal(rng, (rows, 600)), Linear(normal(rng, (150, 600)), None, quantize=quantize)
    x[::5, 3] = 500  # int8 gives such rows a second pass
    assert_same_bits_on_large_teams(lambda: layer(x).copy(), set_threads)


@pytest.mark.parametrize("place", [1, 2047, 2048, 2049, 4096, 99_999])
def test_every_offset_is_copied_and_checked(place):
    x, offsets = np.ones(100_000, np.float32), np.arange(100_001)
    assert_same_bits(fastattn.sequence_sum(x, offsets=offsets), x)
    offsets[place] += 2
    with pytest.raises(ValueError, match=f"must never fall.* at index {place + 1}$"):
        fastattn.sequence_sum(x, offsets=offsets)


@pytest.mark.parametrize("place", [0, 1, 2, 3, 50_000, 100_002])
def test_every_index_is_checked(place):
    x, index = np.ones(100_003, np.float32), np.zeros(100_003, np.int64)
    index[place] = 5
    assert fastattn.sequence_sum(x, index=index).tolist() == [100_002, 0, 0, 0, 0, 1]
    index[place] = -1
    with pytest.raises(ValueError, match=f"must not be negative, got -1 at row {place}$"):
        fastattn.sequence_sum(x, index=index)


CUT_SHAPES = [
    ((5, 20, 7), (1, 4200, 7), {}),
    ((2, 150, 7), (2, 2100, 7), {"causal": True, "q_offset": "end"}),
    ((4, 3, 7), (2, 5000, 7), {"window": (2500, 0), "q_offset": 3000}),
    ((2, 2, 9, 7), (2, 1, 3100, 7), {"kv_lengths": [3100, 2100]}),
    ((2, 2100, 7), (1, 30, 7), {}),
    ((2, 1, 2200, 7), (2, 1, 140, 7), {"kv_lengths": [0, 130]}),
    ((1, 300, 3), (1, 4500, 3), {"softcap": 2.0}),
    ((1, 4500, 3), (1, 1030, 3), {"causal": True, "q_offset": 0}),
]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("q_shape", "k_shape", "options"), CUT_SHAPES)
def test_cut_heads_agree_with_the_reference(q_shape, k_shape, options):
    rng = np.random.default_rng(0)
    grad, q, k, v = (normal(rng, shape) for shape in (q_shape, q_shape, k_shape, k_shape))

    def both_passes():
        saved = fastattn.attention(q, k, v, return_lse=True, **options)
        return saved[0], *fastattn.attention_backward(grad, q, k, v, *saved, **options)

    saved = reference.attention(*widen(q, k, v), return_lse=True, **options)
    gradients = reference.attention_backward(*widen(grad, q, k, v), **options)
    for got, expected in zip(both_passes(), (saved[0], *gradients), strict=True):
        assert_close(got, expected)
    assert_same_bits_on_any_team(both_passes)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("q_shape", "k_shape", "options"), CUT_SHAPES[:5])
def test_cut_heads_find_the_totals_that_a_large_lse_has_lost(q_shape, k_shape, options):
    rng = np.random.default_rng(0)
    grad, q, k, v = (rng.standard_normal(shape) for shape in (q_shape, q_shape, k_shape, k_shape))
    shift = np.where(rng.random((*q_shape[:-1], 1)) < 0.1, 100.0, 0)  # changes no weight
    saved = fastattn.attention(q, k, v, bias=shift, return_lse=True, **options)
    gradients = fastattn.attention_backward(grad, q, k, v, *saved, bias=shift, **options)
    exact = reference.attention_backward(grad, q, k, v, **options)
    for got, expected in zip(gradients, exact, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("batch", [(3, 2), (2, 1, 3), (0, 2), (2, 0)])
def test_leading_axes_give_the_bits_of_one(batch):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (*batch[::-1], 2, 9, 5)) for _ in range(3))
    axes = [*reversed(range(len(batch))), -3, -2, -1]
    q, k, v = (x.transpose(axes) for x in (q, k, v))
    mask = rng.random((batch[0], *[1] * len(batch), 9, 9)) < 0.7

    def flat(x):
        return np.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(np.prod(batch), *x.shape[-3:])

    expected = fastattn.attention(flat(q), flat(k), flat(v), mask=flat(mask))
    assert_same_bits(flat(fastattn.attention(q, k, v, mask=mask)), expected)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("columns", [2048, 2049, 3100])
def test_strips_of_columns_agree_with_the_reference(columns):
    rng, split = np.random.default_rng(0), {"lengths": [3, 0, 600, 1]}
    x, grad = normal(rng, (604, columns)), normal(rng, (604, columns))
    y = fastattn.sequence_softmax(x, **split)
    assert_close(y, reference.sequence_softmax(*widen(x), **split))
    assert_close(fastattn.sequence_sum(x, **split), reference.sequence_sum(*widen(x), **split))
    dx = fastattn.sequence_softmax_backward(grad, y, **split)
    assert_close(dx, reference.sequence_softmax_backward(*widen(grad, y), **split))
