"""Caches and streams under interrupts, threads, signal handlers and fork."""

import copy
import itertools
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastattn
from fastattn import KVCache, PagedKVCache, RestrictedAttention, nn

from support import assert_same_bits, normal, not_on_windows

PACKAGE = os.path.dirname(fastattn.__file__)  # noqa: PTH120
X = normal(np.random.default_rng(0), (40, 1, 4))
BATCH = X.reshape(2, 1, 20, 4)
TOKENS = X.reshape(2, 20, 4)
BAND = RestrictedAttention(1, 1, 1, 6, 2)
FRAMES = normal(np.random.default_rng(1), (40, BAND.input_dim))
ATTENTION = nn.MultiHeadAttention(4, 2)
ENCODER = nn.TransformerEncoder(2, 4, 4, num_heads=2)
DECODER = nn.TransformerDecoder(2, 4, 4, num_heads=2)


def paged():
    cache = PagedKVCache(1, 4, page_size=2, window=2)
    cache.append(["source"], X[:9], X[:9], lengths=[9])
    cache.fork("source", "fork")
    return cache


def use_paged(cache):
    """A page that is wrongly counted is given to a new sequence, or outlives its own."""
    seen = [cache.nbytes]
    cache.append(["probe"], -X, -X, lengths=[40])
    for name in cache:
        seen += [name, cache.length(name), cache.attend([name], X[:1]).tolist()]
        cache.free(name)
        cache.append([("after", name)], X, X, lengths=[40])
        seen.append(cache.nbytes)
    return seen


def contiguous():
    cache = KVCache(2, 1, 4)
    cache.append(BATCH[:, :, :3], BATCH[:, :, :3], lengths=[3, 2])
    return cache


def use_contiguous(caches):
    if isinstance(caches, tuple):
        return [use_contiguous(cache) for cache in caches]
    rows = np.concatenate([caches.keys, caches.values], axis=3)
    return [rows[b, :, :length].tolist() for b, length in enumerate(caches.lengths)]


def stream():
    result = BAND.stream()
    result.push(FRAMES[:3])
    return result


def use_stream(one):
    return one.push(FRAMES[:5]).tolist(), one.flush().tolist()


def streams():
    result = BAND.streams()
    result.push(["a", "b"], FRAMES[:13], lengths=[3, 10])
    return result


def use_streams(many):
    return [(x, many.push([x], FRAMES, lengths=[40])[0].tolist()) for x in many]


def started(layer):
    cache = layer.new_cache(2)
    layer(TOKENS[:, :3], cache=cache)
    return cache


PAGED, CONTIGUOUS = (paged, use_paged), (contiguous, use_contiguous)
CALLS = {
    "paged append": (*PAGED, lambda x: x.append(["fork", "new"], X[:9], X[:9], lengths=[4, 5])),
    "paged step": (*PAGED, lambda x: x.append(["fork"], X[:1], X[:1])),
    "paged attend": (*PAGED, lambda x: x.attend(["fork"], X[:1])),
    "paged fork": (*PAGED, lambda x: x.fork("fork", "new")),
    "paged truncate": (*PAGED, lambda x: x.truncate("fork", 5)),
    "paged free": (*PAGED, lambda x: x.free("fork")),
    "paged pickle": (*PAGED, pickle.dumps),
    "append": (*CONTIGUOUS, lambda x: x.append(BATCH, BATCH)),
    "truncate": (*CONTIGUOUS, lambda x: x.truncate([1, 2])),
    "stream push": (stream, use_stream, lambda x: x.push(FRAMES[20:])),
    "stream flush": (stream, use_stream, lambda x: x.flush()),
    "streams push": (streams, use_streams, lambda x: x.push([*"abc"], FRAMES, lengths=[9, 9, 22])),
    "streams flush": (streams, use_streams, lambda x: x.flush("b")),
    "attention": (lambda: started(ATTENTION), use_contiguous, lambda x: ATTENTION(TOKENS, cache=x)),
    "encoder": (lambda: started(ENCODER), use_contiguous, lambda x: ENCODER(TOKENS, cache=x)),
    "decoder": (
        lambda: DECODER.new_cache(2),
        use_contiguous,
        lambda x: DECODER(TOKENS, None, TOKENS, cache=x),
    ),
}
every_call = pytest.mark.parametrize(("make", "use", "call"), CALLS.values(), ids=CALLS)


def at_line(number, event, call, thing):
    """Make `event` happen before that line of the call. Return whether there were so many."""
    lines, earlier = itertools.count(), sys.gettrace()

    def trace(frame, kind, _):
        if kind == "line" and next(lines) == number:
            event()
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        with np.errstate():  # which an exception may leave changed
            call(thing)
    except (KeyboardInterrupt, MemoryError):
        pass
    finally:
        sys.settrace(earlier)
    return next(lines) > number


def outcome(use, thing):
    try:
        return use(thing)
    except RuntimeError as error:
        if "half changed" not in str(error):
            raise
        return None


@every_call
def test_an_exception_at_any_line_leaves_before_after_or_a_refusal(make, use, call):
    done = make()
    call(done)
    allowed, errors = [use(make()), use(done)], itertools.cycle([KeyboardInterrupt, MemoryError])

    def fail():
        raise next(errors)

    with ThreadPoolExecutor(1) as other_thread:  # which would wait for a lock that was left held
        for line in itertools.count():
            if not at_line(line, fail, call, thing := make()):
                break
            found = other_thread.submit(outcome, use, thing).result(30)
            if found is not None:
                assert found in allowed, line
                continue
            for refused in call, pickle.dumps, copy.deepcopy:
                with pytest.raises(RuntimeError, match="half changed"):
                    refused(thing)
            assert repr(thing)
    assert line > 10


@pytest.mark.parametrize("name", ["paged append", "append", "stream push", "streams push"])
def test_a_handler_at_any_line_sees_a_whole_object_or_is_refused(name):
    make, use, call = CALLS[name]
    once, twice = make(), make()
    call(once), call(twice), call(twice)
    before, once, twice = use(make()), use(once), use(twice)

    def handler():
        assert outcome(lambda x: use(copy.deepcopy(x)), thing) in (None, before, once)
        try:
            call(thing)
            expected.append(twice)
        except RuntimeError:
            expected.append(once)

    for line in itertools.count():
        thing, expected = make(), []
        if not at_line(line, handler, call, thing):
            break
        assert [use(thing)] == expected, line


def test_a_pool_that_cannot_grow_leaves_the_cache_usable(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    cache = paged()
    with monkeypatch.context() as patch:
        patch.setattr(cache._values, "grown", no_memory)
        with pytest.raises(MemoryError):
            cache.append(["new"], X, X, lengths=[40])
    assert use_paged(cache) == use_paged(paged())


def test_a_step_that_is_interrupted_in_a_later_layer_can_be_repeated(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = started(ENCODER)
    with monkeypatch.context() as patch:
        patch.setattr(ENCODER.blocks[1], "_forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ENCODER(TOKENS, cache=cache)
    assert_same_bits(ENCODER(TOKENS, cache=cache)[0], ENCODER(TOKENS, cache=started(ENCODER))[0])


def in_threads(work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_share_a_paged_cache():
    def decode(cache, name):
        steps = []
        for _ in range(5):
            cache.fork("source", name)
            for row in X[:, None] + name:
                cache.append([name], row, row)
                steps.append(cache.attend([name], row).tolist())
            cache.free(name)
        return steps

    shared = paged()
    assert in_threads(lambda name: decode(shared, name)) == [decode(paged(), i) for i in range(4)]
    assert use_paged(shared) == use_paged(paged())


def test_threads_share_streams():
    def utterance(name):
        pieces = [shared.push([name], row + name, lengths=[1])[0] for row in FRAMES[:, None]]
        return np.concatenate([*pieces, shared.flush(name)])

    shared = BAND.streams()
    for name, y in enumerate(in_threads(utterance)):
        assert_same_bits(y, BAND(FRAMES + name))


@pytest.mark.parametrize("name", ["append", "stream push", "attention", "encoder", "decoder"])
def test_calls_from_threads_act_as_if_in_turn(name):
    make, use, call = CALLS[name]
    shared, alone = make(), make()
    in_threads(lambda _: [call(shared) for _ in range(10)])
    for _ in range(40):
        call(alone)
    assert use(shared) == use(alone)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@not_on_windows("fork")
def test_a_child_does_not_wait_for_a_thread_that_it_lacks():
    cache, expected = paged(), use_paged(paged())
    entered, forked = threading.Event(), threading.Event()

    def slow_ids():
        entered.set()
        forked.wait()
        yield "fork"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.attend, slow_ids(), X[:1])
        entered.wait()
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                os._exit(use_paged(cache) != expected)
            finally:
                os._exit(2)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_step_may_hold_more_caches_than_python_may_nest_calls():
    decoder = nn.TransformerDecoder(sys.getrecursionlimit() // 2, 4, 4, num_heads=2)
    stepped = decoder(TOKENS, None, TOKENS, cache=decoder.new_cache(2))[0]
    assert_same_bits(stepped, decoder(TOKENS, None, TOKENS)[0])


def test_a_step_is_refused_from_inside_a_call_on_one_of_its_caches():
    cache = started(ENCODER)
    with cache[1]._guard.lock, pytest.raises(RuntimeError, match="inside one of its own calls"):
        ENCODER(TOKENS, cache=cache)
