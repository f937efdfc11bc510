"""Multi-head attention between its linear maps."""

from __future__ import annotations

from dataclasses import dataclass, field

from fastattn._blocks.heads import Heads
from fastattn._blocks.linear import Linear
from fastattn._blocks.norm import Norm
from fastattn._blocks.rope import Rope
from fastattn._blocks.workspace import Workspace
from fastattn._core.checks import Array
from fastattn._core.options import Options


@dataclass
class Attention:
    """output(attention(rope(norm(q)), rope(norm(k)), v)) + residual. `heads` lays out `qkv`."""

    heads: Heads
    qkv: Linear
    output: Linear
    rope: Rope | None = None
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
            cached = None if workspace.cache is None else workspace.cache.lengths
            self.rope(workspace.q, workspace.queries, cached)
            self.rope(workspace.k, workspace.keys, cached)
        workspace.attend(self.options | options if options else self.options)
        return self.output(workspace.mixed, residual)
