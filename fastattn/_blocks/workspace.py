"""A batch as attention sees it: its sequences, and room for its q, k, v and results."""

from __future__ import annotations

from abc import ABC, abstractmethod

from fastattn._blocks.heads import Heads
from fastattn._core.checks import Array
from fastattn._core.options import Options
from fastattn._kernels import Split, new_rows
from fastattn.cache import KVCache
from fastattn.fused._operands import PackedOperands, dense_operands
from fastattn.fused._passes import forward_into


class Workspace(ABC):
    """Layers may use one in turn, so that a batch is laid out and checked once.

    Keys and values come from the rows of `memory`, or with None from the queries' own. Linear maps
    write `projected` and `kv`, and read `mixed`; `q`, `k`, `v` and `out` view those by head.
    """

    q: Array
    k: Array
    v: Array
    out: Array

    def __init__(self, heads: Heads, tokens: int, memory: Array | None) -> None:
        self.memory = memory
        if memory is None:
            self.projected = new_rows(tokens, heads.channels)
            self.kv = self.projected[:, heads.keys_at :]
        else:
            self.projected = new_rows(tokens, heads.width)
            self.kv = new_rows(len(memory), 2 * heads.kv_width)
        self.mixed = new_rows(tokens, heads.width)
        by_head = (-1, heads.count, heads.size)
        self.q = self.projected[:, : heads.width].reshape(by_head)
        self.out = self.mixed.reshape(by_head)
        self.k, self.v = self.kv.reshape(-1, 2, heads.kv_count, heads.size).swapaxes(0, 1)

    @abstractmethod
    def attend(self, options: Options) -> None:
        """Fill `out` from `q`, `k` and `v`."""


class RaggedWorkspace(Workspace):
    """Sequences laid end to end. The views are (tokens, heads, size)."""

    def __init__(
        self, heads: Heads, queries: Split, keys: Split | None = None, memory: Array | None = None
    ) -> None:
        super().__init__(heads, queries.rows, memory)
        self.queries, self.keys = queries, queries if keys is None else keys
        self._operands = PackedOperands(self.q, self.k, self.v, queries=queries, keys=self.keys)

    def attend(self, options: Options) -> None:
        forward_into(self._operands, options, self.out)


class DenseWorkspace(Workspace):
    """Sequences of one length. The views are (batch, heads, length, size).

    With a cache it serves one layer: `attend` appends `k` and `v`, which then view all it holds.
    """

    def __init__(
        self,
        heads: Heads,
        batch: int,
        queries: int,
        keys: int,
        memory: Array | None,
        cache: KVCache | None,
    ) -> None:
        super().__init__(heads, batch * queries, memory)
        self._cache = cache

        def by_entry(rows: Array, length: int) -> Array:
            return rows.reshape(batch, length, *rows.shape[1:]).swapaxes(1, 2)

        self.q, self.out = by_entry(self.q, queries), by_entry(self.out, queries)
        self.k, self.v = by_entry(self.k, keys), by_entry(self.v, keys)

    def attend(self, options: Options) -> None:
        if self._cache is not None:
            if self.k.size:
                self._cache.append(self.k, self.v)
            self.k, self.v = self._cache.keys, self._cache.values
        forward_into(dense_operands(self.q, self.k, self.v), options, self.out)
