"""What each score option costs, against our own call without it.

PyTorch has the same logits from compiled FlexAttention, and from a stored bias.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.memory import STATUS, in_fresh_process, resident_bytes
from benches.peers import load, missing
from benches.spec import Array, Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian
from fastattn import reference

HEADS, LENGTH, DIM, RADIUS = 8, 1024, 64, 128
FRAMES, MANY_FRAMES = 1500, 16_384  # of speech
# From a head, a query and a key, as tensors, to what the logit gains or whether it counts.
Rule = Callable[[Any, Any, Any], Any]


def with_flex(operands: list[Array], rule: Rule, hides: bool) -> Call:
    torch, flex = load("torch"), load("torch.nn.attention.flex_attention")
    options: dict[str, Any] = {"score_mod": lambda score, _, *at: score + rule(*at)}
    if hides:
        blocks = flex.create_block_mask(
            lambda _, h, i, j: rule(h, i, j), None, None, LENGTH, LENGTH, "cpu"
        )
        options = {"block_mask": blocks}
    return partial(
        torch.compile(flex.flex_attention, dynamic=False),
        *map(torch.from_numpy, operands),
        **options,
    )


def stored_bias(rule: Rule, hides: bool) -> Any:
    torch = load("torch")
    positions = torch.arange(LENGTH)
    values = rule(torch.arange(HEADS)[:, None, None], positions[:, None], positions)
    return (torch.where(values, 0, -torch.inf) if hides else values).expand(1, HEADS, -1, -1)


def with_stored_bias(operands: list[Array], rule: Rule, hides: bool) -> Call:
    torch = load("torch")
    attend = torch.nn.functional.scaled_dot_product_attention
    return partial(attend, *map(torch.from_numpy, operands), stored_bias(rule, hides))


def case(option: dict[str, Any], rule: Rule | None, hides: bool = False, **plain: Any) -> Case:
    *operands, out = gaussian(*[(1, HEADS, LENGTH, DIM)] * 4)
    attend = partial(fastattn.attention, *operands, out=out)
    peers = []
    if rule is not None:
        peers = [
            Peer("FlexAttention", lambda _: with_flex(operands, rule, hides), ["torch"]),
            Peer(
                "PyTorch, stored bias", lambda _: with_stored_bias(operands, rule, hides), ["torch"]
            ),
        ]
    return Case(
        partial(attend, **option),
        peers,
        expected=partial(reference.attention, *operands, **option),
        plain=partial(attend, **plain),
    )


def for_peers(array: Array) -> Any:
    return None if missing(["torch"]) else load("torch").from_numpy(array)


def alibi() -> Case:
    slopes = 2 ** -np.arange(1, HEADS + 1, dtype=np.float32)
    tensor = for_peers(slopes)
    return case({"alibi_slopes": slopes}, lambda h, i, j: -tensor[h] * (j - i).abs())


def relative() -> Case:
    (table,) = gaussian((HEADS, 2 * RADIUS + 1))
    tensor = for_peers(table)
    return case(
        {"relative_bias": table}, lambda h, i, j: tensor[h, (j - i).clamp(-RADIUS, RADIUS) + RADIUS]
    )


def sinks() -> Case:
    return case({"sinks": gaussian((HEADS,))[0]}, None)


def chunks() -> Case:
    def sees(_: Any, i: Any, j: Any) -> Any:
        return (j // 32 <= i // 32) & (j // 32 >= i // 32 - 4)

    return case({"chunk": (32, 4)}, sees, hides=True)


def causal_bias() -> Case:
    bias = np.triu(np.full((LENGTH, LENGTH), -np.inf, np.float32), 1)
    return case({"bias": bias}, lambda _, i, j: j <= i, hides=True, causal=True)


def with_shifted_products(operands: list[Array], table: Array) -> Call:
    """Each query's products with every distance, read along their diagonals as a bias."""
    torch = load("torch")
    q, k, v, positions = map(torch.from_numpy, (*operands, table))

    def attend() -> Any:
        products = (q * DIM**-0.5) @ positions.mT
        strides = *products.stride()[:2], 2 * FRAMES - 2, 1
        bias = products.as_strided((1, HEADS, FRAMES, FRAMES), strides, FRAMES - 1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)

    return attend


def relative_keys() -> Case:
    *operands, out, table = gaussian(*[(1, HEADS, FRAMES, DIM)] * 4, (HEADS, 2 * FRAMES - 1, DIM))
    attend = partial(fastattn.attention, *operands, out=out)
    return Case(
        partial(attend, relative_keys=table),
        [Peer("PyTorch, shifted", lambda _: with_shifted_products(operands, table), ["torch"])],
        expected=partial(reference.attention, *operands, relative_keys=table),
        plain=attend,
    )


def relative_keys_megabytes(threads: int) -> float:
    fastattn.set_num_threads(threads)
    shapes = *[(1, HEADS, MANY_FRAMES, DIM)] * 4, (HEADS, 2 * MANY_FRAMES - 1, DIM)
    q, k, v, out, table = gaussian(*shapes)
    before = resident_bytes("VmRSS")
    fastattn.attention(q, k, v, relative_keys=table, out=out)
    return (resident_bytes("VmHWM") - before) / 1e6


ROWS: list[Benchmark] = [
    Row("alibi", "(1, 8, 1024, 64), with alibi_slopes", alibi, Target(gain=0.92)),
    Row("relative", "the same, with a relative_bias of R = 128", relative, Target(gain=0.9)),
    Row("sinks", "the same, with sinks", sinks, Target(gain=0.95)),
    Row("chunks", "the same, with chunk=(32, 4)", chunks, Target(gain=5)),
    Row("causal-bias", "a bias of 0 and -inf, against causal=True", causal_bias, Target(gain=0.8)),
    Row("relative-keys", "(1, 8, 1500, 64), with Conformer's positions", relative_keys, Target(2)),
]
if STATUS.exists():
    about = f"peak memory beyond the arguments at {MANY_FRAMES:,} frames"
    read = partial(in_fresh_process, relative_keys_megabytes)
    ROWS.append(Gauge("relative-keys-memory", about, read, "MB", ceiling=100))
