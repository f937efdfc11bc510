"""Multi-head attention between its linear layers, and the memory that it works in."""

from dataclasses import dataclass, field

import numpy as np

from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import Options
from fastattn._kernels import AttentionProblem, Split, attention_forward, new_rows
from fastattn.cache import KVCache
from fastattn.fused._operands import Operands, PackedOperands
from fastattn.fused._passes import bound_problem, forward_into
from fastattn.layers.linear import WIDEST_STRIP, Linear
from fastattn.layers.rowwise import Norm, Rope


class Heads:
    """`count` heads of `size` features, which share `kv_count` heads of keys and of values.

    One linear layer gives them all: [q | gap | k | v]. The gap starts the keys on a strip of their
    own, so that cross attention can apply each side alone from the same packed weights.
    """

    def __init__(self, count: int, size: int, kv_count: int | None = None) -> None:
        self.count, self.kv_count, self.size = count, kv_count or count, size
        self.width, self.kv_width = count * size, self.kv_count * size
        self.keys_at = -(-self.width // WIDEST_STRIP) * WIDEST_STRIP
        self.channels = self.keys_at + 2 * self.kv_width

    def join(self, q: Array, k: Array, v: Array) -> Array:
        """The weight, or the bias, of that linear layer."""
        dtype = q.dtype if q.dtype.names else FLOAT32  # a rounded weight has records
        gap = np.zeros((self.keys_at - self.width, *q.shape[1:]), dtype)
        return np.concatenate([q, gap, k, v], dtype=dtype)

    def split(self, joined: Array) -> list[Array]:
        """Views of what was joined."""
        return [joined[: self.width], *np.split(joined[self.keys_at :], 2)]


class Workspace:
    """Sequences laid end to end. Layers may use one in turn, so that a batch is laid out once.

    Keys and values come from the rows of `memory`, which `keys` divides, or else from the queries'
    own. Linear layers write `projected` and `kv`, and read `mixed`. `q`, `k`, `v` and `out` view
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
            self._packed_out = self._packed.by_head(self.out)
            self._bound: tuple[Options, AttentionProblem] | None = None

    def attend(self, options: Options) -> None:
        """Fill `out`, and set `present` to all the keys and values that were attended to."""
        if self._padded is None:
            self.present = self.k, self.v
            # Binding takes as long as a short text's attention, so layers that are alike share it.
            if self._bound is None or not _are_identical(options, self._bound[0]):
                self._bound = options, bound_problem(self._packed, options)[0]
            attention_forward(self._bound[1], self._packed_out, None)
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


def _are_identical(a: Options, b: Options) -> bool:
    return a.keys() == b.keys() and all(a[name] is b[name] for name in a)


@dataclass
class Attention:
    """output(attention(rope(norm(q)), rope(norm(k)), v)) + residual. `heads` lays out `qkv`."""

    heads: Heads
    qkv: Linear
    output: Linear
    rope: Rope | None = None  # counts from each sequence's first row, and so takes no cache
    options: Options = field(default_factory=dict)  # of fused attention; a call may add more
    head_norms: tuple[Norm, Norm] | None = None  # of each head of q, and of k

    def __call__(
        self,
        x: Array,
        workspace: Workspace,
        *,
        options: Options | None = None,
        residual: Array | None = None,
    ) -> Array:
        self.qkv(x, out=workspace.projected)
        if workspace.memory is not None:
            self.qkv(workspace.memory, out=workspace.kv, first=self.heads.keys_at)
        if self.head_norms is not None:
            for norm, heads in zip(self.head_norms, (workspace.q, workspace.k), strict=True):
                norm(heads, out=heads)
        if self.rope is not None:
            self.rope(workspace.q, workspace.queries)
            self.rope(workspace.k, workspace.keys)
        workspace.attend(self.options | options if options else self.options)
        return self.output(workspace.mixed, residual)
