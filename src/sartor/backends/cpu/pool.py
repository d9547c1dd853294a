"""Pools of worker threads, and the entry to the native runner."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

from sartor.backends.cpu import features, isa, jit
from sartor.backends.cpu.abi import WORD
from sartor.backends.cpu.runner import InPool, InSeat, run_function, seat, work_function
from sartor.backends.handles import HOST
from sartor.support.cores import allowed_cores, fast_cores, pin_thread

MOST_THREADS = 256
SPIN_NANOSECONDS = 500_000  # long enough to last from one run to the next in a tight loop
BRIEF_NANOSECONDS = 10_000  # without spinning: only from one step to the next

_WORD = ctypes.c_int64
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _runner() -> list[jit.Code]:
    baseline = isa.available(features.host())[-1]
    writers = {
        jit.key_of(write.__name__, baseline): functools.partial(write, baseline)
        for write in (run_function, work_function)
    }
    codes = jit.compiled(writers, baseline)
    jit.load(codes.values())
    return [codes[key] for key in writers]


class Pool:
    """With `cores`, thread n stays on the n-th. Without, workers keep to the fast cores."""

    threads: int

    def __init__(self, cores: tuple[int, ...], spin: bool) -> None:
        self.cores, self._spins = cores, spin
        self._patience = SPIN_NANOSECONDS if spin else BRIEF_NANOSECONDS
        run, work = _runner()
        # ctypes lets go of the GIL for these calls.
        self._run = ctypes.CFUNCTYPE(*[_WORD] * 6)(run.address)
        self._work = ctypes.CFUNCTYPE(None, _WORD, _WORD)(work.address)
        self.run = self._run_pinned if cores else self._run
        self._words = HOST.allocate(seat(MOST_THREADS) * WORD).view("int64")
        self.address = self._words.ctypes.data
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers may still be in this code while the interpreter takes itself apart.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def __reduce__(self) -> Any:
        return shared_pool, (self.cores, self._spins)

    def grow(self, threads: int) -> None:
        with self._growing:
            for number in range(self.threads, threads):
                lock = self._words[seat(number) + InSeat.LOCK] = _new_lock()
                _acquire(lock, 1)
                name, arguments = f"sartor-{number}", (self.address, number)
                worker = threading.Thread(target=self._work, name=name, args=arguments, daemon=True)
                worker.start()
                pin_thread(self._cores_of(number), worker.native_id or 0)
                self.threads = number + 1

    def _reset(self) -> None:
        libc = ctypes.CDLL(None)
        self._words[:] = 0
        self._words[InPool.ACQUIRE] = _address(_acquire)
        self._words[InPool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._words[InPool.CLOCK] = _address(libc.clock_gettime)
        self._words[InPool.YIELD] = _address(libc.sched_yield)
        self._words[InPool.PATIENCE] = self._patience
        self._growing = threading.Lock()
        self.threads = 1  # the leader counts

    def _cores_of(self, thread: int) -> set[int]:
        if self.cores:
            return {self.cores[thread % len(self.cores)]}
        fast = fast_cores(allowed_cores())
        return fast if thread < len(fast) else allowed_cores()

    def _run_pinned(self, *arguments: int) -> int:
        before = allowed_cores()
        pin_thread(self.cores[:1])
        try:
            return int(self._run(*arguments))
        finally:
            pin_thread(before)


_starting = threading.Lock()
_pool = functools.cache(Pool)


def shared_pool(cores: tuple[int, ...], spin: bool) -> Pool:
    """All models with these settings share one, for the life of the process."""
    with _starting:
        return _pool(cores, spin)
