"""PagedKVCache, against plain lists."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import fastattn
from fastattn import PagedKVCache

from attention_cases import ones
from support import assert_close, assert_same_bits, normal, relative_error

pytestmark = pytest.mark.usefixtures("isa")
HEADS, DIM, VALUE_DIM = 2, 40, 7
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8"]
ids = st.sampled_from(["a", "b", 3, (4,)])
counts = st.dictionaries(ids, st.integers(0, 2) | st.integers(0, 40))


def as_stored(x, dtype):
    """Each row as a cache holds it, which is what attending to that row alone gives back."""
    if dtype != "int8":
        return x.astype(dtype)
    cache, none = (
        PagedKVCache(x.shape[1], 0, value_dim=x.shape[2], dtype="int8", page_size=1),
        x[..., :0],
    )
    cache.append(range(len(x)), none, x)
    return cache.attend(range(len(x)), none)


class CacheMachine(RuleBasedStateMachine):
    """A sequence is modelled as its rows, and a token for each page, or None if that is freed."""

    @initialize(
        dtype=st.sampled_from(DTYPES),
        size=st.sampled_from([1, 3, 8, 32]),
        window=st.sampled_from([None, None, 0, 5, 16]),
        most=st.sampled_from([None, 6, 30]),
    )
    def create(self, dtype, size, window, most):
        self.dtype, self.size, self.window, self.most = dtype, size, window, most
        options = {"dtype": dtype, "page_size": size, "window": window}
        self.cache = PagedKVCache(
            HEADS, DIM, value_dim=VALUE_DIM, max_tokens=most and most * size, **options
        )
        self.rows, self.pages, self.tokens = {}, {}, itertools.count()
        self.rng = np.random.default_rng(0)
        self.cache.append(["page"], ones(1, HEADS, DIM), ones(1, HEADS, VALUE_DIM))
        self.page_bytes = self.cache.nbytes
        self.cache.free("page")

    def refuses(self, error, call, *arguments, **options):
        before = pickle.dumps(self.cache)
        with pytest.raises(error):
            call(*arguments, **options)
        assert pickle.dumps(self.cache) == before

    def first_seen(self, position):
        return 0 if self.window is None else max(position - self.window, 0)

    @staticmethod
    def in_use(pages):
        return len({page for own in pages.values() for page in own} - {None})

    @rule(counts=counts)
    def append(self, counts):
        pages = {name: list(own) for name, own in self.pages.items()}
        for name, count in counts.items():
            own, length = pages.setdefault(name, []), len(self.rows.get(name, ()))
            if count and length % self.size and sum(own[-1] in x for x in pages.values()) > 1:
                own[-1] = next(self.tokens)
            own += itertools.islice(self.tokens, -(-(length + count) // self.size) - len(own))
        for name in counts:
            unseen = self.first_seen(len(self.rows.get(name, ())) - self.size) // self.size
            pages[name][:unseen] = [None] * unseen
        lengths = list(counts.values())
        k, v = (normal(self.rng, (sum(lengths), HEADS, n)) for n in (DIM, VALUE_DIM))
        k[::2, :, 5] += 20  # so that in int8 some keys are centred, and some are not
        if self.most and self.in_use(pages) > self.most:
            self.refuses(MemoryError, self.cache.append, counts, k, v, lengths=lengths)
            return
        self.cache.append(counts, k, v, lengths=lengths)
        if self.dtype != "int8":
            k, v = as_stored(k, self.dtype), as_stored(v, self.dtype)
        self.pages, rows = pages, zip(k, v, strict=True)
        for name, count in counts.items():
            self.rows[name] = [*self.rows.get(name, ()), *itertools.islice(rows, count)]

    @rule(source=ids, name=ids)
    def fork(self, source, name):
        if source not in self.rows or name in self.rows:
            self.refuses(ValueError, self.cache.fork, source, name)
            return
        self.cache.fork(source, name)
        self.rows[name], self.pages[name] = self.rows[source], self.pages[source]

    @rule(name=ids, cut=st.integers(-1, 12))
    def truncate(self, name, cut):
        length = max(len(self.rows.get(name, ())) - cut, 0)
        if (
            name not in self.rows
            or cut < 0
            or (length and None in self.pages[name][self.first_seen(length) // self.size :])
        ):
            self.refuses(ValueError, self.cache.truncate, name, length)
            return
        self.cache.truncate(name, length)
        self.rows[name] = self.rows[name][:length]
        self.pages[name] = self.pages[name][: -(-length // self.size)]

    @rule(name=ids)
    def free(self, name):
        if name not in self.rows:
            self.refuses(ValueError, self.cache.free, name)
            return
        self.cache.free(name)
        del self.rows[name], self.pages[name]

    @rule()
    def reload(self):
        self.cache = pickle.loads(pickle.dumps(self.cache))

    @rule(counts=counts)
    def attend(self, counts):
        self.check({name: count for name, count in counts.items() if name in self.rows})

    @invariant()
    def matches_the_model(self):
        assert self.cache.nbytes == self.in_use(self.pages) * self.page_bytes
        assert (list(self.cache), len(self.cache)) == (list(self.rows), len(self.rows))
        assert [self.cache.length(name) for name in self.rows] == [*map(len, self.rows.values())]
        self.check(dict.fromkeys(self.rows, 1))

    def check(self, counts):
        self.poison_unused_slots()
        lengths, held = list(counts.values()), [len(self.rows[name]) for name in counts]
        q = normal(self.rng, (sum(lengths), 2 * HEADS, DIM))
        for (name, count), length in zip(counts.items(), held, strict=True):
            if count and None in self.pages[name][self.first_seen(length - count) // self.size :]:
                self.refuses(ValueError, self.cache.attend, counts, q, lengths=lengths)
                return
        dtype = "float32" if self.dtype == "int8" else self.dtype
        k, v = (
            np.array([row[i] for name in counts for row in self.rows[name]], dtype).reshape(
                -1, HEADS, n
            )
            for i, n in enumerate([DIM, VALUE_DIM])
        )
        expected = fastattn.ragged_attention(
            q, k, v, lengths=lengths, kv_lengths=held, window=(self.window, 0)
        )
        if self.dtype == "int8":  # a key is rounded with its page, whatever that page's history
            fresh = PagedKVCache(HEADS, DIM, value_dim=VALUE_DIM, dtype="int8", page_size=self.size)
            fresh.append(counts, k, v, lengths=held)
            exact, window = expected, (self.window, 0)
            expected = fresh.attend(counts, q, lengths=lengths, window=window)
            assert abs(expected - exact).max(initial=0) < 0.2
        assert_same_bits(self.cache.attend(counts, q, lengths=lengths), expected)

    def poison_unused_slots(self):
        unused = np.ones((len(self.cache._keys.memory), self.size), bool)
        for length, dropped, pages in self.cache._by_id.values():
            j = np.arange(dropped * self.size, length)
            unused[pages[j // self.size - dropped], j % self.size] = False
        for store in self.cache._keys, self.cache._values:
            slots = store.memory[:, :, -self.size :].view(np.uint8).swapaxes(1, 2)
            slots[unused] = 0xFF  # NaN in every type

    def teardown(self):
        for name in getattr(self, "rows", ()):
            self.cache.free(name)
            assert self.cache._table.owners.min(initial=0) == 0
        if hasattr(self, "cache"):
            assert self.cache.nbytes == 0
            assert sorted(self.cache._table._free) == list(range(len(self.cache._keys.memory)))


def test_against_plain_lists():
    run_state_machine_as_test(
        CacheMachine, settings=settings(max_examples=40, stateful_step_count=30)
    )


@pytest.mark.parametrize("dim", [1, 31, 32, 64, 80])
@pytest.mark.parametrize("size", [1e-30, 1, 4e36])
@pytest.mark.parametrize("mean", [0, -20])
def test_int8_rounds_to_the_nearest_of_256_levels(dim, size, mean):
    x = ((normal(np.random.default_rng(0), (50, 2, dim)) + mean) * size).astype(np.float32)
    stored = as_stored(x, "int8").astype(float)
    for start in range(0, dim, 32):
        got, group = stored[..., start : start + 32], x[..., start : start + 32].astype(float)
        span = np.ptp(group, axis=-1) + abs(group.min(-1)) / 128  # the offset has 8 bits
        assert (
            abs(got - group).max(-1) <= 0.51 * span / 255 + 1e-7 * abs(group).max(-1) + 1e-36
        ).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_int8_keeps_zeros_and_does_not_hide_what_is_not_finite(bad):
    x = np.zeros((2, 1, 64), np.float32)
    x[1, 0, 40] = bad
    stored = as_stored(x, "int8")
    assert np.isnan(stored[1, 0, 32:]).all()
    assert not stored.ravel()[:96].any()


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("quantize", [None, "int16"])
def test_int8_is_small_and_close(queries, quantize):
    q, k, v = normal(np.random.default_rng(0), (3, 1500, 2, 64))
    exact, small = PagedKVCache(2, 64), PagedKVCache(2, 64, dtype="int8")
    for cache in exact, small:
        cache.append([0], k, v, lengths=[1500])
    assert small.nbytes <= 0.3 * exact.nbytes
    got = small.attend([0], q[:queries], lengths=[queries], quantize=quantize)
    assert relative_error(got, exact.attend([0], q[:queries], lengths=[queries])) < 0.01


def test_options_reach_the_kernel():
    q, k, v = normal(np.random.default_rng(0), (3, 30, 2, 8))
    cache = PagedKVCache(2, 8, page_size=4, window=9)
    cache.append(["a", "b"], k, v, lengths=[10, 20])
    options = {
        "offsets": [0, 10, 30],
        "causal": False,
        "chunk": (8, 1),
        "scale": 0.2,
        "softcap": 3.0,
    }
    options |= {"alibi_slopes": [0.1, 0.2], "relative_bias": np.eye(2, 5), "sinks": [0.0, 1.0]}
    options |= {"relative_keys": k[:5].swapaxes(0, 1), "relative_queries": v[:7].swapaxes(0, 1)}
    options |= {"dropout": 0.1, "seed": 5, "return_lse": True}
    for left in 9, 4:
        expected = fastattn.ragged_attention(q, k, v, window=(left, 2), **options)
        assert_same_bits(cache.attend(["a", "b"], q, window=(left, 2), **options), expected)


def last_two_of_four(kept, **options):
    cache, zeros = PagedKVCache(1, 1, window=kept), np.zeros((4, 1, 1), "f")
    cache.append([0], zeros, np.arange(4.0).reshape(4, 1, 1), lengths=[4])
    return cache.attend([0], zeros[:2], lengths=[2], causal=False, **options).ravel().tolist()


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"chunk": (2, 1)}, 3),
        ({"chunk": 4}, 3),
        ({"window": (3, None)}, 3),
        ({"window": (3, None), "chunk": (4, 1)}, 3),
        ({"window": (None, 1)}, None),
        ({"chunk": (2, None)}, None),
    ],
)
def test_a_window_is_never_narrowed(options, needed):
    with pytest.raises(ValueError, match=f"need a cache with window={needed}"):
        last_two_of_four(2, **options)
    assert last_two_of_four(needed, **options) == [1.5, 1.5]


def test_the_window_of_the_cache_is_the_default():
    assert last_two_of_four(2) == last_two_of_four(None, window=(2, None)) == [1.5, 2]


@pytest.mark.parametrize("draft", [4, 32])
def test_a_draft_of_up_to_a_page_rolls_back(draft):
    x = normal(np.random.default_rng(0), (300, 1, 4))
    for prompt in range(200, 232):
        cache = PagedKVCache(1, 4, window=127)
        cache.append([0], x[:prompt], x[:prompt], lengths=[prompt])
        for row in x[-draft:, None]:
            cache.append([0], row, row)
        cache.truncate(0, prompt)
        cache.append([0], x[prompt, None], x[prompt, None])
        seen = x[prompt - 127 : prompt + 1]
        expected = fastattn.ragged_attention(x[:1], seen, seen, lengths=[1], kv_lengths=[128])
        assert_close(cache.attend([0], x[:1]), expected)


def test_len_in_and_iteration_are_over_the_ids():
    cache = PagedKVCache(2, 4)
    cache.append(["a", 3], ones(2, 2, 4), ones(2, 2, 4))
    cache.fork("a", "b")
    assert (len(cache), list(cache)) == (3, ["a", 3, "b"])
    assert (np.array(3) in cache, "c" in cache) == (True, False)
    cache.append((name for name in "bc" if name in cache), ROW, ROW)
    assert cache.attend(cache, ones(3, 2, 4)).shape == (3, 2, 4)
    for name in cache:
        cache.free(name)
    assert (len(cache), cache.nbytes) == (0, 0)


def test_a_pickle_of_many_forks_is_about_its_pages():
    cache, x = PagedKVCache(1, 8, page_size=8), normal(np.random.default_rng(0), (8000, 1, 8))
    for rows in np.split(x, 500):  # which scatters the prompt's pages
        cache.append(["other", "prompt"], rows, rows, lengths=[8, 8])
    cache.free("other")
    for name in range(300):
        cache.fork("prompt", name)
    cache.append(range(100), x[:100], x[:100])
    saved = pickle.dumps(cache)
    assert len(saved) < 1.05 * cache.nbytes
    restored, ids = pickle.loads(saved), [0, 99, 299, "prompt"]
    assert (restored.nbytes, list(restored)) == (cache.nbytes, list(cache))
    assert_same_bits(restored.attend(ids, x[:4]), cache.attend(ids, x[:4]))


def test_a_window_keeps_memory_flat():
    cache, row = PagedKVCache(1, 8, page_size=2, window=6, max_tokens=10), ones(1, 1, 8)
    sizes = set()
    for step in range(1500):
        cache.append([0], row, row)
        if step > 300 and step % 2:
            sizes.add(len(pickle.dumps(cache)))
    assert max(sizes) - min(sizes) < 8
    assert cache.length(0) == 1500


ROW = ones(1, 2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda cache: cache.append(["b", "b"], ones(2, 2, 4), ones(2, 2, 4)),
            ValueError,
            "differ",
        ),
        (lambda cache: cache.append("a", ROW, ROW), TypeError, "ids"),
        (lambda cache: cache.append(0, ROW, ROW), TypeError, "ids"),
        (lambda cache: cache.append(["a", "b"], ROW, ROW), ValueError, "ids"),
        (lambda cache: cache.append(["b"], ROW, ROW, lengths=[2]), ValueError, "lengths"),
        (lambda cache: cache.append(["b"], ROW[0], ROW), ValueError, "k must"),
        (lambda cache: cache.append(["b"], ROW, ones(2, 2, 4)), ValueError, "v must"),
        (lambda cache: cache.append(["b"], ROW, ROW.astype(int)), TypeError, "v must"),
        (lambda cache: cache.attend(["b"], ROW), ValueError, "in the cache, got 'b'"),
        (lambda cache: cache.attend(["a"], ones(1, 3, 4)), ValueError, "heads"),
        (lambda cache: cache.attend(["a"], ones(1, 2, 5)), ValueError, "q must"),
        (lambda cache: cache.attend(["a"], ROW.astype(float)), TypeError, "float64"),
        (lambda cache: cache.truncate("a", -1), ValueError, "length"),
        (lambda cache: cache.fork("a", []), TypeError, "new_id"),
        (lambda cache: cache.length("b"), ValueError, "in the cache"),
        (lambda _: PagedKVCache(2, 4, dtype="int16"), TypeError, "int8, float16"),
        (lambda _: PagedKVCache(2, 4, page_size=0), ValueError, "page_size"),
        (lambda _: PagedKVCache(2, 4, window=(3, 0)), TypeError, "window"),
        (lambda _: PagedKVCache(2, 4, max_tokens=-1), ValueError, "max_tokens"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message):
    cache = PagedKVCache(2, 4)
    cache.append(["a"], ROW, ROW)
    before = pickle.dumps(cache)
    with pytest.raises(error, match=message):
        call(cache)
    assert pickle.dumps(cache) == before


def test_stored_pickles_open():
    """They hold a forked, windowed cache of each type, and its output for queries of ones."""
    stored = pickle.loads((Path(__file__).parents[1] / "data/paged_format_1.pickle").read_bytes())
    assert len(stored) == len(DTYPES)
    for cache, expected in stored:
        assert_close(cache.attend(["prompt", "fork"], ones(2, 2, 40)), expected, 1e-5)


def test_a_pickle_holds_nothing_of_freed_or_truncated_rows():
    cache, secret = PagedKVCache(1, 4, page_size=8), np.full((8, 1, 4), 12345, "f")
    cache.append(["a", "b"], *[np.concatenate([secret, secret])] * 2, lengths=[8, 8])
    cache.free("a")
    cache.truncate("b", 1)
    cache.append(["c"], secret[:1] * 0, secret[:1] * 0)
    assert pickle.dumps(cache).count(secret[0, 0, 0].tobytes()) == 2 * 4


def test_a_pool_over_half_the_cap_is_never_copied():
    cache, rows = PagedKVCache(1, 4, page_size=8, max_tokens=128), np.ones((72, 1, 4), "f")
    cache.append(["a"], rows, rows, lengths=[72])
    pool = cache._keys.memory
    cache.append(["b"], rows[:56], rows[:56], lengths=[56])
    assert cache._keys.memory is pool
