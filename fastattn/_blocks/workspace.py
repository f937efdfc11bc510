"""A batch as attention sees it: its sequences, and room for its q, k, v and results."""

from __future__ import annotations

from fastattn._blocks.heads import Heads
from fastattn._core.checks import Array
from fastattn._core.options import Options
from fastattn._kernels import Split, new_rows
from fastattn.cache import KVCache
from fastattn.fused._operands import Operands, PackedOperands
from fastattn.fused._passes import forward_into


class Workspace:
    """Sequences laid end to end. Layers may use one in turn, so that a batch is laid out once.

    Keys and values come from the rows of `memory`, which `keys` divides, or else from the queries'
    own. Linear maps write `projected` and `kv`, and read `mixed`. `q`, `k`, `v` and `out` view
    those as (tokens, heads, size).

    If all sequences are as long, `padded` may give their number of queries and of keys. Attention
    can then take a mask, a bias or a cache. With a cache, the workspace serves one layer.
    """

    def __init__(
        self,
        heads: Heads,
        queries: Split,
        keys: Split | None = None,
        memory: Array | None = None,
        padded: tuple[int, int] | None = None,
        cache: KVCache | None = None,
    ) -> None:
        self.queries, self.keys = queries, queries if keys is None else keys
        self.memory, self.cache, self._padded = memory, cache, padded
        if memory is None:
            self.projected = new_rows(queries.rows, heads.channels)
            self.kv = self.projected[:, heads.keys_at :]
        else:
            self.projected = new_rows(queries.rows, heads.width)
            self.kv = new_rows(len(memory), 2 * heads.kv_width)
        self.mixed = new_rows(queries.rows, heads.width)
        by_head = (-1, heads.count, heads.size)
        self.q = self.projected[:, : heads.width].reshape(by_head)
        self.out = self.mixed.reshape(by_head)
        self.k, self.v = self.kv.reshape(-1, 2, heads.kv_count, heads.size).swapaxes(0, 1)
        if padded is None:
            self._packed = PackedOperands(self.q, self.k, self.v, queries=queries, keys=self.keys)

    def attend(self, options: Options) -> None:
        """Fill `out`, and set `present` to all the keys and values that were attended to."""
        if self._padded is None:
            self.present = self.k, self.v
            forward_into(self._packed, options, self.out)
            return
        batch, (queries, keys) = self.queries.count, self._padded
        q_shape, k_shape = (batch, queries, *self.q.shape[1:]), (batch, keys, *self.k.shape[1:])
        q, out = self.q.reshape(q_shape).swapaxes(1, 2), self.out.reshape(q_shape).swapaxes(1, 2)
        k, v = self.k.reshape(k_shape).swapaxes(1, 2), self.v.reshape(k_shape).swapaxes(1, 2)
        if self.cache is not None:
            if k.size:
                self.cache.append(k, v)
            k, v = self.cache.keys, self.cache.values
        self.present = k, v  # (batch, heads, length, size)
        forward_into(Operands(q, k, v), options, out)
