"""Problems for the tests of fused attention: small fixed ones, and drawn ones with their oracle."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from support import Arrays, guarded, normal, widen

RELATIVE_TABLES = "relative_keys", "relative_queries"
LOWEST = float(np.finfo(np.float32).min)
EDGES = [8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096]


def column(values):
    return np.array(values, np.float32).reshape(1, -1, 1)


def ones(*shape):
    return np.ones(shape, np.float32)


def operands(dtype=np.float32, queries=19, keys=23):
    rng = np.random.default_rng(0)
    shapes = (2, 4, queries, 9), (2, 2, keys, 9), (2, 2, keys, 5)
    return [normal(rng, shape, dtype) for shape in shapes]


def ragged_operands():
    return [x[0].swapaxes(0, 1) for x in operands(keys=19)]


# Sizes and options come from the example's seeded generator: Hypothesis's own draws favour small
# and repeated values, which seldom reach a second tile.


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng, high):
    """Any size up to `high`, a small one, or one on or beside a tile's edge."""
    edge = pick(rng, *(edge for edge in EDGES if edge < high)) + rng.integers(-1, 2)
    return int(pick(rng, rng.integers(1, high + 1), edge, edge, rng.integers(1, 8)))


def draw_dims(rng):
    """Query heads, key heads, key dim and value dim."""
    kv_heads, dim = pick(rng, 1, 1, 2), size(rng, 150)
    group = pick(rng, 1, 1, 2, 3, 4, 7 // kv_heads)
    return group * kv_heads, kv_heads, dim, pick(rng, dim, size(rng, 150))


def draw_shared_options(rng, keys):
    """The options that dense and ragged calls have in common."""
    window = tuple(pick(rng, None, 0, size(rng, 40), int(rng.integers(keys + 1))) for _ in range(2))
    chunk = size(rng, 150)
    return {
        "causal": pick(rng, False, True),
        "window": pick(rng, None, None, window),
        "chunk": pick(rng, None, None, None, chunk, (chunk, pick(rng, None, 0, 1, 4))),
        "scale": pick(rng, None, None, None, None, 0, -0.3, 2.0),
        "softcap": pick(rng, None, None, None, 0.7, 30.0),
    }


def draw_score_options(rng, rows, heads, entries):
    """ALiBi, relative bias and sinks, for a q that is (*rows, dim)."""
    options = {}
    if rng.random() < 0.3:
        options["alibi_slopes"] = 2 ** rng.uniform(-9, -2, (*pick(rng, (), entries), heads))
    if rng.random() < 0.3:
        radius = pick(rng, 0, size(rng, 20), size(rng, 200))
        table = rng.standard_normal((*pick(rng, (heads,), rows), 2 * radius + 1))
        table[rng.random(table.shape) < pick(rng, 0, 0, 0.2)] = -np.inf
        options["relative_bias"] = table
    if rng.random() < 0.3:
        options["sinks"] = rng.choice([-np.inf, -3, 0.5, 2, 6], heads)
    types = np.float32, np.float32, np.float64, np.float16
    return {
        name: guarded(x.astype(pick(rng, *types)), side=pick(rng, "start", "end"))
        for name, x in options.items()
    }


def draw_relative_tables(rng, heads, dim, names=None):
    """The tables in `names`, or by default any or none."""
    tables = {}
    for name in [x for x in RELATIVE_TABLES if rng.random() < 0.25] if names is None else names:
        radius = pick(rng, 0, size(rng, 20), size(rng, 200), size(rng, 600))
        table = rng.standard_normal((pick(rng, 1, heads), 2 * radius + 1, dim)) / 4
        table = table.astype(pick(rng, np.float32, np.float32, np.float64, np.float16))
        tables[name] = guarded(table, side=pick(rng, "start", "end"))[:, :: pick(rng, 1, 1, -1)]
    return tables


def draw_pattern(rng, scores):
    """A mask in any form that broadcasts to the shape `scores`."""
    shape = [pick(rng, 1, n) for n in scores[:-1]] + [pick(rng, 1, *[scores[-1]] * 7)]
    shape = pick(rng, shape, shape, shape[-2:])
    i, j = np.ogrid[: shape[-2], : shape[-1]]
    first, last = np.sort(rng.integers(0, shape[-1] + 1, (2, *shape[:-1], 1)), axis=0)
    in_range, holes = (first <= j) & (j < last), rng.random(shape) < pick(rng, 0.05, 0.5, 0.99)
    causal = j <= i + shape[-1] - shape[-2]
    padding = j >= first[..., :1, :]
    kinds = in_range, padding, ~padding, causal, causal & padding, holes, in_range & holes
    return np.broadcast_to(pick(rng, *kinds), shape).copy()


def draw_bias(rng, scores):
    pattern = draw_pattern(rng, scores)
    bias = np.where(pattern | pick(rng, False, True), rng.standard_normal(pattern.shape), -np.inf)
    return bias.astype(pick(rng, np.float32, np.float32, np.float64, np.float16))


@dataclass
class Problem:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: dict

    def run(self, **extra):
        return fastattn.attention(self.q, self.k, self.v, return_lse=True, **self.options, **extra)

    def exact(self):
        return reference.attention(*widen(self.q, self.k, self.v), return_lse=True, **self.options)

    def visible(self):
        options = dict(self.options)
        for name in {"bias", "relative_bias"} & set(options):
            options[name] = np.where(options[name] == -np.inf, -np.inf, 0)
        options.update(alibi_slopes=None, sinks=None, relative_keys=None, relative_queries=None)
        return reference.attention_weights(*widen(self.q[..., :0], self.k[..., :0]), **options) > 0

    def unseen(self):
        """The keys that no query sees, as (..., kv_heads, keys)."""
        visible = self.visible()
        return ~visible.reshape(*self.k.shape[:-2], -1, visible.shape[-1]).any(-2)

    def error_unit(self):
        """16 * eps * S, where S is the largest |scale| * sum|q * k| + |biases| in view, or 1."""
        q, k = map(np.abs, widen(self.q, self.k))
        k = np.repeat(k, q.shape[-3] // k.shape[-3], -3)
        scale = self.options["scale"]
        scale = q.shape[-1] ** -0.5 if scale is None else abs(scale)
        places = {name: self.options.get(name) for name in ("q_offset", "kv_lengths")}
        tables = {x: np.abs(self.options[x]) for x in RELATIVE_TABLES if x in self.options}
        sizes = reference._attention._logits(q, k, scale=scale, **places, **tables)[0][..., :-1]
        sizes = np.abs(sizes) + np.abs(self.options.get("bias", 0))
        for name in {"alibi_slopes", "relative_bias"} & set(self.options):
            alone = {name: self.options[name], **places}
            sizes += np.abs(
                reference._attention._logits(q[..., :0], k[..., :0], **alone)[0][..., :-1]
            )
        eps = np.finfo(np.float64 if self.q.itemsize == 8 else np.float32).eps
        return 16 * float(eps) * sizes.max(where=self.visible(), initial=1)

    def check(self, output, lse):
        expected, expected_lse = self.exact()
        unit, empty = self.error_unit(), expected_lse == -np.inf
        assert output.dtype.name == self.q.dtype.name
        assert_within(output, expected, unit * np.abs(*widen(self.v)).max(initial=0))
        assert (lse.shape, lse.itemsize) == (expected_lse.shape, max(4, output.itemsize))
        assert np.array_equal(lse == -np.inf, empty)
        assert_within(lse[~empty], expected_lse[~empty], unit)
        assert not output[empty].any()

    def entry(self, index):
        """One batch entry, as a call of its own."""
        options = dict(self.options)
        for name in ("q_offset", "kv_lengths"):
            if np.ndim(options.get(name)):
                options[name] = int(options[name][index])
        for name in ("mask", "bias"):
            if np.ndim(array := options.get(name)) > 2:
                options[name] = np.broadcast_to(array, self.q.shape[:-3] + array.shape[-3:])[index]
        for name, shared_rank in ("alibi_slopes", 1), ("relative_bias", 2):
            if np.ndim(options.get(name)) > shared_rank:
                options[name] = options[name][index]
        return Problem(self.q[index], self.k[index], self.v[index], options)


def assert_within(got, expected, bound):
    """The error is at most `bound`, plus the rounding of the result's type."""
    assert got.shape == expected.shape
    limits = ml_dtypes.finfo(got.dtype)
    rounding = float(limits.eps) * np.maximum(np.abs(expected), float(limits.tiny))
    excess = np.abs(got.astype(np.float64) - expected) - rounding
    assert excess.max(initial=0) <= bound


def draw_problem(arrays, decoding, batches=((), (1,), (2,), (2,), (2, 1), (1, 2)), tables=None):
    rng = arrays.rng
    batch, (heads, kv_heads, dim, value_dim) = pick(rng, *batches), draw_dims(rng)
    if decoding:
        queries, keys = pick(rng, 1, int(rng.integers(1, 9))), size(rng, 5000)
        if keys > 1100:  # Keeps the reference quick.
            kv_heads, heads, dim, value_dim = 1, heads // kv_heads, min(dim, 65), min(value_dim, 65)
    else:
        queries = size(rng, 300)
        keys = pick(rng, queries, size(rng, 400))
    scores = (*batch, heads, queries, keys)
    options = draw_shared_options(rng, keys)
    options |= draw_score_options(rng, scores[:-1], heads, batch)
    options |= draw_relative_tables(rng, heads, dim, tables)
    offsets = rng.integers(-queries, keys + 2, batch)
    plain = None if queries == keys else keys - queries
    options["q_offset"] = pick(rng, plain, "end", "end", offsets, int(offsets.flat[0]))
    if rng.random() < 0.4:
        options["kv_lengths"] = rng.integers(0, keys + 1, batch)
    if rng.random() < 0.4:
        options["mask"] = pick(rng, guarded, guarded, np.asfortranarray)(draw_pattern(rng, scores))
    if rng.random() < 0.4:
        options["bias"] = guarded(draw_bias(rng, scores), side=pick(rng, "start", "end"))
    drawn = scores, kv_heads, dim, value_dim, options
    arrays.draw(st.just(drawn), label="scores, dims and options")
    q = arrays.input(*batch, heads, queries, dim)
    k, v = (arrays.input(*batch, kv_heads, keys, n) for n in (dim, value_dim))
    return Problem(q, k, v, options)


@dataclass
class RaggedProblem:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: dict
    split: dict  # The keywords that divide the rows.
    starts: np.ndarray
    kv_starts: np.ndarray

    def sequences(self):
        """Each sequence's query rows, its key rows, and the dense call that it amounts to."""
        for i in range(len(self.starts) - 1):
            rows, keys = slice(*self.starts[i : i + 2]), slice(*self.kv_starts[i : i + 2])
            own = heads_first(self.q[rows], self.k[keys], self.v[keys])
            options = self.options_for(i) | {"q_offset": "end"}
            if np.ndim(options.get("relative_bias")) == 3:
                (options["relative_bias"],) = heads_first(options["relative_bias"])
            yield rows, keys, Problem(*own, options)

    def options_for(self, i):
        """Those of a ragged call on sequence i alone."""
        options = dict(self.options)
        if np.ndim(options.get("alibi_slopes")) == 2:
            options["alibi_slopes"] = options["alibi_slopes"][i]
        if np.ndim(options.get("relative_bias")) == 3:
            options["relative_bias"] = options["relative_bias"][slice(*self.starts[i : i + 2])]
        return options


def heads_first(*arrays):
    return tuple(x.swapaxes(0, 1) for x in arrays)


def draw_ragged_problem(arrays, *, max_sequences, max_queries, max_keys, tables=None):
    rng = arrays.rng
    heads, kv_heads, dim, value_dim = draw_dims(rng)
    count = rng.integers(1, max_sequences + 1)
    lengths = [pick(rng, 0, 1, size(rng, 40), size(rng, max_queries)) for _ in range(count)]
    kv_lengths = pick(rng, None, [pick(rng, 0, n, size(rng, max_keys)) for n in lengths])
    starts, kv_starts = np.cumsum([0, *lengths]), np.cumsum([0, *(kv_lengths or lengths)])
    split = pick(rng, {"lengths": lengths}, {"offsets": starts})
    if kv_lengths:
        split |= pick(rng, {"kv_lengths": kv_lengths}, {"kv_offsets": kv_starts})
    options = draw_shared_options(rng, 200)
    options |= draw_score_options(rng, (starts[-1], heads), heads, (count,))
    options |= draw_relative_tables(rng, heads, dim, tables)
    drawn = heads, kv_heads, dim, value_dim, split, options
    arrays.draw(st.just(drawn), label="dims and options")
    q = arrays.input(starts[-1], heads, dim)
    k, v = (arrays.input(kv_starts[-1], kv_heads, n) for n in (dim, value_dim))
    return RaggedProblem(q, k, v, options, split, starts, kv_starts)


def spoil(rng, array, where):
    """A copy with values at `where` that would show in any result that they reached."""
    array = array.copy()
    array[where] = rng.choice([np.nan, np.inf, -np.inf, 6e4], array[where].shape)
    return guarded(array)


def seeded_arrays(data, dtype=None):
    arrays = Arrays(data) if dtype is None else Arrays(data, st.just(dtype))
    # Hypothesis often repeats a seed, so mix in the type and a second draw.
    salt = [ord(arrays.dtype.char), data.draw(st.integers(0, 2**32), label="salt")]
    arrays.rng = np.random.default_rng([arrays.rng.integers(2**32), *salt])
    return arrays
