"""The process's one pool of worker threads, and the entry to the native runner."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

from sartor.backends.cpu import features, isa
from sartor.backends.cpu.abi import WORD
from sartor.backends.cpu.jit import Library
from sartor.backends.cpu.runner import InPool, InSeat, run_function, seat, work_function
from sartor.backends.handles import HOST

MOST_THREADS = 256

_WORD = ctypes.c_int64
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Pool:
    def __init__(self) -> None:
        baseline = isa.available(features.host())[-1]
        self._library = Library([run_function(baseline), work_function(baseline)], baseline)
        # ctypes lets go of the GIL for these calls.
        self.run = ctypes.CFUNCTYPE(*[_WORD] * 6)(self._library.address("run"))
        self._work = ctypes.CFUNCTYPE(None, _WORD, _WORD)(self._library.address("work"))
        self._words = HOST.allocate(seat(MOST_THREADS) * WORD).view("int64")
        self.address = self._words.ctypes.data
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers may still be in this code while the interpreter takes itself apart.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        libc = ctypes.CDLL(None)
        self._words[:] = 0
        self._words[InPool.ACQUIRE] = _address(_acquire)
        self._words[InPool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._words[InPool.CLOCK] = _address(libc.clock_gettime)
        self._words[InPool.YIELD] = _address(libc.sched_yield)
        self._growing = threading.Lock()
        self.threads = 1  # the leader counts

    def grow(self, threads: int) -> None:
        with self._growing:
            for number in range(self.threads, threads):
                lock = self._words[seat(number) + InSeat.LOCK] = _new_lock()
                _acquire(lock, 1)
                name, arguments = f"sartor-{number}", (self.address, number)
                threading.Thread(target=self._work, name=name, args=arguments, daemon=True).start()
                self.threads = number + 1


_starting = threading.Lock()
_pool = functools.cache(Pool)


def shared_pool() -> Pool:
    with _starting:
        return _pool()
