"""A long life of mixed calls, threads and forks changes neither the results nor the memory held."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fastattn
from fastattn import nn

from support import normal, results

CALLS, ROUNDS, THREADS = 100_000, 10, 4
WARM_ROUNDS = 3  # in which the allocator's arenas and the recycled blocks reach their size
MOST_GROWTH = 4 << 20  # 60 bytes a call
STATM = Path("/proc/self/statm")


def decode(q, k, v):
    cache = fastattn.KVCache(1, 2, 16)
    cache.append(k, v)
    return fastattn.attention(q[:, :, -1:], cache.keys, cache.values)


def mixed_calls(rng, restricted, layers):
    encoder = nn.TransformerEncoderLayer(32, 64, 2)
    calls = []
    for rows in [*range(2, 60, 2), 131, 300]:
        dtype = [np.float32, np.float64, np.float16][rows % 3]
        cut = {"lengths": [rows // 3, 0, rows - rows // 3]}
        x, dense = normal(rng, (rows, 32)), normal(rng, (3, 1, 2, rows, 16), dtype)
        ragged = normal(rng, (3, rows, 2, 16), dtype)
        saved = fastattn.attention(*dense, return_lse=True)
        calls += [
            partial(fastattn.attention, *dense, causal=True, dropout=0.1, seed=rows),
            partial(fastattn.attention_backward, dense[0], *dense, *saved),
            partial(fastattn.ragged_attention, *ragged, window=(5, 5), **cut),
            partial(fastattn.sequence_softmax, x.astype(dtype), **cut),
            partial(fastattn.sequence_pad, x, **cut),
            partial(decode, *dense),
            partial(restricted, normal(rng, (rows, 28), dtype)),
            partial(encoder, x, **cut),
            *(partial(layer, x) for layer in layers),
        ]
    return calls


def team_calls(rng, restricted, layers):
    """Calls just large enough for the team, through each family's loops."""
    x, ragged = normal(rng, (1700, 32)), normal(rng, (3, 300, 2, 16))
    frames, scores = normal(rng, (2200, 28)), normal(rng, (3200, 32))
    return [
        partial(fastattn.ragged_attention, *ragged, lengths=[100, 0, 200]),
        partial(fastattn.sequence_softmax, x.reshape(-1), lengths=[9000, 0, *[8] * 5675]),
        partial(
            fastattn.attention_padding_mask,
            np.tile(scores, (2, 1)),
            offsets=[0, 3200, 6400],
            source_offsets=[0, 32, 41],
            mask_value=-9,
        ),
        partial(restricted, frames),
        partial(restricted.backward, restricted(frames), frames),
        *(partial(layer, x) for layer in layers),
    ]


def bits(value):
    return b"".join(bits(x) if isinstance(x, tuple) else x.tobytes() for x in results(value))


def count_wrong(calls, expected, count, seed):
    order = np.random.default_rng(seed).integers(len(calls), size=count)
    return sum(bits(calls[i]()) != expected[i] for i in order)


def status_of_child(work):
    pid = os.fork()
    if pid == 0:
        status = 2
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)  # ends a deadlock
            status = int(work() > 0)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.skipif(not STATM.exists(), reason="needs /proc")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_same_bits_and_flat_memory(set_threads):
    set_threads(1)
    layers = [nn.Linear(32, 40), nn.LayerNorm(32), nn.FeedForward(32, 64)]
    parts = np.random.default_rng(0), fastattn.RestrictedAttention(2, 3, 4, 2, 1), layers
    large = team_calls(*parts)
    calls = mixed_calls(*parts) + 4 * large
    work = partial(count_wrong, calls, [bits(call()) for call in calls])
    for call in large:
        set_threads(2)  # ends any rest that a busy host has caused
        call()
        assert fastattn._kernels.last_team_size() == 1 + fastattn.info()["openmp"]
    resident = []
    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(ROUNDS):
            share = CALLS // (ROUNDS * THREADS)
            running = [pool.submit(work, share, (turn, thread)) for thread in range(THREADS)]
            assert status_of_child(partial(work, 300, turn)) == 0  # while the threads are calling
            assert [future.result() for future in running] == [0] * THREADS
            resident.append(int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
    assert resident[-1] - max(resident[:WARM_ROUNDS]) < MOST_GROWTH, resident
