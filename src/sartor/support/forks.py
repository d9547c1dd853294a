"""Fork safety: lets a child of `fork` go on, whatever the parent's other threads were doing.

Those threads do not exist in the child, so the child frees the locks that they held. Data under
such a lock must be valid after every statement, since a fork or Ctrl-C can come anywhere. A call
into a native library and an import cannot be repaired afterwards, so the fork waits for those to
end.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# A fork waits this many seconds for another thread's lock or import, and then goes ahead. Without a
# limit it would deadlock if that thread were itself waiting for the one that forks.
_LONGEST_WAIT = 30
_IMPORTER = "<frozen importlib._bootstrap>"

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_awaited_locks: list[Any] = []


def reset_in_child(owner: T, function: Callable[[T], None]) -> T:
    """Has each forked child call `function(owner)`, while `owner` lives. Returns `owner`."""
    _resets[owner] = function
    return owner


def lock() -> threading.RLock:
    """Returns a re-entrant lock that is free in a child, unless the forking thread holds it."""
    return reset_in_child(threading.RLock(), _free)


def hold_during_fork(guard: threading.RLock) -> None:
    """Registers a lock that each fork first waits for and takes. It must guard only brief work."""
    _awaited_locks.append(reset_in_child(guard, _free))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields this stack frame, and then the frames of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _free(guard: Any) -> None:
    if not guard._is_owned():
        guard._at_fork_reinit()


def _is_importing(frame: FrameType) -> bool:
    """Whether the thread is in an import that Sartor began."""
    inside = False
    for each in callers(frame):
        inside |= each.f_code.co_filename == _IMPORTER
        if inside and _is_own(each.f_globals.get("__name__", "")):
            return True
    return False


def _is_own(module: str) -> bool:
    return module.partition(".")[0] == "sartor"


class _ForkHooks(threading.local):
    """The hooks that run around a fork. `held` has the locks that the forking thread took."""

    held: tuple[Any, ...] = ()

    def begin(self) -> None:
        """Takes the awaited locks, and waits until no other thread is importing for Sartor."""
        deadline, own = time.monotonic() + _LONGEST_WAIT, threading.get_ident()
        while True:
            for guard in _awaited_locks:
                if guard.acquire(timeout=_LONGEST_WAIT):
                    self.held += (guard,)
            others = (frame for thread, frame in sys._current_frames().items() if thread != own)
            if not any(map(_is_importing, others)) or time.monotonic() > deadline:
                return
            self.end()
            _pause()

    def end(self) -> None:
        held, self.held = self.held, ()
        for guard in held:
            guard.release()

    def end_in_child(self) -> None:
        self.end()
        for owner, function in list(_resets.items()):
            function(owner)
        if sys.version_info < (3, 12):
            _free_cached_properties()


def _pause() -> None:
    """Sleeps briefly, so that another thread's import can go on.

    `logging` may have taken its lock for the fork already. Many imports need that lock, so it is
    released meanwhile.
    """
    guard: Any = getattr(sys.modules.get("logging"), "_lock", None)
    if is_held := guard is not None and guard._is_owned():
        guard.release()
    try:
        time.sleep(0.002)
    finally:
        if is_held:
            guard.acquire()


def _free_cached_properties() -> None:
    """Frees the lock that each `cached_property` shares among its instances before Python 3.12."""
    for name, module in list(sys.modules.items()):
        if _is_own(name) and module is not None:
            for kind in vars(module).values():
                if isinstance(kind, type) and kind.__module__ == name:
                    for member in vars(kind).values():
                        if type(member) is functools.cached_property:
                            _free(vars(member)["lock"])


if hasattr(os, "register_at_fork"):
    _fork = _ForkHooks()
    os.register_at_fork(
        before=_fork.begin, after_in_parent=_fork.end, after_in_child=_fork.end_in_child
    )
