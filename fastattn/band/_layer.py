"""Kaldi's RestrictedAttentionComponent, on whole utterances and on streams of chunks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, names, splits
from fastattn._core.checks import Array, DType
from fastattn._core.guard import Guard, changes, reads
from fastattn._core.output import narrowed
from fastattn._core.pickles import PICKLE_FORMAT, check_format
from fastattn._kernels import BandLayout, Split

Edges: TypeAlias = Literal["repeat", "zeros", "valid"]
# A stream's ring, its frames so far and new, and the time and number of the outputs that are due.
Push: TypeAlias = tuple[Array, int, int, int, int]
_LONGEST_SPAN = 2**40  # frames; keeps the kernels' time arithmetic far from overflow


@dataclass(frozen=True, init=False)
class RestrictedAttention:
    """Multi-head attention over `left` earlier and `right` later taps, `dilation` frames apart.

    A frame holds the heads side by side, each as [key | value | query | a bias per tap]. An output
    frame holds each head's weighted values and then, with `output_context`, its weights. The layer
    has no parameters.

    `edges` says what taps beyond the utterance read: "repeat" its first or last frame, or "zeros",
    frames that still take their share of the softmax. "valid" drops the outputs that have any.
    """

    num_heads: int
    key_dim: int
    value_dim: int
    left: int
    right: int
    _: KW_ONLY
    dilation: int
    output_context: bool
    scale: float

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

    @property
    def input_dim(self) -> int:
        """The width of an input frame."""
        return self.num_heads * (2 * self.key_dim + self.value_dim + self._taps)

    @property
    def output_dim(self) -> int:
        """The width of an output frame."""
        return self.num_heads * (self.value_dim + (self._taps if self.output_context else 0))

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

    @property
    def _taps(self) -> int:
        return self.left + 1 + self.right

    @property
    def _span(self) -> int:
        return (self.left + self.right) * self.dilation

    @property
    def _delay(self) -> int:
        return self.right * self.dilation

    def _frames(self, name: str, value: ArrayLike) -> Array:
        frames = checks.floats(name, value)
        if frames.ndim not in (2, 3) or frames.shape[-1] != self.input_dim:
            form = f"(time, {self.input_dim}) or (time, batch, {self.input_dim})"
            raise checks.wrong_shape(name, frames, form)
        return frames

    def _outputs(self, time: int, edges: Edges) -> tuple[int, int]:
        """The first frame that has an output, and how many do."""
        if not isinstance(edges, str) or edges not in ("repeat", "zeros", "valid"):
            raise ValueError(f"edges must be 'repeat', 'zeros' or 'valid', got {edges!r}")
        if edges == "valid":
            return self.left * self.dilation, max(time - self._span, 0)
        return 0, time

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

    def _columns(self, heads: Array) -> tuple[Array, Array, Array]:
        values, queries = self.key_dim, self.key_dim + self.value_dim
        return heads[..., queries:], heads[..., :values], heads[..., values:queries]

    def _layout(
        self,
        first: int,
        edges: Edges,
        lengths: Split | None,
        dtype: DType,
        frames: int = 1,
        packed: Split | None = None,
    ) -> BandLayout:
        zero_frame = np.zeros(frames * self.input_dim, dtype) if edges == "zeros" else None
        origin = first - self.left * self.dilation
        return BandLayout(self._taps, self.dilation, origin, lengths, zero_frame, packed)

    def _advance(self, pushes: list[Push], frames: Array, y: Array, edges: Edges) -> None:
        """The streams' kernel call. A row may hold several frames, which count as more heads."""
        entries = frames.shape[1] // self.input_dim
        heads = entries * self.num_heads
        row = np.empty((1, heads, self.input_dim // self.num_heads), frames.dtype)
        output = y.reshape(len(y), heads, self.output_dim // self.num_heads)
        layout = self._layout(0, edges, None, frames.dtype, entries)
        layout.advance(self.scale, pushes, frames, *self._columns(row), output)


@dataclass(slots=True)
class _Utterance:
    """The frames that later outputs may read: frame t is row t % len(ring), in the compute type."""

    dtype: DType
    ring: Array
    seen: int

    @classmethod
    def after(cls, frames: Array) -> _Utterance:
        """One that has had just these frames. A full ring's worth stands for any longer past."""
        dtype = checks.result_type(frames)
        return cls(dtype, frames.astype(checks.compute_type(dtype), order="C"), len(frames))

    def kept(self) -> Array:
        """What `after` needs to restore it."""
        times = np.arange(max(self.seen - len(self.ring), 0), self.seen)
        return narrowed(self.ring.take(times, axis=0, mode="wrap"), self.dtype)

    def expect_type(self, dtype: DType, name: Hashable = None) -> None:
        if dtype != self.dtype:
            stream = "the stream" if name is None else f"stream {name!r}"
            raise TypeError(
                f"frames must be {self.dtype.name}, as earlier in {stream}, got {dtype.name}"
            )

    def make_room(self, frames: int, span: int) -> None:
        """The ring doubles up to `span`, which may be far longer than any utterance."""
        if self.seen + frames > len(self.ring):
            shape = min(2 * (self.seen + frames), span), self.ring.shape[1]
            ring = np.empty(shape, self.ring.dtype)
            ring[: self.seen] = self.ring[: self.seen]
            self.ring = ring


class _Streaming:
    def __init__(self, layer: RestrictedAttention, edges: Edges) -> None:
        self._layer = layer
        self._edges = edges
        self._first, _ = layer._outputs(0, edges)
        self._guard = Guard()

    def _advance(
        self, utterances: Sequence[_Utterance], frames: Array, lengths: list[int], ending: bool
    ) -> tuple[Array, list[int]]:
        """Give each utterance its rows of `frames`. Return the outputs, and how many each has.

        This sets the guard's mark, which the caller clears when it has recorded the utterances.
        """
        layer, first, dtype = self._layer, self._first, checks.result_type(frames)
        span, delay = layer._span, layer._delay
        awaited = 0 if ending and self._edges != "valid" else delay
        pushes, counts = [], []
        for utterance, length in zip(utterances, lengths, strict=True):
            if len(utterance.ring) < span:
                utterance.make_room(length, span)
            due = max(utterance.seen - delay, first)
            counts.append(max(utterance.seen + length - awaited - due, 0))
            pushes.append((utterance.ring, utterance.seen, length, due, counts[-1]))
        frames = checks.readable(frames, checks.compute_type(dtype))
        width = frames.shape[1] // layer.input_dim * layer.output_dim
        y = np.empty((sum(counts), width), frames.dtype)
        self._guard.is_half_changed = True
        layer._advance(pushes, frames, y, self._edges)
        for utterance, length in zip(utterances, lengths, strict=True):
            utterance.seen += length
        return narrowed(y, dtype), counts

    def _end(self, utterance: _Utterance | None) -> Array:
        if utterance is None:
            return np.empty((0, self._layer.output_dim), np.float32)
        no_frames = np.empty((0, utterance.ring.shape[1]), utterance.dtype)
        return self._advance([utterance], no_frames, [0], ending=True)[0]


class RestrictedAttentionStream(_Streaming):
    """An utterance that arrives in chunks, from `RestrictedAttention.stream`.

    It keeps at most (left + right) * dilation frames.
    """

    _utterance: _Utterance | None = None  # whose rows hold a batch's frames side by side
    _batch: tuple[int, ...] = ()

    @changes
    def push(self, frames: ArrayLike) -> Array:
        """Take the next frames, and return every output that they complete, possibly none."""
        frames = self._layer._frames("frames", frames)
        if self._utterance is not None:
            shape = (len(frames), *self._batch, self._layer.input_dim)
            checks.expect_shape("frames", frames, shape, "as earlier in this stream")
            self._utterance.expect_type(checks.result_type(frames))
        rows = _side_by_side(frames)
        utterance = self._utterance or _Utterance.after(rows[:0])
        y, _ = self._advance([utterance], rows, [len(rows)], ending=False)
        self._utterance, self._batch = utterance, frames.shape[1:-1]
        self._guard.is_half_changed = False
        return y.reshape(len(y), *self._batch, self._layer.output_dim)

    @changes
    def flush(self) -> Array:
        """End the utterance: return its remaining outputs, and get ready for the next."""
        y, batch = self._end(self._utterance), self._batch
        self._utterance, self._batch = None, ()
        self._guard.is_half_changed = False
        return y.reshape(len(y), *batch, self._layer.output_dim)

    @reads
    def __getstate__(self) -> dict[str, Any]:
        kept = None
        if self._utterance is not None:
            rows = self._utterance.kept()
            kept = rows.reshape(len(rows), *self._batch, self._layer.input_dim)
        return {
            "format": PICKLE_FORMAT,
            "_layer": self._layer,
            "_edges": self._edges,
            "_kept": kept,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, {"format": 1, **state})  # which the first release left out
        _Streaming.__init__(self, state["_layer"], state["_edges"])
        if (kept := state["_kept"]) is not None:
            self._utterance, self._batch = _Utterance.after(_side_by_side(kept)), kept.shape[1:-1]


def _side_by_side(frames: Array) -> Array:
    return frames.reshape(len(frames), math.prod(frames.shape[1:]))


class RestrictedAttentionStreams(_Streaming, names.ById[_Utterance]):
    """Utterances that start, advance and end independently, from `RestrictedAttention.streams`.

    Each open one keeps at most (left + right) * dilation frames.
    `len`, `in` and iteration are over their ids.
    """

    def __init__(self, layer: RestrictedAttention, edges: Edges) -> None:
        super().__init__(layer, edges)
        self._by_id = {}

    @changes
    def push(
        self, ids: Iterable[Hashable], frames: ArrayLike, *, lengths: ArrayLike
    ) -> tuple[Array, Array]:
        """Give stream ids[i] the next lengths[i] rows of `frames`. A new id starts a stream.

        Returns the outputs that they complete, packed in the same order, and how many each has.
        """
        frames = checks.floats("frames", frames)
        if frames.ndim != 2 or frames.shape[1] != self._layer.input_dim:
            raise checks.wrong_shape("frames", frames, f"(rows, {self._layer.input_dim})")
        split, ids = splits.split_by("lengths", lengths, are_lengths=True), names.distinct(ids)
        if (split.count, split.rows) != (len(ids), len(frames)):
            raise ValueError(
                f"lengths must have one for each of {len(ids)} ids and sum to the {len(frames)} "
                f"rows of frames, got {split.count} that sum to {split.rows}"
            )
        utterances, dtype = [], checks.result_type(frames)
        for name in ids:
            known = self._by_id.get(name)
            utterances.append(known if known and known.seen else _Utterance.after(frames[:0]))
            utterances[-1].expect_type(dtype, name)
        y, counts = self._advance(utterances, frames, splits.lengths_of(split).tolist(), False)
        self._by_id.update(zip(ids, utterances, strict=True))
        self._guard.is_half_changed = False
        return y, np.array(counts, np.int64)

    @changes
    def flush(self, id: Hashable) -> Array:  # noqa: A002
        """End a stream: return its remaining outputs, and free its memory and its id."""
        y = self._end(self._by_id.get(names.plain("id", id)))
        self._by_id.pop(names.plain("id", id), None)
        self._guard.is_half_changed = False
        return y

    @reads
    def __getstate__(self) -> dict[str, Any]:
        kept = {name: utterance.kept() for name, utterance in self._by_id.items()}
        return {"format": PICKLE_FORMAT, "layer": self._layer, "edges": self._edges, "kept": kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state)
        _Streaming.__init__(self, state["layer"], state["edges"])
        self._by_id = {name: _Utterance.after(kept) for name, kept in state["kept"].items()}
