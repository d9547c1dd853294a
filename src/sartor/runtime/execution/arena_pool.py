"""A bounded pool of working memories, so that memory does not grow with the number of callers."""

from __future__ import annotations

import contextlib
import queue
import time
import weakref
from collections import deque

from sartor.runtime.execution.working_memory import WorkingMemory
from sartor.support import forks
from sartor.support.cores import most_threads

# After this long without progress, a model that calls user code may exceed the pool's capacity.
STALL_SECONDS = 1.0
# For this long, a caller may keep reusing a memory while others wait.
_TIME_SLICE_SECONDS = 0.001
# Waiters also poll, since a run that Ctrl-C interrupts may fail to hand over its memory.
_POLL_SECONDS = 0.1


def most_at_once() -> int:
    """Returns how many runs of one model may be under way at once.

    It is one more than the cores, so that none is idle while a caller wakes up or waits for a
    device.
    """
    return most_threads() + 1


class ArenaPool:
    """Lends each run a `WorkingMemory`, and makes callers wait when all are in use.

    A run pops a memory from `idle`, or calls `take` if there is none. At its end it appends the
    memory to `idle`, and calls `hand_over` if `is_contended`. A single caller therefore takes no
    lock, and gets the memory that is still in the processor's caches.
    """

    def __init__(self, calls_back: bool) -> None:
        """With `calls_back`, runs call the user's code, which may wait for other runs."""
        self.idle: list[WorkingMemory] = []
        self.is_contended = False
        self._calls_back = calls_back
        self._capacity: int | None = None
        self._all: weakref.WeakSet[WorkingMemory] = weakref.WeakSet()
        self._waiting: deque[queue.SimpleQueue[WorkingMemory]] = deque()
        self._last_served = 0.0  # the time at which the queue last moved
        self._lock = forks.lock()
        forks.reset_in_child(self, ArenaPool._forget_other_threads)

    def take(self, is_nested: bool) -> WorkingMemory:
        """Waits for a memory. Callers are served in the order in which they came.

        A run nested inside another on the same thread gets a new memory at once, since it might
        otherwise wait for itself.
        """
        mailbox: queue.SimpleQueue[WorkingMemory] = queue.SimpleQueue()
        try:
            with self._lock:
                if is_nested:
                    self.is_contended = True
                    return self._new()
                if not self._waiting:
                    self._last_served = time.monotonic()
                self._waiting.append(mailbox)
                self.is_contended = True
            while True:
                self._serve_waiters()
                with contextlib.suppress(queue.Empty):
                    return mailbox.get(timeout=_POLL_SECONDS)
        except BaseException:
            with self._lock:
                if mailbox in self._waiting:
                    self._waiting.remove(mailbox)
                elif not mailbox.empty():
                    self.idle.append(mailbox.get())
            raise

    def hand_over(self) -> None:
        """Gives idle memories to the waiters, unless the current time slice is still running.

        Waking a waiter costs more than a small model's run, so a caller may reuse its memory for a
        short while. That leaves no core idle as long as all the other memories are in use.
        """
        is_slice_over = time.monotonic() > self._last_served + _TIME_SLICE_SECONDS
        if is_slice_over or len(self.idle) > 1 or not self._waiting:
            self._serve_waiters()

    def _serve_waiters(self) -> None:
        """Drops the idle memories beyond the capacity, and gives the rest to waiting callers."""
        with self._lock:
            while self._is_full(spare=1) and (surplus := self._pop_idle()):
                self._all.discard(surplus)
            while self._waiting:
                is_stuck = self._calls_back and time.monotonic() > self._last_served + STALL_SECONDS
                memory = self._pop_idle()
                if memory is None and self._is_full() and not is_stuck:
                    break
                self._waiting[0].put(memory or self._new())
                self._waiting.popleft()
                self._last_served = time.monotonic()
            self.is_contended = bool(self._waiting) or self._is_full(spare=1)

    def _is_full(self, spare: int = 0) -> bool:
        """Whether the pool holds at least its capacity plus `spare` memories."""
        if len(self._all) < 2:
            return False
        self._capacity = self._capacity or most_at_once()
        return len(self._all) >= self._capacity + spare

    def _pop_idle(self) -> WorkingMemory | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _new(self) -> WorkingMemory:
        self._all.add(memory := WorkingMemory())
        return memory

    def _forget_other_threads(self) -> None:
        self._all, self._capacity = weakref.WeakSet(self.idle), None
        self._waiting.clear()
