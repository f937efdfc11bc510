"""Attention and sums over lists of keys, beside PyTorch's best form and PyTorch Geometric's."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.limits import copy_of
from benches.peers import has_avx512, load
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian, offsets_of

Graph = tuple[Array, Array, int]  # each query's number of edges, the edges' rows, and the keys


def grid(side: int = 56, span: int = 7) -> Graph:
    """As in neighbourhood attention, a window near the border moves inside the image."""
    near = np.clip(np.arange(side) - span // 2, 0, side - span)[:, None] + np.arange(span)
    rows = near[:, None, :, None] * side + near[None, :, None, :]
    return np.full(side**2, span**2), rows.ravel(), side**2


def scattered(nodes: int, fewest: int, most: int, reach: int | None) -> Graph:
    """Each node's keys are within `reach` rows of it, or anywhere."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(fewest, most + 1, nodes)
    owners, reach = np.repeat(np.arange(nodes), lengths), reach or nodes
    return lengths, (owners + rng.integers(-reach, reach + 1, len(owners))) % nodes, nodes


def top_k(queries: int = 512, chosen: int = 256, keys: int = 4096) -> Graph:
    rows = np.random.default_rng(0).random((queries, keys)).argsort()[:, :chosen]
    return np.full(queries, chosen), np.sort(rows).ravel(), keys


def with_sparse_operators(operands: list[Array], rows: Array, lengths: Array) -> Call:
    """One head at a time, from copies that are laid out by head beforehand."""
    torch = load("torch")
    q, k, v = (torch.from_numpy(x).transpose(0, 1).contiguous() for x in operands)
    named, offsets = torch.from_numpy(rows), torch.from_numpy(offsets_of(lengths))
    owners = torch.repeat_interleave(torch.from_numpy(lengths))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        shape = q.shape[1], k.shape[1]
        pattern = torch.sparse_csr_tensor(offsets, named, torch.zeros(len(rows)), shape)

    def reduced(x: Any, how: str) -> Any:
        return torch.segment_reduce(x, how, offsets=offsets, unsafe=True).index_select(0, owners)

    def head(q: Any, k: Any, v: Any) -> Any:
        x = torch.sparse.sampled_addmm(pattern, q, k.T, beta=0, alpha=q.shape[1] ** -0.5).values()
        x = x.sub_(reduced(x, "max")).exp_()
        weights = x.div_(reduced(x, "sum"))
        bag = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
        return torch.nn.functional.embedding_bag(named, v, offsets, **bag)

    return lambda: torch.stack([head(*x) for x in zip(q, k, v, strict=True)], dim=1)


def with_geometric(operands: list[Array], rows: Array, lengths: Array) -> Call:
    """What TransformerConv does between its linear layers."""
    torch, utils = load("torch"), load("torch_geometric.utils")
    (q, k, v), named = map(torch.from_numpy, operands), torch.from_numpy(rows)
    owners = torch.repeat_interleave(torch.from_numpy(lengths))

    def call() -> Any:
        logits = (q.index_select(0, owners) * k.index_select(0, named)).sum(-1) * q.shape[2] ** -0.5
        weights = utils.softmax(logits, owners, num_nodes=len(q))
        return utils.scatter(v.index_select(0, named) * weights[..., None], owners, dim_size=len(q))

    return call


def attention(graph: Callable[[], Graph], heads: int, dim: int) -> Case:
    lengths, rows, keys = graph()
    q, k, v = operands = gaussian((len(lengths), heads, dim), *[(keys, heads, dim)] * 2)
    problem = operands, rows, lengths
    return Case(
        ours=lambda: fastattn.sparse_attention(q, k, v, rows, lengths=lengths),
        peers=[
            Peer("PyTorch", lambda _: with_sparse_operators(*problem), ["torch"]),
            Peer("PyTorch Geometric", lambda _: with_geometric(*problem), ["torch_geometric"]),
        ],
        limit=copy_of(q, k, v, rows, q),  # a key that many edges name may come from the cache
    )


def with_index_add(x: Array, rows: Array | None, weights: Array, index: Array, count: int) -> Call:
    torch = load("torch")
    source, factors, owners = map(torch.from_numpy, (x, weights[..., None], index))
    named = None if rows is None else torch.from_numpy(rows)

    def call() -> Any:
        terms = source if named is None else source.index_select(0, named).mul_(factors)
        return source.new_zeros(count, *x.shape[1:]).index_add_(0, owners, terms)

    return call


def summed(is_weighted: bool, nodes: int = 20_000, edges: int = 300_000) -> Case:
    named, index = np.random.default_rng(0).integers(0, nodes, (2, edges))
    x, weights = gaussian((nodes if is_weighted else edges, 4, 32), (edges, 4))
    rows, factors = (named, weights) if is_weighted else (None, None)
    return Case(
        ours=lambda: fastattn.sequence_sum(x, rows=rows, weights=factors, index=index, count=nodes),
        peers=[
            Peer("PyTorch", lambda _: with_index_add(x, rows, weights, index, nodes), ["torch"])
        ],
        limit=copy_of(x, index, x[:nodes]),
    )


def row(
    name: str, about: str, graph: Callable[[], Graph], heads: int, dim: int, *ratios: float
) -> Row:
    """`ratios` has the target for AVX-512, and then any other for narrower vectors."""
    build, ratio = partial(attention, graph, heads, dim), ratios[0 if has_avx512() else -1]
    return Row(name, f"{about}; {heads} head{'s' * (heads > 1)} of {dim}", build, Target(ratio))


POINTS, MOLECULES = partial(scattered, 20_000, 16, 16, 200), partial(scattered, 30_000, 1, 4, 15)
GRAPH, SHORT = partial(scattered, 50_000, 1, 20, None), partial(scattered, 30_000, 1, 12, 50)
WIDE_GRID = partial(grid, span=11)

ROWS = [
    row("grid", "56 x 56 pixels with 7 x 7 neighbours", grid, 4, 32, 3.8, 3.2),
    row("wide-grid", "56 x 56 pixels with 11 x 11 neighbours", WIDE_GRID, 4, 64, 2.8, 1.8),
    row("points", "20,000 points with 16 nearby", POINTS, 6, 16, 4),
    row("one-head", "30,000 nodes with 1 to 12 nearby", SHORT, 1, 48, 2),
    row("molecules", "30,000 atoms with 1 to 4 nearby", MOLECULES, 8, 16, 4),
    row("graph", "50,000 nodes with 1 to 20 anywhere", GRAPH, 4, 32, 1.1),
    row("top-k", "512 queries with 256 of 4,096 keys", top_k, 8, 64, 1.4),
    Row("weighted-sum", "GAT's, of 300,000 unsorted edges", partial(summed, True), Target(6)),
    Row("index-sum", "300,000 rows of 4 x 32, by index", partial(summed, False), Target(1.2)),
]
