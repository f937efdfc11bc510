"""Kaldi's RestrictedAttentionComponent, on whole utterances."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, splits
from fastattn._core.checks import Array
from fastattn._core.output import narrowed
from fastattn._kernels import Split
from fastattn.band._geometry import Edges, Geometry
from fastattn.band._streams import RestrictedAttentionStream, RestrictedAttentionStreams

_LONGEST_SPAN = 2**40  # frames; keeps the kernels' time arithmetic far from overflow


@dataclass(frozen=True, init=False)
class RestrictedAttention(Geometry):
    """Multi-head attention over `left` earlier and `right` later taps, `dilation` frames apart.

    A frame holds the heads side by side, each as [key | value | query | a bias per tap]. An output
    frame holds each head's weighted values and then, with `output_context`, its weights. The layer
    has no parameters.

    `edges` says what taps beyond the utterance read: "repeat" its first or last frame, or "zeros",
    frames that still take their share of the softmax. "valid" drops the outputs that have any.

    Without dilation, `attention` gives the same weighted values for the frames that "valid" keeps.
    Pass it `window=(left, right)`, and each query's biases as `relative_bias`, padded so that both
    sides are equally long.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int,
        left: int,
        right: int,
        *,
        dilation: int = 1,
        output_context: bool = True,
        scale: float | None = None,
    ) -> None:
        vars(self).update(
            num_heads=checks.integer("num_heads", num_heads, 1),
            key_dim=checks.integer("key_dim", key_dim, 1),
            value_dim=checks.integer("value_dim", value_dim, 1),
            left=checks.integer("left", left, 0),
            right=checks.integer("right", right, 0),
            dilation=checks.integer("dilation", dilation, 1),
            output_context=checks.flag("output_context", output_context),
        )
        vars(self).update(scale=checks.key_scale(scale, self.key_dim))
        if not 0 < self._span <= _LONGEST_SPAN:
            raise ValueError(
                "(left + right) * dilation must be positive, for at least 2 taps, and at most "
                f"2**40, got ({left} + {right}) * {dilation}"
            )
        if self.scale <= 0:
            raise ValueError(f"scale must be positive, got {scale}")

    def __call__(
        self, x: ArrayLike, *, edges: Edges = "repeat", lengths: ArrayLike | None = None
    ) -> Array:
        """Attend over x, which is (time, width) or (time, batch, width).

        With `lengths`, each entry has its own end, and its output past that is zeros. Or they
        divide a (time, width) x into utterances, whose outputs are packed in the same order.
        """
        x = self._frames("x", x)
        first, count = self._outputs(len(x), edges)
        (split, packed), dtype = self._utterances(x, count, lengths), checks.result_type(x)
        compute = checks.compute_type(dtype)
        allocate = np.zeros if split is not None and packed is None else np.empty
        y = allocate(self._output_shape(x, count, packed), compute)
        queries, keys, values = self._unpack(checks.readable(x, compute), first, count)
        layout = self._layout(first, edges, split, compute, packed=packed)
        layout.forward(self.scale, queries, keys, values, self._heads(y), None, False)
        return narrowed(y, dtype)

    def backward(
        self,
        grad: ArrayLike,
        x: ArrayLike,
        *,
        edges: Edges = "repeat",
        lengths: ArrayLike | None = None,
    ) -> Array:
        """Return the gradient for x, given the gradient of the output."""
        x, grad = self._frames("x", x), checks.floats("grad", grad)
        first, count = self._outputs(len(x), edges)
        split, packed = self._utterances(x, count, lengths)
        checks.expect_shape("grad", grad, self._output_shape(x, count, packed), "the output's")
        dtype = checks.result_type(grad, x)
        compute = checks.compute_type(dtype)
        grad, x = self._heads(checks.readable(grad, compute)), checks.readable(x, compute)
        dx = np.zeros(x.shape, compute)
        if len(grad):
            layout = self._layout(first, edges, split, compute, packed=packed)
            queries, keys, values = self._unpack(x, first, count)
            weights = np.empty((*queries.shape[:-1], self._taps), compute)
            layout.forward(self.scale, queries, keys, None, None, weights, False)
            gradients = self._unpack(dx, first, count)
            inputs = (grad, queries, keys, values, weights)
            layout.backward(self.scale, inputs, gradients[0][..., self.key_dim :], gradients, False)
        return narrowed(dx, dtype)

    def stream(self, edges: Edges = "repeat") -> RestrictedAttentionStream:
        """Start a stream, whose outputs join to the same bits as one call on all its frames."""
        return RestrictedAttentionStream(self, edges)

    def streams(self, edges: Edges = "repeat") -> RestrictedAttentionStreams:
        """Start a set of streams that come, advance and end independently, each as `stream`."""
        return RestrictedAttentionStreams(self, edges)

    def _utterances(
        self, x: Array, outputs: int, lengths: ArrayLike | None
    ) -> tuple[Split | None, Split | None]:
        """How `lengths` divides x and, if the utterances lie end to end, the output."""
        if lengths is None:
            return None, None
        if x.ndim == 3 or splits.split_by("lengths", lengths, are_lengths=True).count == 1:
            entries = x.shape[1] if x.ndim == 3 else 1
            return splits.entry_lengths("lengths", lengths, entries, len(x)), None
        split = splits.split_rows(len(x), lengths, None)
        counts = np.maximum(splits.lengths_of(split) - (len(x) - outputs), 0)
        return split, splits.split_by("lengths", counts, are_lengths=True)

    def _output_shape(self, x: Array, outputs: int, packed: Split | None) -> tuple[int, ...]:
        return (outputs if packed is None else packed.rows, *x.shape[1:-1], self.output_dim)

    def _heads(self, frames: Array) -> Array:
        return frames.reshape(
            *frames.shape[:-1], self.num_heads, frames.shape[-1] // self.num_heads
        )

    def _unpack(self, frames: Array, first: int, count: int) -> tuple[Array, Array, Array]:
        """Views of the queries of `count` frames from `first`, and of all keys and values."""
        queries, keys, values = self._columns(self._heads(frames))
        return queries[first : first + count], keys, values
