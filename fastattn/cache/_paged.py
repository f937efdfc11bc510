"""A cache whose sequences come and go, and keep their rows in pages that they may share."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastattn import _kernels
from fastattn._core import checks, names, splits
from fastattn._core.checks import INT64, Array
from fastattn._core.guard import Guard, changes, reads
from fastattn._core.options import Options, Unpack, checked, documents
from fastattn._core.output import narrowed
from fastattn._core.pickles import check_format
from fastattn._core.quantize import INT8
from fastattn.cache._page_table import NO_PAGES, Chain, Growth, PageTable, Runs, runs_of
from fastattn.cache._storage import Pages, refuse_overflow, stored_type
from fastattn.fused import _passes
from fastattn.fused._operands import PackedOperands
from fastattn.fused._options import PagedForward

# Of a pickle. Format 1 lists each page of a sequence, and not runs of them, and has no centres.
_FORMAT = 2


class PagedKVCache(names.ById[Chain]):
    """The keys and values of one layer, for any number of sequences, each named by an id.

    One decoding step, with a row for each sequence, is::

        cache.append(ids, k, v)
        y = cache.attend(ids, q)

    A refused call changes nothing. `len`, `in` and iteration are over the ids.

    The pool of pages doubles as needed. Once it would pass half of `max_tokens`, it grows straight
    to that cap, so that the pages written stay under the cap even while the pool is copied.

    A float16 cache refuses finite numbers of size 65,520 or more, and an int8 cache those of 1e38
    or more. int8 pads each row to groups of 32 features, and rounds each group to 256 levels
    between its extremes. If one feature is not finite, its whole group becomes NaN. A bias that all
    keys share costs no accuracy, even under `rope` if its features rotate little within a page.

    Args:
        dtype: The stored type: "int8", float16, bfloat16 (with ml_dtypes), float32 or float64.
        max_tokens: A cap on the tokens that the pages in use can hold, rounded up to a whole page.
        window: How many earlier keys a query sees. A page more is kept, and older ones are freed.
    """

    def __init__(
        self,
        kv_heads: int,
        dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = "float32",
        page_size: int = 32,
        max_tokens: int | None = None,
        window: int | None = None,
    ) -> None:
        kv_heads, dim = checks.integer("kv_heads", kv_heads, 1), checks.integer("dim", dim, 0)
        value_dim = dim if value_dim is None else checks.integer("value_dim", value_dim, 0)
        page_size = checks.integer("page_size", page_size, 1)
        stored = stored_type(dtype, or_int8=True)
        window = None if window is None else checks.integer("window", window, 0)
        self._max_tokens = (
            None if max_tokens is None else checks.integer("max_tokens", max_tokens, 0)
        )
        self._keys = Pages(0, kv_heads, page_size, dim, stored, are_keys=True)
        self._values = Pages(0, kv_heads, page_size, value_dim, stored, are_keys=False)
        self._table = PageTable(page_size, window)
        self._by_id = {}
        self._guard = Guard()

    @property
    @reads
    def nbytes(self) -> int:
        """The size of the pages in use. One that is shared counts once."""
        return self._table.used * (self._keys.page_bytes + self._values.page_bytes)

    @reads
    def length(self, id: Hashable) -> int:  # noqa: A002
        """How many keys a sequence has, with any that the window has freed."""
        return self._chain(names.plain("id", id)).length

    @changes
    def append(
        self,
        ids: Iterable[Hashable],
        k: ArrayLike,
        v: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
    ) -> None:
        """Give sequence ids[i] the next lengths[i] rows of k and v, by default one.

        They are (tokens, kv_heads, dim). A new id starts a sequence. Past `max_tokens`, this raises
        MemoryError.
        """
        k, v = self._rows("k", k, self._keys), self._rows("v", v, self._values)
        if len(v) != len(k):
            raise ValueError(f"v must have the {len(k)} tokens of k, got {len(v)}")
        ids, split = _divided("k", len(k), ids, lengths, None)
        counts = [1] * len(ids) if lengths is None else splits.lengths_of(split).tolist()
        chains = [self._by_id.get(name) or Chain() for name in ids]
        plan, used = self._table.plan(chains, counts)
        if plan:
            self._reserve(used)
        self._guard.is_half_changed = True
        if plan:
            self._grow(chains, plan)
        table, places = _joined(chains)
        size = self._table.page_size
        starts = [
            (at - dropped) * size + chain.length
            for (at, dropped), chain in zip(places, chains, strict=True)
        ]
        pools = self._keys.rows, self._values.rows
        _kernels.store_in_pages(k, v, split, table, np.array(starts, INT64), *pools)
        for name, (length, dropped, own), count in zip(ids, chains, counts, strict=True):
            self._by_id[name] = Chain(length + count, dropped, own)
        self._guard.is_half_changed = False

    @overload
    def attend(
        self,
        ids: Iterable[Hashable],
        q: ArrayLike,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[PagedForward],
    ) -> Array: ...
    @overload
    def attend(
        self,
        ids: Iterable[Hashable],
        q: ArrayLike,
        *,
        return_lse: Literal[True],
        **options: Unpack[PagedForward],
    ) -> tuple[Array, Array]: ...
    @overload
    def attend(
        self,
        ids: Iterable[Hashable],
        q: ArrayLike,
        *,
        return_lse: bool,
        **options: Unpack[PagedForward],
    ) -> Array | tuple[Array, Array]: ...
    @documents(PagedForward, causal=True)
    @reads
    def attend(
        self,
        ids: Iterable[Hashable],
        q: ArrayLike,
        *,
        return_lse: bool = False,
        **options: Unpack[PagedForward],
    ) -> Array | tuple[Array, Array]:
        """`paged_attention` of q, (tokens, heads, dim), on the sequences `ids`.

        A sequence's last query sits at its last key, so append a step's keys first.
        """
        q, keys = checks.packed("q", q), self._keys.rows
        if q.shape[2] != keys.shape[3]:
            raise checks.wrong_shape("q", q, f"(tokens, heads, {keys.shape[3]})")
        if q.itemsize == 8 and keys.itemsize < 8:
            raise TypeError(f"q must not be float64 for a cache of {keys.dtype.name}")
        given = checked({"causal": True} | options, PagedForward)
        ids, queries = _divided("q", len(q), ids, given.get("lengths"), given.get("offsets"))
        chains = [self._chain(name) for name in ids]
        held = _kernels.Split("lengths", np.array([chain.length for chain in chains], INT64), True)
        table, places = _joined(chains)
        if self._table.window is not None:
            _keep_within(self._table.window, given)
        pages = table, np.array(places, INT64)
        operands = PackedOperands(
            q, keys, self._values.rows, queries=queries, keys=held, pages=pages
        )
        return _passes.forward(operands, given, return_lse)

    @changes
    def fork(self, source_id: Hashable, new_id: Hashable) -> None:
        """Start a sequence as a copy of another. They share each page until one adds to it."""
        chain = self._chain(names.plain("source_id", source_id))
        name = names.plain("new_id", new_id)
        if name in self._by_id:
            raise ValueError(f"new_id must not be in the cache, got {name!r}")
        self._guard.is_half_changed = True
        self._table.share(chain.pages)
        self._by_id[name] = chain
        self._guard.is_half_changed = False

    @changes
    def truncate(self, id: Hashable, length: int) -> None:  # noqa: A002
        """Keep the first `length` keys of a sequence."""
        name = names.plain("id", id)
        chain = self._chain(name)
        length = checks.integer("length", length, 0, chain.length)
        dropped = chain.dropped if length else 0
        if self._table.unseen_pages(length) < dropped:
            raise ValueError(
                f"length must be 0 or leave a whole window of keys, but those before "
                f"{dropped * self._table.page_size} have been freed; got {length}"
            )
        kept = self._table.pages_for(length) - dropped
        self._guard.is_half_changed = True
        self._table.release(chain.pages[kept:])
        self._by_id[name] = Chain(length, dropped, chain.pages[:kept])
        self._guard.is_half_changed = False

    @changes
    def free(self, id: Hashable) -> None:  # noqa: A002
        """End a sequence. Its id may then start another."""
        name = names.plain("id", id)
        chain = self._chain(name)
        self._guard.is_half_changed = True
        self._table.release(chain.pages)
        del self._by_id[name]
        self._guard.is_half_changed = False

    def _chain(self, name: Hashable) -> Chain:
        if name not in self._by_id:
            raise ValueError(f"each id must be in the cache, got {name!r}")
        return self._by_id[name]

    def _rows(self, name: str, value: ArrayLike, pages: Pages) -> Array:
        """Check new rows, and convert them to the type from which the kernel rounds them."""
        rows, dtype = checks.floats(name, value), pages.rows.dtype
        _, heads, _, dim = pages.rows.shape
        if rows.shape[1:] != (heads, dim):
            raise checks.wrong_shape(name, rows, f"(tokens, {heads}, {dim})")
        refuse_overflow(name, rows, dtype)
        compute = checks.compute_type(dtype)
        if rows.itemsize == 8:  # so that it is rounded once
            rows = narrowed(rows, compute if dtype == INT8 else dtype)
        return checks.readable(rows, compute)

    def _reserve(self, used: int) -> None:
        count = max(used, 2 * len(self._table.owners))
        if self._max_tokens is not None:
            most = self._table.pages_for(self._max_tokens)
            if used > most:
                raise MemoryError(f"max_tokens allows {most} pages, and this append needs {used}")
            if 2 * count > most:  # so that a pool and its copy never fill more than the cap
                count = most
        if used > len(self._table.owners):
            pools = self._keys.grown(count), self._values.grown(count)
            self._guard.is_half_changed = True
            self._keys, self._values = pools
            self._table.widen(count)
            self._guard.is_half_changed = False

    def _grow(self, chains: list[Chain], plan: Sequence[Growth]) -> None:
        """Every page is let go before any is claimed, so that the cap holds throughout."""
        stores = self._keys.memory, self._values.memory
        copies = {}
        for index, expired, copies_last, _ in plan:
            length, dropped, pages = chains[index]
            end = len(pages) - copies_last
            if copies_last:
                copies[index] = [memory[pages[-1]].copy() for memory in stores]
            if expired or copies_last:
                self._table.release(np.concatenate([pages[:expired], pages[end:]]))
            chains[index] = Chain(length, dropped + expired, pages[expired:end])
        for index, _, _, added in plan:
            fresh = self._table.claim(added)
            for memory, page in zip(stores, copies.get(index, ()), strict=False):
                memory[fresh[0]] = page
            chains[index] = chains[index]._replace(
                pages=np.concatenate([chains[index].pages, fresh])
            )

    def _arguments(self) -> dict[str, Any]:
        _, heads, size, dim = self._keys.rows.shape
        return {
            "kv_heads": heads,
            "dim": dim,
            "value_dim": self._values.rows.shape[3],
            "dtype": self._keys.rows.dtype.name,
            "page_size": size,
            "max_tokens": self._max_tokens,
            "window": self._table.window,
        }

    def __repr__(self) -> str:
        arguments = " ".join(f"{name}={value}" for name, value in self._arguments().items())
        if self._guard.is_half_changed:
            return f"<PagedKVCache {arguments} half changed>"
        return f"<PagedKVCache {arguments} sequences={len(self)} nbytes={self.nbytes}>"

    @reads
    def __getstate__(self) -> dict[str, Any]:
        """The pages in use, renumbered from 0, without what earlier owners left in them."""
        order, places, filled = self._table.renumbered(self._by_id.values())
        return {
            "format": _FORMAT,
            "arguments": self._arguments(),
            "pages": (self._keys.saved(order, filled), self._values.saved(order, filled)),
            "sequences": {
                name: (length, dropped, runs_of(places[pages]))
                for name, (length, dropped, pages) in self._by_id.items()
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(self, state, _FORMAT)
        PagedKVCache.__init__(self, **state["arguments"])
        keys, values = state["pages"]
        self._reserve(len(keys))
        claimed = self._table.claim(len(keys))
        self._keys.restore(claimed, keys)
        self._values.restore(claimed, values)

        @functools.cache  # so that forks share one array again
        def pages_in(runs: Runs) -> Array:
            return np.concatenate([NO_PAGES, *(claimed[start:stop] for start, stop in runs)])

        for name, (length, dropped, stored) in state["sequences"].items():
            pages = pages_in(runs_of(stored) if state["format"] == 1 else stored)
            self._by_id[name] = Chain(length, dropped, pages)
            self._table.share(pages)
        self._table.release(claimed)


def _keep_within(kept: int, options: Options) -> None:
    """Use the cache's window by default, and refuse a window or chunks that reach further back."""
    if "chunk" not in options:
        options.setdefault("window", (kept, None))
    (left, _), (size, chunks) = options.get("window", (None, None)), options.get("chunk", (0, None))
    reaches = left, None if chunks is None else size * (chunks + 1) - 1
    needed = min((keys for keys in reaches if keys is not None), default=None)
    if needed is None or needed > kept:
        raise ValueError(
            f"window and chunk must stay within the cache's window={kept}, "
            f"but these need a cache with window={needed}"
        )


def _divided(
    name: str, rows: int, ids: Iterable[Hashable], lengths: object, offsets: object
) -> tuple[list[Hashable], _kernels.Split]:
    distinct, split = names.distinct(ids), splits.split_steps(rows, lengths, offsets)
    if split.count != len(distinct):
        hint = ", one a row without lengths" if lengths is None and offsets is None else ""
        raise ValueError(
            f"ids must have one for each of the {split.count} sequences in {name}{hint}, "
            f"got {len(distinct)}"
        )
    return distinct, split


def _joined(chains: Sequence[Chain]) -> tuple[Array, list[tuple[int, int]]]:
    """All the pages, and for each chain where its own start and how many it has dropped."""
    places, start = [], 0
    for _, dropped, pages in chains:
        places.append((start, dropped))
        start += len(pages)
    return np.concatenate([NO_PAGES, *[chain.pages for chain in chains]]), places
