"""How fused attention grows with length: no memory beyond the output, linear time in a window."""

from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.limits import fma_peak
from benches.memory import STATUS, in_fresh_process, resident_bytes
from benches.spec import Benchmark, Case, Gauge, Peer, Row, Target, gaussian

TOKENS, DIM = 32_768, 64
HEADS, REACH, PIECE = 4, 64, 2048  # of the windowed rows


def first_call_megabytes(options: dict[str, Any], threads: int) -> float:
    """Scratch, stacks and code pages all count, since nothing has run before."""
    fastattn.set_num_threads(threads)
    q, k, v, out = gaussian(*[(1, 1, TOKENS, DIM)] * 4)
    before = resident_bytes("VmRSS")
    fastattn.attention(q, k, v, causal=True, out=out, **options)
    return (resident_bytes("VmHWM") - before) / threads / 1e6


def windowed(length: int) -> Case:
    """The yardstick is the same tokens as a batch of short entries: linear time is a ratio of 1."""
    arrays = gaussian(*[(1, HEADS, length, DIM)] * 4)
    pieces = [x.reshape(-1, HEADS, PIECE, DIM) for x in arrays]
    whole, in_pieces = (
        partial(fastattn.attention, q, k, v, window=(REACH, REACH), out=out)
        for q, k, v, out in (arrays, pieces)
    )
    position = np.arange(length)
    pairs = np.minimum(position, REACH).sum() * 2 + length
    yardstick = Peer(f"{length // PIECE} x {PIECE:,} tokens", lambda _: in_pieces, unpack=None)
    return Case(whole, [yardstick], fma_peak(float(4 * HEADS * DIM * pairs)))


ROWS: list[Benchmark] = [
    Row(f"window-{n}", "time per token as at 2,048 tokens", partial(windowed, n), Target(0.85))
    for n in (4096, 8192, 16_384, TOKENS)
]
if STATUS.exists():
    about = f"peak memory beyond the output at {TOKENS:,} tokens"
    every_option = {
        "alibi_slopes": [0.1],
        "relative_bias": np.ones((1, 257)),
        "sinks": [0.0],
        "chunk": (512, 8),
    }
    for name, options in ("memory", {}), ("memory-options", every_option):
        read = partial(in_fresh_process, partial(first_call_megabytes, options))
        ROWS.append(Gauge(name, about, read, "MB a thread", ceiling=4))
