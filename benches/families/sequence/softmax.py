"""Sequence softmax over short, mixed and skewed lengths, and by an index."""

from functools import partial

import numpy as np

import fastattn
from benches.limits import copy_of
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


def with_scatter(scores: Array, owners: Array, groups: int) -> Call:
    """As PyTorch Geometric does it."""
    torch = load("torch")
    x, index = torch.from_numpy(scores), torch.from_numpy(owners)
    spread = index if x.ndim == 1 else index[:, None].expand_as(x)

    def call() -> object:
        zeros = x.new_zeros(groups, *x.shape[1:])
        peaks = zeros.scatter_reduce(0, spread, x, "amax", include_self=False)
        terms = (x - peaks.index_select(0, index)).exp_()
        return terms.div_(zeros.scatter_add_(0, spread, terms).index_select(0, index))

    return call


def indexed(rows: int, groups: int, *columns: int) -> Case:
    index = np.random.default_rng(0).integers(0, groups, rows)
    (x,) = gaussian((rows, *columns))
    return Case(
        ours=lambda: fastattn.sequence_softmax(x, index=index),
        peers=[Peer("PyTorch", lambda _: with_scatter(x, index, groups), ["torch"])],
    )


def heavy_tailed() -> Case:
    return packed(np.minimum(np.random.default_rng(0).zipf(2, 100_000), 5000))


def build(sequences: int, longest: int, giant: int | None = None) -> Case:
    lengths = np.random.default_rng(0).integers(1, longest + 1, sequences)
    if giant:
        lengths = np.insert(lengths, sequences // 2, giant)
    return packed(lengths)


def packed(lengths: Array) -> Case:
    offsets = offsets_of(lengths)
    (x,) = gaussian((offsets[-1],))
    out = np.empty_like(x)
    return Case(
        ours=lambda: fastattn.sequence_softmax(x, offsets=offsets, out=out),
        peers=[
            Peer("NumPy", lambda _: with_numpy(x, lengths)),
            Peer("PyTorch", lambda _: with_torch(x, lengths), ["torch"]),
        ],
        limit=copy_of(x, out),
    )


ROWS = [
    Row("softmax-short", "60,000 sequences of 1 to 32", partial(build, 60_000, 32), Target(9)),
    Row("softmax-mixed", "4,000 sequences of 1 to 512", partial(build, 4_000, 512), Target(5)),
    Row(
        "softmax-skewed",
        "10,000 sequences of 1 to 32, and one of 1,000,000",
        partial(build, 10_000, 32, giant=1_000_000),
        Target(5),
    ),
    Row(
        "softmax-heavy",
        "100,000 of Zipf's lengths: 83% to 3, 5,000 at most",
        heavy_tailed,
        Target(5),
    ),
    Row("index-1", "500,000 rows in 50,000 groups", partial(indexed, 500_000, 50_000), Target(2)),
    Row("index-8", "the same, with 8 columns", partial(indexed, 500_000, 50_000, 8), Target(2)),
]
