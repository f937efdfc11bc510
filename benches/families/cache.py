"""Decoding from caches far larger than L3, small calls, and the example that generates text."""

import math
from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.families.integrations import pipeline
from benches.peers import has_avx512, load, missing
from benches.spec import Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian

SEQUENCES, KEYS, HEADS, KV_HEADS, DIM, PAGE = 16, 4096, 32, 8, 128, 32
IDS = list(range(SEQUENCES))
NEW_TOKENS = 64


def filled_cache(dtype: str, k: Any, v: Any) -> fastattn.PagedKVCache:
    """A page for each sequence in turn, so that no two of one sequence are neighbours."""
    dim = k.shape[-1]
    cache = fastattn.PagedKVCache(KV_HEADS, dim, dtype=dtype, page_size=PAGE)
    for at in range(0, KEYS, PAGE):
        rows = (x[:, :, at : at + PAGE].swapaxes(1, 2).reshape(-1, KV_HEADS, dim) for x in (k, v))
        cache.append(IDS, *rows, lengths=[PAGE] * SEQUENCES)
    return cache


def step(dtype: str, paged: bool, dim: int = DIM) -> Case:
    q, k, v = gaussian((SEQUENCES, HEADS, 1, dim), *[(SEQUENCES, KV_HEADS, KEYS, dim)] * 2)
    plain = partial(fastattn.attention, q, k, v)
    yardstick = [Peer("contiguous float32", lambda _: plain, unpack=lambda y: y[:, :, 0])]
    if paged:
        ours: Call = partial(filled_cache(dtype, k, v).attend, IDS, q[:, :, 0])
    else:
        cache = fastattn.KVCache(SEQUENCES, KV_HEADS, dim, dtype=dtype)
        cache.append(k, v)
        ours = lambda: fastattn.attention(q, cache.keys, cache.values)[:, :, 0]  # noqa: E731
    return Case(ours, yardstick, exact=lambda: plain()[:, :, 0])


def mixed() -> Case:
    q, k, v = gaussian((512 + 15, HEADS, DIM), *[(SEQUENCES, KV_HEADS, KEYS, DIM)] * 2)
    cache = filled_cache("float32", k, v)
    cache.truncate(0, 512)

    def apart() -> Any:
        return cache.attend([0], q[:512], lengths=[512]), cache.attend(IDS[1:], q[512:])

    together = partial(cache.attend, IDS, q, lengths=[512] + [1] * 15)
    return Case(together, [Peer("two calls", lambda _: apart, unpack=np.concatenate)])


def small() -> Case:
    q, k, v = gaussian((1, 12, 1, 64), (1, 12, 32, 64), (1, 12, 32, 64))

    def with_torch(_: int) -> Call:
        torch = load("torch")
        return partial(
            torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, (q, k, v))
        )

    return Case(partial(fastattn.attention, q, k, v), [Peer("PyTorch", with_torch, ["torch"])])


def adapter(keys: int) -> Case:
    torch = load("torch")
    arrays = gaussian((1, 9, 1, 64), *[(1, 3, keys, 64)] * 2)
    ours, theirs = (
        partial(module.scaled_dot_product_attention, *map(torch.tensor, arrays), enable_gqa=True)
        for module in (load("fastattn.integrations.torch"), torch.nn.functional)
    )
    return Case(ours, [Peer("PyTorch", lambda _: theirs)])


def generation() -> Case:
    example = load("examples.generate")
    model = example.Model("int8")
    model.end_token = None  # so that every contestant makes as many tokens
    prompt = model.tokenizer.encode(example.CHAT.format("Tell me a long story.")).ids

    def with_transformers(dtype: str, _: int) -> Call:
        theirs = load("transformers").AutoModelForCausalLM.from_pretrained(
            example.MODEL, dtype=dtype
        )
        limits = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return partial(theirs.generate, load("torch").tensor([prompt]), do_sample=False, **limits)

    peers = [
        Peer(f"generate, {dtype}", partial(with_transformers, dtype), unpack=None)
        for dtype in ("float32", "bfloat16")
    ]
    return Case(lambda: list(example.generate(model, [prompt], NEW_TOKENS)), peers)


def perplexity(quantize: str | None, cache: str, _: int) -> float:
    """On eight stretches of 512 tokens from Python's help topics."""
    model = load("examples.generate").Model(quantize, cache)
    losses = []
    for tokens in np.reshape(model.tokenizer.encode(pipeline.long_text()).ids[:4096], (8, 512)):
        logits = model.head(model.advance({"text": tokens}))[:-1]
        model.free("text")
        logits -= logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(511), tokens[1:]])
    return math.exp(np.mean(losses))


def perplexity_change(quantize: str | None, cache: str, threads: int) -> float:
    return 100 * (perplexity(quantize, cache, threads) / perplexity(None, "float32", threads) - 1)


ABOUT = f"{SEQUENCES} sequences of {KEYS:,} keys, {HEADS} heads on {KV_HEADS}, dim {DIM}"
TARGETS = {"float32": 0.9, "float16": 1.5, "bfloat16": 1.5, "int8": 2.6 if has_avx512() else 1.8}
ROWS: list[Benchmark] = [
    *(
        Row(f"paged-{dtype}", ABOUT, partial(step, dtype, True), Target(ratio))
        for dtype, ratio in TARGETS.items()
    ),
    *(
        Row(f"cache-{dtype}", "the same, in a KVCache", partial(step, dtype, False), Target(1.5))
        for dtype in ("float16", "bfloat16")
    ),
    Row(
        "paged-int8-64",
        "int8 pages, with heads of 64",
        partial(step, "int8", True, 64),
        Target(2.2 if has_avx512() else 1.8),
    ),
    Row("prompt-and-steps", "a prompt of 512 beside 15 decoding steps", mixed, Target(0.9)),
    Row("small-step", "(1, 12, 1, 64) on 32 keys", small, Target(1), threaded=False),
]
if not missing(["torch"]):
    about = "the PyTorch adapter, (1, 9, 1, 64) on 3 heads"
    ROWS += [
        Row(f"adapter-{keys}", f"{about} of {keys} keys", partial(adapter, keys), Target(ratio))
        for keys, ratio in {256: 0.8, 1024: 1.0}.items()
    ]
if not missing(["torch", "transformers", "ml_dtypes"]):
    ROWS.append(
        Row("generate", f"SmolLM2-135M in int8, {NEW_TOKENS} tokens", generation, Target(3))
    )
    ROWS += [
        Gauge(
            f"perplexity-{name}",
            "of SmolLM2-135M, over float32's",
            partial(perplexity_change, *types),
            "%",
            ceiling=5,
        )
        for name, types in {
            "weights": ("int8", "float32"),
            "cache": (None, "int8"),
            "both": ("int8", "int8"),
        }.items()
    ]
