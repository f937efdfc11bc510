"""The restricted attention layer, on utterances that arrive in chunks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, names, splits
from fastattn._core.checks import Array, DType
from fastattn._core.guard import Guard, changes, reads
from fastattn._core.output import narrowed
from fastattn._core.pickles import PICKLE_FORMAT, check_format
from fastattn.band._geometry import Edges, Geometry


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
    def __init__(self, layer: Geometry, edges: Edges) -> None:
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
        rows = checks.as_matrix(frames)
        utterance = self._utterance or _Utterance.after(rows[:0])
        y, _ = self._advance([utterance], rows, [len(rows)], ending=False)
        self._utterance, self._batch = utterance, frames.shape[1:-1]
        self._guard.is_half_changed = False
        return y.reshape(len(y), *self._batch, self._layer.output_dim)

    @changes
    def flush(self) -> Array:
        """End the utterance: return its remaining outputs, and get ready for the next.

        If nothing was pushed, the result is an empty 2-D float32 array.
        """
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
            self._utterance = _Utterance.after(checks.as_matrix(kept))
            self._batch = kept.shape[1:-1]


class RestrictedAttentionStreams(_Streaming, names.ById[_Utterance]):
    """Utterances that start, advance and end independently, from `RestrictedAttention.streams`.

    Each open one keeps at most (left + right) * dilation frames.
    `len`, `in` and iteration are over their ids.
    """

    def __init__(self, layer: Geometry, edges: Edges) -> None:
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
