"""Kaldi's band attention at the sizes of its recipes, forward and backward."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

import fastattn
from benches.limits import copy_of
from benches.peers import has_avx512, load
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian
from fastattn import reference


@dataclass(frozen=True)
class Recipe:
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    shift: int
    rows: int  # of the output

    def __str__(self) -> str:
        return (
            f"{self.heads} heads, key {self.key_dim}, value {self.value_dim}, "
            f"{self.taps} taps, shift {self.shift}, {self.rows:,} rows"
        )

    def arrays(self) -> list[Array]:
        """Queries (their last `taps` columns are the bias), keys, values and an output's worth."""
        input_rows = self.rows + (self.taps - 1) * self.shift
        return gaussian(
            (self.rows, self.heads, self.key_dim + self.taps),
            (input_rows, self.heads, self.key_dim),
            (input_rows, self.heads, self.value_dim),
            (self.rows, self.heads, self.value_dim),
        )


def with_numpy(recipe: Recipe, queries: Array, keys: Array, values: Array) -> Call:
    """Two batched products over strided views of shape (rows, heads, taps, dim)."""

    def windows(x: Array) -> Array:
        row, head, column = x.strides
        shape = (recipe.rows, recipe.heads, recipe.taps, x.shape[-1])
        return as_strided(x, shape, (row, head, recipe.shift * row, column))

    q, bias = np.split(queries, [recipe.key_dim], axis=-1)
    k, v = windows(keys), windows(values)
    weights = np.empty_like(bias)
    out = np.empty((recipe.rows, recipe.heads, recipe.value_dim), np.float32)

    def call() -> tuple[Array, Array]:
        w = weights
        np.matmul(k, q[..., None], out=w[..., None])
        w *= recipe.key_dim**-0.5
        w += bias
        w -= w.max(-1, keepdims=True)
        np.exp(w, out=w)
        w /= w.sum(-1, keepdims=True)
        np.matmul(w[:, :, None], v, out=out[:, :, None])
        return out, w

    return call


def with_torch(recipe: Recipe, queries: Array, keys: Array, values: Array) -> Call:
    """A pass per tap, with the taps outermost so that the softmax runs along whole vectors."""
    torch = load("torch")
    q, bias = torch.from_numpy(queries).split([recipe.key_dim, recipe.taps], dim=-1)
    starts = range(0, recipe.taps * recipe.shift, recipe.shift)
    k, v = ([torch.from_numpy(x[i : i + recipe.rows]) for i in starts] for x in (keys, values))
    products, out = torch.empty_like(k[0]), torch.empty_like(v[0])
    logits, weights = torch.empty(2, recipe.taps, recipe.rows, recipe.heads)

    def call() -> tuple[Array, Array]:
        for tap, logit in zip(k, logits, strict=True):
            torch.sum(torch.mul(q, tap, out=products), -1, out=logit)
        logits.mul_(recipe.key_dim**-0.5).add_(bias.permute(2, 0, 1))
        torch.softmax(logits, 0, out=weights)
        torch.mul(v[0], weights[0, ..., None], out=out)
        for tap, weight in zip(v[1:], weights[1:], strict=True):
            out.addcmul_(tap, weight[..., None])
        return out.numpy(), weights.permute(1, 2, 0).numpy()

    return call


def forward(recipe: Recipe) -> Case:
    q, k, v, out = recipe.arrays()
    weights = q[..., recipe.key_dim :]  # stands in for their size
    return Case(
        ours=lambda: fastattn.restricted_attention(q, k, v, out=out),
        peers=[
            Peer("NumPy", lambda _: with_numpy(recipe, q, k, v), unpack=tuple),
            Peer("PyTorch", lambda _: with_torch(recipe, q, k, v), ["torch"], unpack=tuple),
        ],
        limit=copy_of(q, k, v, out, weights),
    )


def backward(recipe: Recipe) -> Case:
    q, k, v, grad = recipe.arrays()
    our_forward = partial(fastattn.restricted_attention, q, k, v, out=np.empty_like(grad))
    _, weights = our_forward()
    out = np.empty_like(q), np.empty_like(k), np.empty_like(v)
    return Case(
        ours=lambda: fastattn.restricted_attention_backward(grad, q, k, v, weights, out=out),
        peers=[Peer("our forward", lambda _: our_forward, unpack=None)],
        limit=copy_of(grad, q, k, v, weights, *out),
        expected=lambda: reference.restricted_attention_backward(grad, q, k, v, weights),
    )


def streams(count: int, frames: int) -> Case:
    """Every call continues the same streams, and so has as many outputs as frames."""
    layer = fastattn.RestrictedAttention(12, key_dim=40, value_dim=60, left=5, right=2)
    (x,) = gaussian((count * frames, layer.input_dim))
    ids, lengths, live = list(range(count)), np.full(count, frames), layer.streams()
    live.push(ids, x, lengths=lengths)

    def offline() -> Array:
        twice = [np.tile(own, (2, 1)) for own in np.split(x, count)]
        return np.concatenate([layer(own)[-frames - layer.right : -layer.right] for own in twice])

    return Case(
        ours=lambda: live.push(ids, x, lengths=lengths)[0],
        peers=[Peer("offline", lambda _: partial(layer, x), unpack=None)],
        expected=offline,
    )


# With the targets for AVX-512, and for narrower vectors.
RECIPES = [
    ("swbd", Recipe(heads=15, key_dim=40, value_dim=80, taps=8, shift=128, rows=6400), 5, 3.2),
    ("gigaspeech", Recipe(heads=30, key_dim=15, value_dim=30, taps=22, shift=128, rows=6912), 8, 6),
    ("utterance", Recipe(heads=12, key_dim=40, value_dim=60, taps=8, shift=1, rows=500), 7.5, 5.3),
]

ROWS = [
    Row(name, str(recipe), partial(forward, recipe), Target(wide if has_avx512() else narrow))
    for name, recipe, wide, narrow in RECIPES
] + [
    Row(f"{name}-backward", "within 2.5 forward passes", partial(backward, recipe), Target(1 / 2.5))
    for name, recipe, *_ in RECIPES
]
ROWS.append(Row("streams", "200 streams push 8 frames", partial(streams, 200, 8), Target(0.33)))
