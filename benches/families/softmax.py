"""Sequence softmax over short, mixed and skewed lengths."""

from functools import partial

import numpy as np

import fastattn
from benches.limits import dense_softmax
from benches.peers import load
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian, offsets_of


def with_numpy(x: Array, lengths: Array) -> Call:
    starts, out = offsets_of(lengths)[:-1], np.empty_like(x)

    def call() -> Array:
        np.subtract(x, np.maximum.reduceat(x, starts).repeat(lengths), out=out)
        np.exp(out, out=out)
        np.divide(out, np.add.reduceat(out, starts).repeat(lengths), out=out)
        return out

    return call


def with_torch(scores: Array, lengths: Array) -> Call:
    torch = load("torch")
    x, offsets = torch.from_numpy(scores), torch.from_numpy(offsets_of(lengths))
    owners = torch.repeat_interleave(torch.from_numpy(lengths)).int()
    out, spread = torch.empty_like(x), torch.empty_like(x)

    def reduced(values: object, how: str) -> object:
        per_sequence = torch.segment_reduce(values, how, offsets=offsets, unsafe=True)
        return torch.index_select(per_sequence, 0, owners, out=spread)

    def call() -> object:
        torch.sub(x, reduced(x, "max"), out=out).exp_()
        return out.div_(reduced(out, "sum"))

    return call


def build(sequences: int, longest: int, giant: int | None = None) -> Case:
    lengths = np.random.default_rng(0).integers(1, longest + 1, sequences)
    if giant:
        lengths = np.insert(lengths, sequences // 2, giant)
    offsets = offsets_of(lengths)
    (x,) = gaussian((offsets[-1],))
    out = np.empty_like(x)
    return Case(
        ours=lambda: fastattn.sequence_softmax(x, offsets=offsets, out=out),
        peers=[
            Peer("NumPy", lambda _: with_numpy(x, lengths)),
            Peer("PyTorch", lambda _: with_torch(x, lengths), ["torch"]),
        ],
        limit=dense_softmax(x.size),
    )


ROWS = [
    Row("softmax-short", "60,000 sequences of 1 to 32", partial(build, 60_000, 32), Target(5)),
    Row("softmax-mixed", "4,000 sequences of 1 to 512", partial(build, 4_000, 512), Target(5)),
    Row(
        "softmax-skewed",
        "10,000 sequences of 1 to 32, and one of 1,000,000",
        partial(build, 10_000, 32, giant=1_000_000),
        Target(5),
    ),
]
