"""Paddle's multi-head attention: optional input projections, then fused attention on each head."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._core.options import checked
from fastattn._core.output import narrowed
from fastattn.fused._backward import attention_backward
from fastattn.fused._forward import attention
from fastattn.fused._operands import Operands
from fastattn.fused._options import DenseOptions
from fastattn.fused._passes import forward_into

Pair: TypeAlias = tuple[Array, Array]
Projections: TypeAlias = tuple[Pair, ...]
ProjectionsLike: TypeAlias = Sequence[Sequence[ArrayLike]]

_NAMES = "queries", "keys", "values"


def multi_head_attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    num_heads: int = 1,
    *,
    projections: ProjectionsLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Array:
    """Attend with (batch, length, width) arrays, in which each head owns an equal run of columns.

    There is no mask and no output projection.

    Args:
        projections: Three (weight, bias) pairs, which turn queries, keys and values into
            x @ weight + bias. Weights are square, and are cast to the type of the computation.
        dropout: The rate at which weights are zeroed. The rest are divided by 1 - dropout.
        seed: Chooses those weights. By default a new one is drawn.
    """
    inputs, heads = _checked_inputs(queries, keys, values, num_heads)
    dtype = checks.result_type(*inputs)
    if projections is not None:
        inputs = _project(inputs, _checked_projections(projections, inputs, dtype))
    output = np.empty(_output_shape(inputs), checks.result_type(*inputs))
    q, k, v, out = (_by_head(x, heads) for x in (*inputs, output))
    forward_into(Operands(q, k, v), checked({"dropout": dropout, "seed": seed}, DenseOptions), out)
    return narrowed(output, dtype)


def multi_head_attention_backward(
    grad: ArrayLike,
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    num_heads: int = 1,
    *,
    projections: ProjectionsLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[Array, Array, Array, Projections | None]:
    """Return the gradients for queries, keys, values and projections, redoing the forward pass.

    The last is three (dweight, dbias) pairs in the type of the computation, or None without
    projections. With dropout, `seed` must be that of the forward call.
    """
    inputs, heads = _checked_inputs(queries, keys, values, num_heads)
    grad = checks.floats("grad", grad)
    checks.expect_shape("grad", grad, _output_shape(inputs), "the output's")
    checks.expect_forward_seed(dropout, seed)
    dtype = checks.result_type(grad, *inputs)
    if projections is None:
        dq, dk, dv = _heads_backward(grad, inputs, heads, dtype, dropout, seed)
        return dq, dk, dv, None

    pairs = _checked_projections(projections, inputs, dtype)
    compute = checks.compute_type(dtype)
    inputs = [checks.readable(x, compute) for x in inputs]
    dprojected = _heads_backward(grad, _project(inputs, pairs), heads, compute, dropout, seed)
    dinputs, dpairs = [], []
    for x, (weight, _), dy in zip(inputs, pairs, dprojected, strict=True):
        dinputs.append(narrowed(_rows(dy) @ weight.T, dtype).reshape(x.shape))
        dpairs.append((_rows(x).T @ _rows(dy), _rows(dy).sum(0)))
    dq, dk, dv = dinputs
    return dq, dk, dv, tuple(dpairs)


def init_projections(key_size: int, value_size: int, *, seed: int | None = None) -> Projections:
    """Draw Paddle's initial float32 parameters: Xavier-uniform weights, and biases of zero."""
    key_size = checks.integer("key_size", key_size, 1)
    value_size = checks.integer("value_size", value_size, 1)
    rng = np.random.default_rng(None if seed is None else checks.seed("seed", seed))

    def draw(size: int) -> Pair:
        limit = math.sqrt(6 / (size + size))
        weight = rng.uniform(-limit, limit, (size, size))
        return weight.astype(np.float32), np.zeros(size, np.float32)

    return draw(key_size), draw(key_size), draw(value_size)


def _heads_backward(
    grad: Array, inputs: list[Array], heads: int, dtype: DType, dropout: float, seed: int | None
) -> list[Array]:
    """The gradients of attention on every head, written straight into the joined layout."""
    grad, q, k, v = (_by_head(checks.readable(x, dtype), heads) for x in (grad, *inputs))
    output, lse = attention(q, k, v, dropout=dropout, seed=seed, return_lse=True)
    gradients = [np.empty(x.shape, dtype) for x in inputs]
    dq, dk, dv = (_by_head(dx, heads) for dx in gradients)
    attention_backward(grad, q, k, v, output, lse, dropout=dropout, seed=seed, out=(dq, dk, dv))
    return gradients


def _by_head(x: Array, heads: int) -> Array:
    """(batch, length, heads * dim) as (batch, heads, length, dim). Splitting never copies."""
    batch, length, width = x.shape
    return x.reshape(batch, length, heads, width // heads).swapaxes(1, 2)


def _rows(x: Array) -> Array:
    """The batch as one matrix, so that a projection is one product."""
    batch, length, width = x.shape
    return x.reshape(batch * length, width)


def _project(inputs: list[Array], pairs: list[Pair]) -> list[Array]:
    projected = []
    for x, (weight, bias) in zip(inputs, pairs, strict=True):
        y = _rows(checks.readable(x, weight.dtype)) @ weight
        y += bias
        projected.append(y.reshape(x.shape))
    return projected


def _output_shape(inputs: list[Array]) -> tuple[int, ...]:
    queries, _, values = inputs
    return (*queries.shape[:2], values.shape[2])


def _checked_inputs(
    queries: ArrayLike, keys: ArrayLike, values: ArrayLike, num_heads: int
) -> tuple[list[Array], int]:
    """The three arrays and the number of heads. Faults are reported in Paddle's order."""
    given = queries, keys, values
    inputs = [checks.floats(name, x) for name, x in zip(_NAMES, given, strict=True)]
    for name, x in zip(_NAMES, inputs, strict=True):
        if x.ndim != 3:
            raise checks.wrong_shape(name, x, "(batch, length, width)")
    q, k, v = inputs
    if k.shape[2] != q.shape[2]:
        raise ValueError(f"keys must have the width of queries, {q.shape[2]}, got {k.shape[2]}")
    if v.shape[1] != k.shape[1]:
        raise ValueError(f"values must have the length of keys, {k.shape[1]}, got {v.shape[1]}")
    heads = checks.integer("num_heads", num_heads, 1)
    for name, x in ("keys", k), ("values", v):
        if x.shape[2] % heads:
            raise ValueError(
                f"{name} must have a width divisible by num_heads, {heads}, got {x.shape[2]}"
            )
    for name, x in ("keys", k), ("values", v):
        if len(x) != len(q):
            raise ValueError(f"{name} must have the batch size of queries, {len(q)}, got {len(x)}")
    return inputs, heads


def _checked_projections(projections: Any, inputs: list[Array], dtype: DType) -> list[Pair]:
    """The parameters in the compute type, for results of type `dtype`."""
    compute, pairs = checks.compute_type(dtype), []

    def parameter(name: str, value: ArrayLike, shape: tuple[int, ...], reason: str) -> Array:
        array = checks.floats(name, value)
        checks.expect_shape(name, array, shape, reason)
        return checks.readable(array, compute)

    _expect_items("projections", projections, 3, "three (weight, bias) pairs")
    for i, (x, pair) in enumerate(zip(inputs, projections, strict=True)):
        name, width, reason = f"projections[{i}]", x.shape[2], f"from the width of {_NAMES[i]}"
        _expect_items(name, pair, 2, "a (weight, bias) pair")
        weight = parameter(f"the weight of {name}", pair[0], (width, width), reason)
        pairs.append((weight, parameter(f"the bias of {name}", pair[1], (width,), reason)))
    return pairs


def _expect_items(name: str, value: object, count: int, form: str) -> None:
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} must be {form}, got {type(value).__name__}")
    if len(value) != count:
        raise ValueError(f"{name} must be {form}, got {len(value)} items")
