"""Fused attention, forward, against PyTorch, ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.families.fused import with_onnxruntime, with_openvino, with_torch
from benches.families.fused.problem import Problem
from benches.limits import fma_peak
from benches.spec import Case, Peer, Row, Target, gaussian

Shape = tuple[int, int, int, int]  # batch, heads, queries, dim


def dense(shape: Shape, kv_heads: int = 0, keys: int = 0, **options: Any) -> Problem:
    batch, heads, queries, dim = shape
    kv_shape = (batch, kv_heads or heads, keys or queries, dim)
    q, k, v = gaussian(shape, kv_shape, kv_shape)
    return Problem(q, k, v, **options)


def padded(shape: Shape) -> Problem:
    batch, _, length, _ = shape
    return dense(shape, kv_lengths=np.random.default_rng(0).integers(16, length + 1, batch))


def biased(shape: Shape) -> Problem:
    batch, _, length, _ = shape
    return replace(dense(shape), bias=gaussian((batch, 1, length, length))[0])


def ragged(shape: Shape) -> Problem:
    """Lengths like those of sentences. The peers pad only to the longest one drawn."""
    batch, heads, cap, dim = shape
    lengths = np.random.default_rng(0).lognormal(3.3, 0.8, batch).clip(4, cap).astype(np.int64)
    return dense((batch, heads, int(lengths.max()), dim), kv_lengths=lengths, ragged=True)


def with_fastattn(problem: Problem) -> partial[Any]:
    q, k, v = map(problem.to_our_layout, (problem.q, problem.k, problem.v))
    out = np.empty_like(q)
    if problem.ragged:
        return partial(fastattn.ragged_attention, q, k, v, lengths=problem.kv_lengths, out=out)
    mask, bias, causal, window = problem.key_mask(), problem.bias, problem.causal, problem.window
    return partial(
        fastattn.attention, q, k, v, mask=mask, bias=bias, causal=causal, window=window, out=out
    )


def float32_peers(problem: Problem) -> list[Peer]:
    libraries = (with_torch, with_onnxruntime, with_openvino)
    return [peer for library in libraries for peer in library.peers(problem)]


def row(
    name: str,
    about: str,
    shape: Shape,
    target: Target,
    make: Callable[..., Problem] = dense,
    **options: object,
) -> Row:
    def build() -> Case:
        problem = make(shape, **options)
        return Case(with_fastattn(problem), float32_peers(problem), fma_peak(problem.flops()))

    return Row(name, f"{about} {shape}", build, target)


ROWS = [
    row("short", "Short sentences", (32, 12, 32, 32), Target(1.25)),
    row("minilm", "MiniLM", (8, 12, 128, 32), Target(1.25)),
    row("vit", "ViT", (8, 12, 197, 64), Target(1.1)),
    row("bert", "BERT", (2, 12, 512, 64), Target(1.1, share=0.88)),
    row("long", "Long", (1, 4, 2048, 64), Target(1.1, share=0.88)),
    row("bias", "With a bias", (8, 12, 128, 32), Target(1.15), biased),
    row("padded", "Padded keys", (16, 12, 256, 64), Target(1.4), padded),
    row("ragged", "Ragged sentences, up to", (128, 12, 256, 32), Target(2.5), ragged),
    row("causal", "Causal", (1, 8, 1024, 128), Target(1.4), causal=True),
    row("causal-gqa", "Causal, 3 key heads", (4, 9, 256, 64), Target(1.8), kv_heads=3, causal=True),
    row(
        "decode",
        "Decoding, 8 heads of 2,048 keys",
        (1, 32, 1, 128),
        Target(2.5),
        kv_heads=8,
        keys=2048,
    ),
    row("window", "Window of 129 keys", (1, 12, 2048, 64), Target(15), window=(64, 64)),
]
