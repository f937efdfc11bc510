"""Signal handlers run during a long kernel, so Ctrl-C ends it."""

import pytest

from fresh_process import run_python
from support import not_on_windows

# A handler that sees one instruction three times running was called from inside one kernel.
ON_THIRD_SIGNAL = """
import os, signal, threading
import numpy as np
import fastattn

def zeros(*shape):
    return np.broadcast_to(np.zeros(shape[-1], np.float32), shape)

def on_third_signal(call, act):
    places, stop = [], threading.Event()

    def send():
        while not stop.wait(0.02):
            signal.raise_signal(signal.SIGINT)

    def handler(number, frame):
        places.append((frame, frame.f_lasti))
        if places[-3:] == places[-1:] * 3 and not stop.is_set():
            stop.set()
            sender.join()
            act()

    signal.signal(signal.SIGINT, handler)
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        call()
    except KeyboardInterrupt:
        return
    raise SystemExit("the call ran to its end")

def interrupt():
    raise KeyboardInterrupt

def small_sum():
    return fastattn.sequence_sum(np.ones(400_000, np.float32), lengths=[400_000])[0]

x = zeros(8, 16384, 64)
"""

LONG_CALLS = {
    "forward": "fastattn.attention(x, x, x)",
    "decoding": "fastattn.attention(zeros(1, 1, 64), *[zeros(1, 10**8, 64)] * 2)",
    "backward": "fastattn.attention_backward(x, x, x, x, x, zeros(8, 16384))",
    "weights": "fastattn.attention_weights(*[zeros(1, 4096, 16384)] * 2)",
    "linear": "fastattn.nn.Linear(4096, 4096)(zeros(16384, 4096))",
    "band": "fastattn.attention_dot_products(zeros(30000, 8192), zeros(30511, 8192), 512)",
    "sequence": "fastattn.sequence_sum(zeros(4 * 10**6, 4096), lengths=[200] * 20000)",
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_long_call_is_interrupted_and_the_next_works(name):
    code = f"""
        for threads in 1, 2:
            fastattn.set_num_threads(threads)
            on_third_signal(lambda: {LONG_CALLS[name]}, interrupt)
            assert small_sum() == 400_000
    """
    run_python(ON_THIRD_SIGNAL, code)


def test_the_main_thread_is_known_when_threading_is_patched():
    as_gevent_does = "import threading; threading.main_thread()._ident = 1"
    code = "on_third_signal(lambda: fastattn.attention(x, x, x), interrupt); os._exit(0)"
    run_python(as_gevent_does, ON_THIRD_SIGNAL, code)


@not_on_windows("fork")
def test_a_handler_may_call_and_fork():
    code = """
        def act():
            assert small_sum() == 400_000
            if (pid := os.fork()) == 0:
                os._exit(int(small_sum() != 400_000))
            assert os.waitpid(pid, 0)[1] == 0
            interrupt()

        fastattn.set_num_threads(2)
        on_third_signal(lambda: fastattn.attention(x, x, x), act)
    """
    run_python(ON_THIRD_SIGNAL, code)
