"""Which pages each sequence of a paged cache has, and how many sequences have each page."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastattn._core.checks import INT64, Array

NO_PAGES = np.empty(0, INT64)

Runs = tuple[tuple[int, int], ...]  # the start and stop of each stretch of consecutive pages


class Chain(NamedTuple):
    """A sequence: the pages that it keeps, after `dropped` that a window has freed."""

    length: int = 0
    dropped: int = 0
    pages: Array = NO_PAGES  # never written to, so that forks can share it


class Growth(NamedTuple):
    """What an append does to the chain of that `number`."""

    number: int
    expired: int  # how many of its first pages the window has left behind
    copies_last: bool  # whether it shares its last page, and so must copy that to write to it
    added: int  # how many pages it claims, that copy included


class PageTable:
    """Counts each page's owners, and hands out free pages. Most steps change neither."""

    def __init__(self, page_size: int, window: int | None) -> None:
        self.page_size, self.window = page_size, window
        self.owners = np.zeros(0, INT64)  # of each page
        self.used = 0
        self._free: list[int] = []

    def widen(self, count: int) -> None:
        self._free[:0] = range(count - 1, len(self.owners) - 1, -1)
        self.owners = np.pad(self.owners, (0, count - len(self.owners)))

    def share(self, pages: Array) -> None:
        self.owners[pages] += 1

    def release(self, pages: Array) -> None:
        self.owners[pages] -= 1
        freed = pages[self.owners[pages] == 0].tolist()
        self._free += freed[::-1]
        self.used -= len(freed)

    def claim(self, count: int) -> Array:
        kept = len(self._free) - count
        pages = np.array(self._free[kept:][::-1], INT64)
        del self._free[kept:]
        self.owners[pages], self.used = 1, self.used + count
        return pages

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def unseen_pages(self, position: int) -> int:
        """How many pages lie wholly before the window of a query at `position`."""
        return 0 if self.window is None else max(position - self.window, 0) // self.page_size

    def plan(self, chains: Sequence[Chain], counts: Sequence[int]) -> tuple[list[Growth], int]:
        """What adding `counts` rows would do, and how many pages would then be in use."""
        plan: list[Growth] = []
        copied: Counter[int] = Counter()
        for index, (chain, count) in enumerate(zip(chains, counts, strict=True)):
            # A page more than the window needs is kept, so that a draft of that size rolls back.
            expired = max(self.unseen_pages(chain.length - self.page_size) - chain.dropped, 0)
            added = self.pages_for(chain.length + count) - self.pages_for(chain.length)
            copies = False
            if count and chain.length % self.page_size:
                last = int(chain.pages[-1])
                if copies := bool(self.owners[last] > 1 + copied[last]):
                    copied[last] += 1
            if expired or added or copies:
                plan.append(Growth(index, expired, copies, added + copies))
        used = self.used + sum(growth.added for growth in plan)
        if self.window is not None and plan:
            lost = [chains[growth.number].pages[: growth.expired] for growth in plan]
            pages, losses = np.unique(
                np.concatenate([*lost, [*copied.elements()]]).astype(INT64), return_counts=True
            )
            used -= int(np.count_nonzero(self.owners[pages] == losses))
        return plan, used

    def renumbered(self, chains: Iterable[Chain]) -> tuple[Array, Array, Array]:
        """The pages in use in a new order, each page's place in it, and the rows that each holds.

        They follow the longest chains, so that a shared prompt is one run however it was stored.
        """
        order, count = np.empty(self.used, INT64), 0
        places, filled = np.full(len(self.owners), -1), np.zeros(len(self.owners), INT64)
        for length, dropped, pages in sorted(chains, key=lambda chain: -chain.length):
            new = pages[places[pages] < 0]
            order[count : count + len(new)], places[new] = new, count + np.arange(len(new))
            count += len(new)
            rows = length - (dropped + np.arange(len(pages))) * self.page_size
            filled[pages] = np.maximum(filled[pages], np.minimum(rows, self.page_size))
        return order, places, filled[order]


def runs_of(pages: Array) -> Runs:
    stretches = np.split(pages, np.flatnonzero(np.diff(pages) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in stretches if len(run))
