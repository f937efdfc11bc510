"""The options that say what a logit is. csrc/fused/logit.h computes it."""

import math
import secrets
from typing import Annotated, TypedDict

from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn._core.options import Option, Options
from fastattn._core.output import narrowed_but_finite
from fastattn._kernels import AttentionProblem
from fastattn.fused._operands import Operands

RELATIVE_TABLES = "relative_keys", "relative_queries"  # which the backward pass cannot take
_SOFTCAP_RANGE = 1e-30, 1e30  # float32 holds these and their inverses


def _softcap(name: str, value: float) -> float:
    cap = checks.finite(name, value)
    if cap <= 0:
        raise ValueError(f"{name} must be positive, or None for no cap, got {cap}")
    return min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _bias(name: str, value: ArrayLike) -> Array:
    bias = checks.as_array(name, value)
    if not checks.is_float(bias.dtype):
        raise TypeError(f"{name} must be floating, got {bias.dtype.name}; pass booleans as mask")
    return bias


class ScoreOptions(TypedDict, total=False):
    """logit = softcap(scale * (q . k + relative terms)) + biases. `bind` checks the shapes."""

    scale: Annotated[float | None, Option("By default 1 / sqrt(dim).", checks.finite)]
    softcap: Annotated[
        float | None, Option("Turn each scaled score s into softcap * tanh(s / softcap).", _softcap)
    ]
    alibi_slopes: Annotated[
        ArrayLike | None,
        Option("(heads,) or (batch, heads). Adds -slope * abs(key - query).", checks.finite_floats),
    ]
    relative_bias: Annotated[
        ArrayLike | None,
        Option(
            "(heads, 2R + 1), or like q with that last axis. Adds table[clip(key - query) + R].",
            checks.floats,
        ),
    ]
    relative_keys: Annotated[
        ArrayLike | None,
        Option(
            "(heads or 1, 2R + 1, dim). Adds q . table[clip(key - query) + R] to q . k. "
            "It has no backward pass.",
            checks.floats,
        ),
    ]
    relative_queries: Annotated[
        ArrayLike | None, Option("Likewise, but adds k . table[...].", checks.floats)
    ]
    sinks: Annotated[
        ArrayLike | None,
        Option("(heads,). One more logit in each softmax and `lse`, with no value.", checks.floats),
    ]
    dropout: Annotated[
        float, Option("Zero weights at this rate p; divide the rest by 1 - p.", checks.rate, 0.0)
    ]
    seed: Annotated[int | None, Option("For dropout. By default a new one is drawn.", checks.seed)]


class DenseScoreOptions(ScoreOptions, total=False):
    bias: Annotated[
        ArrayLike | None, Option("Added to the scores, shaped as `mask`. -inf hides a key.", _bias)
    ]


def bind(
    options: Options, operands: Operands, problem: AttentionProblem, inputs: list[Array]
) -> None:
    """Give the problem its scoring, and add any array that it will read to `inputs`."""
    scale = checks.key_scale(options.get("scale"), operands.q.shape[-1])
    checks.expect_scale_to_fit(scale, operands.compute)
    # Scaling the queries is cheaper than scaling the scores, but above 1 it could overflow them.
    query_scale, score_scale = (1.0, scale) if abs(scale) > 1 else (scale, 1.0)
    parameters = score_scale, options.get("softcap", 0.0)  # in the order of logit.h
    if (bias := options.get("bias")) is not None:
        bias = _in_place(operands.per_score("bias", bias), operands, inputs)
    if (tables := options.get("relative_bias")) is not None:
        tables = _in_place(_tables_by_head(tables, operands), operands, inputs)
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = _copied(_slopes_by_entry(slopes, operands), operands)
    if (sinks := options.get("sinks")) is not None:
        checks.expect_shape("sinks", sinks, (operands.heads,), "one per head of q")
        sinks = _copied(sinks, operands)
    dropout = options.get("dropout", 0.0)
    seed = options.get("seed", secrets.randbits(64)) if dropout else 0
    problem.set_scoring(query_scale, parameters, bias, tables, slopes, sinks, dropout, seed)
    if "relative_keys" in options or "relative_queries" in options:
        keys, queries = (_vectors(x, options.get(x), operands, inputs) for x in RELATIVE_TABLES)
        problem.set_relative_tables(keys, queries)


def _in_place(bias: Array, operands: Operands, inputs: list[Array]) -> Array:
    """An array that may be large, and so is read where it lies if it can be."""
    inputs.append(operands.readable(narrowed_but_finite(bias, operands.compute)))
    return inputs[-1]


def _copied(per_head: Array, operands: Operands) -> Array:
    return narrowed_but_finite(per_head, operands.compute).astype(operands.compute)[..., None, None]


def _tables_by_head(tables: Array, operands: Operands) -> Array:
    """As (..., head, position, 2R + 1), with every broadcast axis cut to size 1."""
    heads, rows = (operands.heads,), operands.q.shape[:-1]
    if tables.shape[:-1] not in (heads, rows):
        form = f"({heads[0]}, 2R + 1) or ({', '.join(map(str, rows))}, 2R + 1)"
        raise checks.wrong_shape("relative_bias", tables, form)
    if tables.shape[-1] % 2 == 0:
        raise ValueError(
            "relative_bias must have an odd last axis, for the distances from -R to R, "
            f"got {tables.shape[-1]}"
        )
    tables = checks.without_repeats(tables)  # a constant table becomes one with R = 0
    if tables.ndim == 2:
        return tables[(None,) * (operands.q.ndim - 3)][..., None, :]
    return operands.by_head(tables)


def _vectors(
    name: str, table: Array | None, operands: Operands, inputs: list[Array]
) -> Array | None:
    """A table with a vector for each distance, in the compute type."""
    if table is None:
        return None
    heads, dim = operands.heads, operands.q.shape[-1]
    if table.ndim != 3 or len(table) not in (1, heads) or table.shape[2] != dim:
        raise checks.wrong_shape(name, table, f"({heads} or 1, 2R + 1, {dim})")
    if table.shape[1] % 2 == 0:
        raise ValueError(
            f"{name} must have an odd number of rows, for the distances from -R to R, "
            f"got {table.shape[1]}"
        )
    inputs.append(checks.readable(narrowed_but_finite(table, operands.compute), operands.compute))
    return inputs[-1]


def _slopes_by_entry(slopes: Array, operands: Operands) -> Array:
    heads = operands.heads
    if slopes.shape not in ((heads,), (*operands.batch, heads)):
        form = f"({heads},), or {(*operands.batch, heads)} with a row for each batch entry"
        raise checks.wrong_shape("alibi_slopes", slopes, form)
    return slopes.reshape(math.prod(slopes.shape[:-1]), heads)
