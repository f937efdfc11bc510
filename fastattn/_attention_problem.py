"""Checks the arguments of fused attention, and lays them out as the kernels take them."""

from __future__ import annotations

import secrets
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _checks
from fastattn._checks import FLOAT32, Array, DType
from fastattn._kernels import AttentionProblem, Split

Window: TypeAlias = "tuple[int | None, int | None] | None"
QueryOffset: TypeAlias = "ArrayLike | Literal['end'] | None"

_OPEN = -1  # a side of the window
_AT_START = np.zeros(1, np.int64)
_SOFTCAP_RANGE = 1e-30, 1e30  # float32 holds these and their inverses
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Problem:
    """The operands and the options that dense and ragged attention share."""

    def __init__(
        self,
        operands: tuple[Array, Array, Array],
        head_axis: int,
        causal: bool,
        window: Window,
        scale: float | None,
        softcap: float | None,
        dropout: float,
        seed: int | None,
        *other_data: Array,
    ) -> None:
        q, k, v = operands
        _checks.expect_shape("k", k, (*k.shape[:-1], q.shape[-1]), "the dim of q")
        _checks.expect_shape("v", v, (*k.shape[:-1], v.shape[-1]), "one per key")
        heads, key_heads = q.shape[head_axis], k.shape[head_axis]
        if heads % key_heads if key_heads else heads:
            raise ValueError(f"q must have a multiple of the {key_heads} heads of k, got {heads}")
        self.dtype = _checks.result_type(q, k, v, *other_data)
        self.compute = _checks.compute_type(self.dtype)
        self.q, self.k, self.v = self.readable(q), self.readable(k), self.readable(v)
        self.inputs = [self.q, self.k, self.v]
        self.output_shape = (*q.shape[:-1], v.shape[-1])
        self._left, self._right = window_sides(window, causal)
        self._scale = _checks.key_scale(scale, q.shape[-1])
        if abs(self._scale) > _FLOAT32_MAX and self.compute == FLOAT32:
            raise ValueError(f"scale must fit float32, which this call computes in, got {scale}")
        self._softcap = _softcap(softcap)
        self._dropout = _checks.rate("dropout", dropout)
        self._seed = 0 if seed is None else _checks.random_seed(seed)
        if self._dropout and seed is None:
            self._seed = secrets.randbits(64)

    def readable(self, array: Array) -> Array:
        """The array as the kernels can read it: in the compute type or, for float32, in 16 bits."""
        if array.itemsize == 2 and self.compute == FLOAT32:
            return _checks.readable(array, _checks.result_type(array))
        return _checks.readable(array, self.compute)

    def by_head(self, array: Array) -> Array:
        """View an array with the axes of q as the kernels' (..., head, position, dim)."""
        return array

    def for_kernels(self) -> AttentionProblem:
        q, k, v = map(self.by_head, (self.q, self.k, self.v))
        return AttentionProblem(
            self.compute.itemsize, q, k, v, self._scale, self._softcap, self._dropout, self._seed
        )


class DenseProblem(Problem):
    """Arrays are (..., heads, length, dim)."""

    def __init__(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        mask: ArrayLike | None,
        bias: ArrayLike | None,
        q_offset: QueryOffset,
        kv_lengths: ArrayLike | None,
        *options: Any,
    ) -> None:
        q, k, v = dense_operand("q", q), dense_operand("k", k), dense_operand("v", v)
        self._batch = q.shape[:-3]
        _checks.expect_shape("k", k, (*self._batch, *k.shape[-3:]), "the leading axes of q")
        super().__init__((q, k, v), -3, *options)
        self._scores_shape = (*q.shape[:-1], k.shape[-2])
        self._mask = None if mask is None else self._checked_mask(mask)
        self._bias = None if bias is None else self._checked_bias(bias)
        self._offsets = self._checked_offsets(q_offset)
        self._kv_lengths = None if kv_lengths is None else self._checked_lengths(kv_lengths)
        self.inputs += [x for x in (self._mask, self._bias) if x is not None]

    def for_kernels(self) -> AttentionProblem:
        problem = super().for_kernels()
        keys = None if self._kv_lengths is None else Split("kv_lengths", self._kv_lengths, True)
        problem.set_entries(None, keys, self._offsets, self._left, self._right)
        if self._mask is not None:
            problem.set_mask(self._mask)
        if self._bias is not None:
            problem.set_bias(self._bias)
        return problem

    def _per_score(self, name: str, array: Array) -> Array:
        """A mask or bias with the axes of the scores, every broadcast one cut to size 1."""
        full = self._scores_shape
        if array.ndim not in (2, len(full)):
            form = f"(queries, keys) or have the {len(full)} axes of q"
            hint = (
                "that would line up with the wrong axes, so insert axes of size 1, as in "
                f"{name}[:, None, None, :] for one row of keys per batch entry"
            )
            raise _checks.wrong_shape(name, array, form, hint)
        shape = (1,) * (len(full) - array.ndim) + array.shape
        if any(size not in (1, needed) for size, needed in zip(shape, full, strict=True)):
            raise ValueError(f"{name} must have axes of size 1 or as in {full}, got {array.shape}")
        return _checks.without_repeats(array)[(None,) * (len(full) - array.ndim)]

    def _checked_mask(self, value: ArrayLike) -> Array:
        mask = _checks.as_array("mask", value)
        if mask.dtype != np.bool_:
            raise TypeError(
                f"mask must be boolean, with True to attend, got {mask.dtype.name}; "
                "pass mask != 0, or pass numbers to add to the scores as bias"
            )
        return _checks.readable(self._per_score("mask", mask), mask.dtype)

    def _checked_bias(self, value: ArrayLike) -> Array:
        bias = _checks.as_array("bias", value)
        if not _checks.is_float(bias.dtype):
            raise TypeError(
                f"bias must be floating, got {bias.dtype.name}; pass booleans as mask instead"
            )
        bias = self._per_score("bias", bias)
        if bias.itemsize > self.compute.itemsize:
            bias = _narrowed_but_finite(bias, self.compute)
        return self.readable(bias)

    def _per_entry(self, name: str, value: ArrayLike) -> Array:
        array = _checks.integers(name, value)
        if array.shape != (self._batch or (1,)):
            _checks.expect_shape(name, array, self._batch, "one per batch entry")
        return array.flatten()  # a copy, so that it stays as it was checked

    def _checked_offsets(self, q_offset: QueryOffset) -> Array | None:
        queries, keys = self._scores_shape[-2:]
        if q_offset is None:
            if queries != keys and (self._left, self._right) != (_OPEN, _OPEN):
                raise ValueError(
                    f"q_offset must be given for causal or windowed attention of {queries} queries "
                    f"on {keys} keys: 0 aligns the first query with the first key, as PyTorch "
                    "does, and 'end' the last with the last, as a cache needs"
                )
            return _AT_START
        if isinstance(q_offset, str):
            if q_offset != "end":
                raise ValueError(f"q_offset must be integers or 'end', got {q_offset!r}")
            return None
        offsets = _checks.integers("q_offset", q_offset)
        return self._per_entry("q_offset", offsets) if offsets.ndim else offsets.reshape(1)

    def _checked_lengths(self, value: ArrayLike) -> Array:
        lengths = self._per_entry("kv_lengths", value)
        _checks.entry_lengths("kv_lengths", lengths, lengths.size, self._scores_shape[-1])
        return lengths


class RaggedProblem(Problem):
    """Arrays are (tokens, heads, dim)."""

    def __init__(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        lengths: ArrayLike | None,
        offsets: ArrayLike | None,
        kv_lengths: ArrayLike | None,
        kv_offsets: ArrayLike | None,
        *options: Any,
    ) -> None:
        q, k, v = _ragged_operand("q", q), _ragged_operand("k", k), _ragged_operand("v", v)
        super().__init__((q, k, v), 1, *options)
        self._queries = self._keys = _checks.split_rows(len(q), lengths, offsets)
        if kv_lengths is not None or kv_offsets is not None:
            self._keys = _checks.split_rows(len(k), kv_lengths, kv_offsets, "kv_")
        elif len(k) != len(q):
            raise ValueError(
                f"k must have the {len(q)} tokens of q, unless kv_lengths or kv_offsets divides "
                f"it, got {len(k)}"
            )
        if self._keys.count != self._queries.count:
            name = "kv_offsets" if kv_lengths is None else "kv_lengths"
            raise ValueError(
                f"{name} must make the {self._queries.count} sequences that the queries have, "
                f"got {self._keys.count}"
            )

    def by_head(self, array: Array) -> Array:
        return by_head(array)

    def for_kernels(self) -> AttentionProblem:
        problem = super().for_kernels()
        problem.set_entries(self._queries, self._keys, None, self._left, self._right)
        return problem


def dense_operand(name: str, value: ArrayLike) -> Array:
    """View q, k or v."""
    array = _checks.floats(name, value)
    if array.ndim < 3:
        hint = f"for a single head, pass {name}[None]"
        raise _checks.wrong_shape(name, array, "(..., heads, length, dim)", hint)
    return array


def _ragged_operand(name: str, value: ArrayLike) -> Array:
    array = _checks.floats(name, value)
    if array.ndim != 3:
        raise _checks.wrong_shape(name, array, "(tokens, heads, dim)")
    return array


def by_head(ragged: Array) -> Array:
    """View (tokens, heads, dim) as the kernels' (head, position, dim)."""
    return ragged.swapaxes(0, 1)


def window_sides(window: Window, causal: bool) -> tuple[int, int]:
    """How many keys a query sees to its left and right, with -1 for no limit."""
    # Truth is not enough: in other libraries, a string or a number here names a kind of mask.
    if _checks.flag("causal", causal) != causal:
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if window is None:
        return _OPEN, 0 if causal else _OPEN
    hint = "window must be (left, right), the keys seen on each side, with None for no limit"
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"{hint}, got {window!r}")
    sides = [None if side is None else _checks.integer("window", side) for side in window]
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"{hint}, got {window!r}")
    left, right = (_OPEN if side is None else side for side in sides)
    return left, 0 if causal else right


def _softcap(softcap: float | None) -> float:
    if softcap is None:
        return 0.0
    cap = _checks.finite("softcap", softcap)
    if cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {cap}")
    return min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _narrowed_but_finite(bias: Array, dtype: DType) -> Array:
    """A finite bias must not round to an infinite one, which would hide its key."""
    limit = np.finfo(dtype).max
    narrow = np.empty(bias.shape, dtype)
    with np.errstate(under="ignore"):
        np.clip(bias, -limit, limit, out=narrow, casting="same_kind")
    np.copyto(narrow, bias, casting="same_kind", where=np.isinf(bias))
    return narrow
