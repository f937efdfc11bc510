"""Paddle-Lite's padding mask. The peers are given the boolean mask ready-made."""

from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.limits import copy_of
from benches.peers import load
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian, offsets_of

SOURCES, HEADS, LENGTH = 32, 8, 128
MASK_VALUE = -9e7


def with_numpy(scores: Array, hidden: Array) -> Call:
    return partial(np.where, hidden, np.float32(MASK_VALUE), scores)


def with_torch(scores: Array, hidden: Array) -> Call:
    torch = load("torch")
    x, mask = torch.from_numpy(scores), torch.from_numpy(hidden)
    out = torch.empty_like(x)
    return lambda: out.copy_(x).masked_fill_(mask, MASK_VALUE)


def problem(sources: int, length: int) -> tuple[Array, Array, dict[str, Any]]:
    """Scores as (heads, sources, length, length), which of them are hidden, and our options."""
    lengths = np.random.default_rng(0).integers(1, length + 1, sources)
    (grouped,) = gaussian((HEADS, sources, length, length))
    options = {
        "offsets": np.arange(HEADS * sources + 1) * length,
        "source_offsets": offsets_of(lengths),
        "mask_value": MASK_VALUE,
    }
    return grouped, np.arange(length) >= lengths[:, None, None], options


def build() -> Case:
    grouped, hidden, options = problem(SOURCES, LENGTH)
    scores = grouped.reshape(-1, LENGTH)
    out = np.empty_like(scores)

    def ours() -> Any:
        return fastattn.attention_padding_mask(scores, **options, out=out)[0]

    def as_rows(masked: object) -> Array:
        return np.asarray(masked).reshape(scores.shape)

    peers = [
        Peer("NumPy", lambda _: with_numpy(grouped, hidden), unpack=as_rows),
        Peer("PyTorch", lambda _: with_torch(grouped, hidden), ["torch"], unpack=as_rows),
    ]
    read = grouped[~np.broadcast_to(hidden, grouped.shape)]  # a hidden score is only written
    return Case(ours, peers, copy_of(read, out))


ROWS = [
    Row("padding-mask", f"{SOURCES} sources, {HEADS} heads, {LENGTH} x {LENGTH}", build, Target(3))
]
