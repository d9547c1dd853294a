"""A model's working memories, of which there are only so many however many callers come."""

from __future__ import annotations

import contextlib
import queue
import time
import weakref
from collections import deque

from sartor.compiler.memory.planning import WorkingMemory
from sartor.support import forks
from sartor.support.cores import most_threads

STALL_SECONDS = 1.0
_TURN_SECONDS = 0.001
_LOOK_SECONDS = 0.1  # a run that Ctrl-C ends may fail to pass its memory on


def most_at_once() -> int:
    """With one more than the cores, none is idle while a caller wakes up or waits for a device."""
    return most_threads() + 1


class ArenaPool:
    """A run pops one from `idle`, or else calls `take`.

    At its end it appends that to `idle`, and calls `pass_on` if `is_crowded`. So a lone caller
    takes no lock, and gets the memory that is still in the processor's caches.
    """

    def __init__(self, calls_back: bool) -> None:
        """With `calls_back`, runs call the user's code, which may wait for other runs."""
        self.idle: list[WorkingMemory] = []
        self.is_crowded = False
        self._calls_back = calls_back
        self._most: int | None = None
        self._all: weakref.WeakSet[WorkingMemory] = weakref.WeakSet()
        self._waiting: deque[queue.SimpleQueue[WorkingMemory]] = deque()
        self._progress = 0.0  # when the queue last moved
        self._lock = forks.lock()
        forks.reset_in_child(self, ArenaPool._forget_other_threads)

    def take(self, is_nested: bool) -> WorkingMemory:
        """Callers wait in order. One that is inside another run would wait for itself."""
        box: queue.SimpleQueue[WorkingMemory] = queue.SimpleQueue()
        try:
            with self._lock:
                if is_nested:
                    self.is_crowded = True
                    return self._new()
                if not self._waiting:
                    self._progress = time.monotonic()
                self._waiting.append(box)
                self.is_crowded = True
            while True:
                self._settle()
                with contextlib.suppress(queue.Empty):
                    return box.get(timeout=_LOOK_SECONDS)
        except BaseException:
            with self._lock:
                if box in self._waiting:
                    self._waiting.remove(box)
                elif not box.empty():
                    self.idle.append(box.get())
            raise

    def pass_on(self) -> None:
        """Waking a caller costs more than a small model's run, so one may keep its place a while.

        That idles no core as long as all the other memories are in use.
        """
        is_turn_over = time.monotonic() > self._progress + _TURN_SECONDS
        if is_turn_over or len(self.idle) > 1 or not self._waiting:
            self._settle()

    def _settle(self) -> None:
        """Drops the idle ones that are too many, and serves those who wait."""
        with self._lock:
            while self._has(1) and (surplus := self._popped()):
                self._all.discard(surplus)
            while self._waiting:
                is_stuck = self._calls_back and time.monotonic() > self._progress + STALL_SECONDS
                memory = self._popped()
                if memory is None and self._has(0) and not is_stuck:
                    break
                self._waiting[0].put(memory or self._new())
                self._waiting.popleft()
                self._progress = time.monotonic()
            self.is_crowded = bool(self._waiting) or self._has(1)

    def _has(self, beyond: int) -> bool:
        """Whether it has its full number, and this many more."""
        if len(self._all) < 2:
            return False
        self._most = self._most or most_at_once()
        return len(self._all) >= self._most + beyond

    def _popped(self) -> WorkingMemory | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _new(self) -> WorkingMemory:
        self._all.add(memory := WorkingMemory())
        return memory

    def _forget_other_threads(self) -> None:
        self._all, self._most = weakref.WeakSet(self.idle), None
        self._waiting.clear()
