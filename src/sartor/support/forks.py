"""What lets a child of `fork` go on, whatever the parent's other threads were doing.

Those threads end on the spot, so the child frees the locks that they held. What such a lock guards
must therefore be sound between any two lines, as Ctrl-C demands anyway. Two things cannot be mended
afterwards, and the fork waits for them: a call into a native library, and an import.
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

_LONGEST_WAIT = 30  # seconds, in case the other thread is waiting for the one that forks
_IMPORTER = "<frozen importlib._bootstrap>"

_menders: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_awaited: list[Any] = []


def reset_in_child(thing: T, function: Callable[[T], None]) -> T:
    """Every child calls `function(thing)`, for as long as something else holds `thing`."""
    _menders[thing] = function
    return thing


def lock() -> threading.RLock:
    """A re-entrant lock, which is free in a child unless the thread that forked holds it."""
    return reset_in_child(threading.RLock(), _free)


def wait_for(guard: threading.RLock) -> None:
    """No fork happens while another thread holds this lock, which must guard only brief work."""
    _awaited.append(reset_in_child(guard, _free))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outward."""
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


class _Fork(threading.local):
    held: tuple[Any, ...] = ()

    def begin(self) -> None:
        deadline, own = time.monotonic() + _LONGEST_WAIT, threading.get_ident()
        while True:
            for guard in _awaited:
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
        for thing, function in list(_menders.items()):
            function(thing)
        if sys.version_info < (3, 12):
            _free_cached_properties()


def _pause() -> None:
    """`logging` may have taken its lock for the fork already, and many modules need that."""
    guard: Any = getattr(sys.modules.get("logging"), "_lock", None)
    if is_held := guard is not None and guard._is_owned():
        guard.release()
    try:
        time.sleep(0.002)
    finally:
        if is_held:
            guard.acquire()


def _free_cached_properties() -> None:
    """Until Python 3.12 each has one lock for all instances."""
    for name, module in list(sys.modules.items()):
        if _is_own(name) and module is not None:
            for kind in vars(module).values():
                if isinstance(kind, type) and kind.__module__ == name:
                    for member in vars(kind).values():
                        if type(member) is functools.cached_property:
                            _free(vars(member)["lock"])


if hasattr(os, "register_at_fork"):
    _fork = _Fork()
    os.register_at_fork(
        before=_fork.begin, after_in_parent=_fork.end, after_in_child=_fork.end_in_child
    )
