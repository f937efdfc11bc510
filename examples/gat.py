"""A graph attention (GAT) layer in NumPy, which stores nothing of size edges x dim.

Run it with `python examples/gat.py`. The layer is PyTorch Geometric's `GATConv`, without its bias
and its added self-loops.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import fastattn

Floats: TypeAlias = NDArray[np.float32]


def gat(x: Floats, edges: NDArray[np.int64], weight: Floats, vectors: Floats) -> Floats:
    """Give each node a weighted mean of the nodes that point to it, as (nodes, heads * dim).

    `edges` is (2, edges): sources, then targets, in any order. `weight` is (heads * dim, features).
    `vectors` is (2, heads, dim), and scores a node as a source and as a target.
    """
    sources, targets = edges
    values = (x @ weight.T).reshape(len(x), *vectors.shape[1:])
    as_source, as_target = np.einsum("nhd,shd->snh", values, vectors)
    logits = as_source[sources] + as_target[targets]  # (edges, heads)
    weights = fastattn.sequence_softmax(np.maximum(logits, 0.2 * logits), index=targets)
    y = fastattn.sequence_sum(values, rows=sources, weights=weights, index=targets, count=len(x))
    return y.reshape(len(x), len(weight))


if __name__ == "__main__":
    rng, nodes, features, heads, dim = np.random.default_rng(0), 10_000, 64, 4, 16
    edges = rng.integers(0, nodes, (2, 10 * nodes))
    x = rng.standard_normal((nodes, features), np.float32)
    weight = rng.standard_normal((heads * dim, features), np.float32) / features**0.5
    y = gat(x, edges, weight, rng.standard_normal((2, heads, dim), np.float32))
    print(f"{nodes} nodes and {edges.shape[1]} edges gave features of shape {y.shape}")
