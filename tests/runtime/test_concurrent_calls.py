"""Each piece of state that calls share, used by several threads at once.

`make test-release` also runs these on a Python with no GIL, where the threads really overlap.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np

import fastattn
from fastattn import _kernels, layers, nn

from support import assert_same_bits, normal

THREADS = 4


def together(work, turns):
    """Call work(thread, turn) in every thread. Any GIL changes hands as often as it can."""
    start, interval = Barrier(THREADS), sys.getswitchinterval()

    def run(thread):
        start.wait()
        return [work(thread, turn) for turn in range(turns)]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_the_pool_never_lends_a_block_twice():
    def borrow(thread, turn):
        blocks = [_kernels.temporary((50 + turn * n % 97,), np.dtype("i4")) for n in range(12)]
        for block in blocks:
            block.fill(thread)
        assert all(block[0] == block[-1] == thread for block in blocks)

    together(borrow, 1500)


def test_the_thread_count_may_change_under_a_call(rng, set_threads):
    band, encoder = (
        fastattn.RestrictedAttention(2, 3, 4, 2, 1),
        nn.TransformerEncoderLayer(64, 64, 2),
    )
    x, frames, (q, k) = (
        normal(rng, (1, 90, 64)),
        normal(rng, (8, 150, 28)),
        normal(rng, (2, 2, 700, 8)),
    )
    convolution = nn.Conv1d(64, 130, 3, quantize="int8")
    calls = [
        lambda: fastattn.attention(q[:, :2], k, k),
        lambda: fastattn.attention_backward(
            q, q, k, k, *fastattn.attention(q, k, k, return_lse=True)
        ),
        lambda: fastattn.sequence_softmax(q.ravel(), index=np.arange(q.size) % 77),
        lambda: band.backward(band(frames), frames),
        lambda: encoder(x)[0],
        lambda: convolution(x),
    ]
    expected = [call() for call in calls]

    def call(thread, turn):
        set_threads(1 + (thread + turn) % 3)
        assert_same_bits(calls[turn % len(calls)](), expected[turn % len(calls)])

    together(call, 30)


def test_first_calls_agree_on_a_layers_initial_weights(rng):
    made, x = [nn.Linear(8, 8) for _ in range(100)], normal(rng, (2, 8))
    first, *others = together(lambda _, turn: made[turn](x), len(made))
    for results in others:
        assert_same_bits(tuple(results), tuple(first))


def test_tables_and_plans_that_are_made_on_demand(rng):
    x, attention = normal(rng, (300, 2, 8)), nn.MultiHeadAttention(16, 2)

    def results(rope, length):
        rope(turned := x[:length].copy(), _kernels.Split("lengths", np.array([length]), True))
        tokens = x[None, : length % 40 + 1].reshape(1, -1, 16)
        return (
            turned,
            fastattn.rope(x[:3], [1, 2, 3], theta=length + 1.0),
            attention(tokens, tokens)[0],
        )

    shared, lengths = layers.Rope(frequencies := layers.Rope.frequencies(8, 100)), range(1, 300, 5)
    expected = [results(layers.Rope(frequencies), length) for length in lengths]

    def call(thread, turn):
        assert_same_bits(results(shared, lengths[turn - thread]), expected[turn - thread])

    together(call, len(lengths))


def test_guards_are_made_and_held_by_many_threads():
    shared, row = fastattn.PagedKVCache(1, 4, page_size=2), np.ones((1, 1, 4), "f")

    def append(thread, turn):
        fastattn.KVCache(1, 1, 4).append(row[None], row[None])
        shared.append(["all", thread], *[np.concatenate([row, row * thread])] * 2)
        assert np.allclose(shared.attend([thread], row), thread)

    together(append, 100)
    assert shared.length("all") == THREADS * 100
