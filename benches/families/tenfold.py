"""Ten times the work should take at most ten times the time, and ten times the memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import fastattn
from benches.families.growth import STATUS, resident_bytes
from benches.spec import Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian

FACTOR = 10

# Each function binds a call to data whose work is proportional to `times`.


def band(times: int) -> Call:
    rows = 6000 * times
    arrays = gaussian((rows, 8, 47), (rows + 18, 8, 40), (rows + 18, 8, 80))
    return partial(fastattn.restricted_attention, *arrays)


def softmax(times: int) -> Call:
    lengths = np.tile(np.arange(1, 201), 200 * times)
    return partial(fastattn.sequence_softmax, *gaussian((lengths.sum(),)), lengths=lengths)


def mask(times: int) -> Call:
    entries = np.arange(256 * times + 1)
    return partial(
        fastattn.attention_padding_mask,
        *gaussian((128 * 256 * times, 128)),
        offsets=128 * entries,
        source_offsets=100 * entries,
        mask_value=-1e9,
    )


def attention(times: int) -> Call:
    q, k, v = gaussian(*[(4 * times, 12, 512, 64)] * 3)
    return partial(fastattn.attention, q, k, v)


def decoding(times: int) -> Call:
    q, k, v = gaussian((1, 32, 1, 128), *[(1, 8, 4096 * times, 128)] * 2)
    return partial(fastattn.attention, q, k, v)


def backward(times: int) -> Call:
    grad, q, k, v = gaussian(*[(2 * times, 12, 512, 64)] * 4)
    output, lse = fastattn.attention(q, k, v, return_lse=True)
    return partial(fastattn.attention_backward, grad, q, k, v, output, lse)


def layer(times: int) -> Call:
    encoder = fastattn.nn.TransformerEncoderLayer(384, 1536, 12)
    encoder(*gaussian((1, 1, 384)))  # draws and packs the weights
    return partial(encoder, *gaussian((2048 * times, 384)), lengths=[128] * (16 * times))


def timed(bind: Callable[[int], Call]) -> Case:
    """The yardstick is the small call, made ten times: linear time is a ratio of 1."""
    small = bind(1)

    def repeated() -> None:
        for _ in range(FACTOR):
            small()

    return Case(bind(FACTOR), [Peer(f"{FACTOR} small calls", lambda _: repeated, unpack=None)])


def peak_bytes(bind: Callable[[int], Call], times: int, threads: int) -> int:
    """The most that is resident for the inputs and one call."""
    fastattn.set_num_threads(threads)
    before = resident_bytes("VmRSS")
    bind(times)()
    return resident_bytes("VmHWM") - before


def memory_growth(bind: Callable[[int], Call], threads: int) -> float:
    peaks = []
    for times in (1, FACTOR):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peaks.append(fresh_process.submit(peak_bytes, bind, times, threads).result())
    return peaks[1] / peaks[0]


KERNELS = (band, softmax, mask, attention, decoding, backward, layer)

ROWS: list[Benchmark] = [
    Row(f"tenfold-{bind.__name__}", "time per unit of work", partial(timed, bind), Target(0.85))
    for bind in KERNELS
]
if STATUS.exists():
    ROWS += [
        Gauge(
            f"tenfold-{bind.__name__}-memory",
            "peak memory at ten times the work",
            partial(memory_growth, bind),
            "times",
            ceiling=1.05 * FACTOR,  # pages round
        )
        for bind in KERNELS
    ]
