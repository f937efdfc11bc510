"""PyTorch's scaled_dot_product_attention: on the whole batch, and a sequence at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benches.families.fused.problem import Problem
from benches.peers import load
from benches.spec import Array, Call, Peer


def peers(problem: Problem) -> Iterator[Peer]:
    yield Peer("PyTorch", lambda _: _batched(problem), ["torch"], problem.to_our_layout)
    if (lengths := problem.kv_lengths) is not None:
        join = partial(_join, problem)
        yield Peer("PyTorch loop", lambda _: _looped(problem, lengths), ["torch"], join)


def bfloat16_peers(problem: Problem) -> Iterator[Peer]:
    """Converting the tensors is not timed."""

    def unpack(output: Any) -> Array:
        return problem.to_our_layout(output.float())

    yield Peer("PyTorch bfloat16", lambda _: _batched(problem, "bfloat16"), ["torch"], unpack)


def _batched(problem: Problem, dtype: str = "float32") -> Call:
    torch = load("torch")

    def tensor(array: Array) -> Any:
        return torch.from_numpy(array).to(getattr(torch, dtype))

    mask = problem.additive_mask()
    return partial(
        torch.nn.functional.scaled_dot_product_attention,
        *map(tensor, (problem.q, problem.k, problem.v)),
        attn_mask=None if mask is None else tensor(mask),
        is_causal=problem.causal,
        enable_gqa=problem.group > 1,
    )


def _looped(problem: Problem, lengths: Array) -> Call:
    """Neither cutting the sequences out nor joining the results is timed."""
    torch = load("torch")
    attend = torch.nn.functional.scaled_dot_product_attention
    q, k, v = (torch.from_numpy(x).split(1) for x in (problem.q, problem.k, problem.v))
    entries = [
        [x.contiguous() for x in (q[b][:, :, :rows], k[b][:, :, :keys], v[b][:, :, :keys])]
        for b, keys in enumerate(lengths)
        for rows in [keys if problem.ragged else None]
    ]
    return lambda: [attend(*entry) for entry in entries]


def _join(problem: Problem, outputs: list[Any]) -> Array:
    if problem.ragged:
        return np.concatenate([output.numpy()[0].swapaxes(0, 1) for output in outputs])
    return np.concatenate([output.numpy() for output in outputs])
