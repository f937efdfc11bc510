"""What keeps a cache or a stream right under threads, signal handlers, Ctrl-C and fork."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")

_GUARDS: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """An object's `_guard`: a lock that its public calls hold, and a mark.

    A change of several steps checks its arguments first, sets `is_half_changed` before its first
    write, and clears it after its last. If an exception comes between, the object refuses all use.
    """

    __slots__ = ("__weakref__", "is_half_changed", "lock")

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self.is_half_changed = False
        _GUARDS.add(self)


def reads(method: Method) -> Method:
    """For a method that changes nothing, and so may also run inside another call."""
    return _guarded(method, may_nest=True)


def changes(method: Method) -> Method:
    """For any other method, which a signal handler must not run under the call it interrupts."""
    return _guarded(method, may_nest=False)


def changing_all(owners: Sequence[Any], work: Callable[[], Result]) -> Result:
    """Run `work` with every owner's lock. One order for all callers rules out a deadlock."""
    for owner in owners:
        if owner._guard.lock._is_owned():
            _refuse_to_nest(owner)
    locks = [owner._guard.lock for owner in sorted(owners, key=id)]
    try:
        try:
            for lock in locks:
                lock.acquire()
            for owner in owners:
                if owner._guard.is_half_changed:
                    _refuse(owner)
            return work()
        finally:
            _release(locks)
    finally:
        _release(locks)  # any that are left, if an interrupt came during the first attempt


def _release(locks: Sequence[Any]) -> None:
    for lock in locks:
        if lock._is_owned():
            lock.release()


def _guarded(method: Method, may_nest: bool) -> Method:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        guard = self._guard
        if not may_nest and guard.lock._is_owned():
            _refuse_to_nest(self)
        # On one line, a tracer or a debugger has no place to raise just before the release.
        with guard.lock: return (_refuse if guard.is_half_changed else method)(self, *args, **kwargs)  # noqa: E501, E701  # fmt: skip

    return cast("Method", call)


def _refuse_to_nest(owner: object) -> NoReturn:
    raise RuntimeError(
        f"a {type(owner).__name__} cannot be changed from inside one of its own calls, "
        "as by a signal handler"
    )


def _refuse(owner: object, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"this {type(owner).__name__} is half changed, by a call that was interrupted or ran out "
        "of memory, and cannot be used; make a new one"
    )


def _unlock_in_child() -> None:
    """A thread that held a lock is gone after a fork. Any mark that it set stays."""
    for guard in _GUARDS:
        if not guard.lock._is_owned():
            guard.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
