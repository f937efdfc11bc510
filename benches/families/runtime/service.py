"""Life in a service: cores shared with other workers, and Ctrl-C."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from statistics import mean
from threading import Barrier
from timeit import repeat

import numpy as np

import fastattn
from benches.embedders import MODEL, OURS, corpus
from benches.peers import load, missing
from benches.spec import Benchmark, Call, Gauge, gaussian

TURNS, TURN_SECONDS = 3, 2.0


def serve_queries(threads: int, int8: bool, together: Barrier) -> float:
    """The mean latency with `threads`, over that with one. All workers switch together."""
    embed = partial(OURS.start(threads, int8), corpus("query"))
    embed()
    latencies = []
    for count in (threads, 1) * TURNS:
        fastattn.set_num_threads(count)
        together.wait()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
            embed()
            calls += 1
        latencies.append(elapsed / calls)
    return mean(latencies[::2]) / mean(latencies[1::2])


def shared_cores(int8: bool, threads: int) -> float:
    """As many workers as threads."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(threads, context) as pool:
        serve = partial(serve_queries, threads, int8, manager.Barrier(threads))
        return mean(job.result() for job in [pool.submit(serve) for _ in range(threads)])


def request_threads(threads: int) -> float:
    """The milliseconds that four threads take for each query, on one model that has `threads`."""
    encoder = load("fastattn.models").Encoder(MODEL, quantize="int8")
    query, queries = partial(encoder, np.arange(1000, 1016), lengths=[16]), 1000
    fastattn.set_num_threads(threads)
    with ThreadPoolExecutor(4) as pool:
        times = repeat(lambda: [*pool.map(lambda _: query(), range(queries))], number=1, repeat=3)
    return 1000 * min(times) / queries


# Another process sends the signal: a thread would first have to wait for the GIL.
SEND_SIGINT = """
import os, signal, sys, time
time.sleep(float(sys.argv[2]))
print(time.time(), flush=True)
os.kill(int(sys.argv[1]), signal.SIGINT)
"""


def interrupt_delay(bind: Callable[[], Call], threads: int) -> float:
    """The most seconds from SIGINT to KeyboardInterrupt, at several points of a long call."""
    fastattn.set_num_threads(threads)
    call, delays = bind(), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for wait in np.linspace(0.2, 0.9, 8):
            command = [sys.executable, "-c", SEND_SIGINT, str(os.getpid()), str(wait)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as sender:
                try:
                    while True:
                        call()
                except KeyboardInterrupt:
                    delays.append(time.time() - float(sender.communicate()[0]))
    finally:
        signal.signal(signal.SIGINT, previous)
    return max(delays)


def long_attention() -> Call:
    return partial(fastattn.attention, *gaussian(*[(1, 8, 16384, 64)] * 3))


def long_backward() -> Call:
    q, k, v = gaussian(*[(1, 8, 16384, 64)] * 3)
    return partial(
        fastattn.attention_backward, q, q, k, v, *fastattn.attention(q, k, v, return_lse=True)
    )


def long_encode() -> Call:
    embed = OURS.start(fastattn.get_num_threads(), False)
    return partial(embed, list(islice(cycle(corpus("paragraphs")), 20_000)))


def interrupt(name: str, work: str, bind: Callable[[], Call], ceiling: float) -> Gauge:
    about = f"the longest wait from Ctrl-C to the end of {work}"
    return Gauge(name, about, partial(interrupt_delay, bind), "s", ceiling)


ROWS: list[Benchmark] = [
    interrupt("interrupt-attention", "attention on 16,384 tokens", long_attention, 0.25),
    interrupt("interrupt-backward", "its backward pass", long_backward, 0.25),
]
if not missing(OURS.packages):
    about = "a MiniLM query with a worker for each core, over the same on one thread each"
    ROWS += [
        interrupt("interrupt", "a long MiniLM encode", long_encode, 1),
        Gauge("request-threads", "a MiniLM query among four threads'", request_threads, "ms", 2),
        Gauge("shared-cores", about, partial(shared_cores, False), "times", 1.5),
        Gauge("shared-cores-int8", f"{about}, int8", partial(shared_cores, True), "times", 1.5),
    ]
