"""Ten times the work should take at most ten times the time, and ten times the memory.

Every family is here except `tiny`, which measures the cost that does not grow. Those bound by
memory are given `out`, or page faults would be most of what is timed.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import fastattn
from benches.embedders import OURS, corpus
from benches.families.sequence.lists import scattered
from benches.memory import STATUS, in_fresh_process, resident_bytes
from benches.peers import load, missing
from benches.spec import Array, Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian

FACTOR = 10

Bind = Callable[[int], Call]  # binds a call to data whose work is proportional to its argument


def band_operands(times: int) -> list[Array]:
    rows = 6000 * times
    return gaussian((rows, 8, 47), (rows + 18, 8, 40), (rows + 18, 8, 80))


def band(times: int) -> Call:
    q, k, v = band_operands(times)
    return partial(fastattn.restricted_attention, q, k, v, out=np.empty_like(v[: len(q)]))


def band_grad(times: int) -> Call:
    q, k, v = band_operands(times)
    output, weights = fastattn.restricted_attention(q, k, v)
    out = np.empty_like(q), np.empty_like(k), np.empty_like(v)
    return partial(fastattn.restricted_attention_backward, output, q, k, v, weights, out=out)


def softmax(times: int) -> Call:
    lengths = np.tile(np.arange(1, 201), 200 * times)
    (x,) = gaussian((lengths.sum(),))
    return partial(fastattn.sequence_softmax, x, lengths=lengths, out=np.empty_like(x))


def lists(times: int) -> Call:
    lengths, rows, nodes = scattered(20_000 * times, 16, 16, 200)
    q, k, v, out = gaussian(*[(nodes, 6, 16)] * 4)
    return lambda: fastattn.sparse_attention(q, k, v, rows, lengths=lengths, out=out)


def lists_sum(times: int) -> Call:
    nodes, edges = 20_000 * times, 300_000 * times
    rows, index = np.random.default_rng(0).integers(0, nodes, (2, edges))
    x, weights, out = gaussian((nodes, 4, 32), (edges, 4), (nodes, 4, 32))
    return lambda: fastattn.sequence_sum(
        x, rows=rows, weights=weights, index=index, count=nodes, out=out
    )


def mask(times: int) -> Call:
    entries = np.arange(256 * times + 1)
    (scores,) = gaussian((128 * 256 * times, 128))
    return partial(
        fastattn.attention_padding_mask,
        scores,
        offsets=128 * entries,
        source_offsets=100 * entries,
        mask_value=-1e9,
        out=np.empty_like(scores),
    )


def attention(times: int) -> Call:
    q, k, v = gaussian(*[(4 * times, 12, 512, 64)] * 3)
    return partial(fastattn.attention, q, k, v)


def ragged(times: int) -> Call:
    lengths = np.tile(np.arange(4, 100), times)
    q, k, v = gaussian(*[(lengths.sum(), 12, 32)] * 3)
    return partial(fastattn.ragged_attention, q, k, v, lengths=lengths)


def window(times: int) -> Call:
    q, k, v = gaussian(*[(1, 12, 2048 * times, 64)] * 3)
    return partial(fastattn.attention, q, k, v, window=(64, 64))


def decoding(times: int) -> Call:
    q, k, v = gaussian((1, 32, 1, 128), *[(1, 8, 4096 * times, 128)] * 2)
    return partial(fastattn.attention, q, k, v)


def backward(times: int) -> Call:
    grad, q, k, v = gaussian(*[(2 * times, 12, 512, 64)] * 4)
    output, lse = fastattn.attention(q, k, v, return_lse=True)
    return partial(fastattn.attention_backward, grad, q, k, v, output, lse)


def linear(times: int) -> Call:
    project = fastattn.nn.Linear(768, 768)
    project(*gaussian((1, 768)))  # draws and packs the weights
    return partial(project, *gaussian((4096 * times, 768)))


def layer(times: int) -> Call:
    encoder = fastattn.nn.TransformerEncoderLayer(384, 1536, 12)
    encoder(*gaussian((1, 1, 384)))  # draws and packs the weights
    return partial(encoder, *gaussian((2048 * times, 384)), lengths=[128] * (16 * times))


def adapter(times: int) -> Call:
    q, k, v = map(load("torch").from_numpy, gaussian(*[(8 * times, 12, 128, 32)] * 3))
    return partial(load("fastattn.integrations.torch").scaled_dot_product_attention, q, k, v)


def embedder(times: int) -> Call:
    embed = OURS.start(fastattn.get_num_threads(), False)
    return partial(embed, corpus("sentences")[:32] * times)


NEEDS: dict[Bind, Sequence[str]] = {adapter: ["torch"], embedder: OURS.packages}


def timed(bind: Bind) -> Case:
    """The yardstick is ten small calls, so linear time is a ratio of 1.

    Each has its own data: one call repeated would run from the cache, which no large call can.
    """
    calls = [bind(1) for _ in range(FACTOR)]

    def in_turn() -> None:
        for call in calls:
            call()

    return Case(bind(FACTOR), [Peer(f"{FACTOR} small calls", lambda _: in_turn, unpack=None)])


def peak_bytes(bind: Bind, times: int, threads: int) -> int:
    """The most that is resident for the inputs and one call."""
    for package in NEEDS.get(bind, ()):  # counted, an import would hide the growth
        load(package)
    fastattn.set_num_threads(threads)
    before = resident_bytes("VmRSS")
    bind(times)()
    return resident_bytes("VmHWM") - before


def embedder_peak_bytes(times: int, threads: int) -> int:
    """The most that one call adds to a loaded model, whose own size would hide the growth."""
    embed, texts = OURS.start(threads, False), corpus("sentences")
    embed(texts[:1])  # starts the threads
    with suppress(AttributeError):  # glibc keeps what loading freed, and the call would reuse it
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    embed(texts * times)  # several full batches, so that even the small call takes megabytes
    return resident_bytes("VmHWM") - before


def memory_growth(bind: Bind, threads: int) -> float:
    measure = embedder_peak_bytes if bind is embedder else partial(peak_bytes, bind)
    small, large = (in_fresh_process(measure, times, threads) for times in (1, FACTOR))
    return large / small


KERNELS = (band, band_grad, softmax, mask, attention, ragged, window, decoding, backward)
BINDS = {
    f"tenfold-{bind.__name__.replace('_', '-')}": bind
    for bind in (*KERNELS, lists, lists_sum, linear, layer, adapter, embedder)
    if not missing(NEEDS.get(bind, ()))
}

ROWS: list[Benchmark] = [
    Row(name, "time per unit of work", partial(timed, bind), Target(0.85))
    for name, bind in BINDS.items()
]
if STATUS.exists():
    ROWS += [
        Gauge(
            f"{name}-memory",
            "peak memory at ten times the work",
            partial(memory_growth, bind),
            "times",
            ceiling=1.05 * FACTOR,  # pages round
        )
        for name, bind in BINDS.items()
    ]
