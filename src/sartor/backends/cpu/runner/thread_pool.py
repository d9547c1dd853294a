"""Pools of worker threads, and the entry to the native runner."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.runner import dispatch
from sartor.backends.cpu.runner.abi import WORD
from sartor.backends.cpu.runner.dispatch import InPool, InSeat, seat
from sartor.backends.cpu.targets import features, isa
from sartor.backends.handles import HOST
from sartor.ir import Array
from sartor.support import forks
from sartor.support.cores import allowed_cores, fast_cores, pin_thread

MOST_THREADS = 256
SPIN_NANOSECONDS = 500_000  # long enough to last from one run to the next in a tight loop
BRIEF_NANOSECONDS = 10_000  # without spinning: only from one step to the next

_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_ADDRESS)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, _ADDRESS)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _runner() -> list[jit.Code]:
    baseline = isa.available(features.host())[-1]
    writers = {
        jit.key_of(write.__name__, baseline): functools.partial(write, baseline)
        for write in (dispatch.run_function, dispatch.work_function, dispatch.end_function)
    }
    codes = jit.compiled(writers, baseline)
    jit.load(codes.values())
    return [codes[key] for key in writers]


class Pool:
    """With `cores`, thread n stays on the n-th. Without, workers keep to the fast cores.

    The workers end with this object. They are not Python's threads, so that a finalizer can wait
    for them wherever it is called.
    """

    threads: int

    def __init__(self, cores: tuple[int, ...], spin: bool) -> None:
        self.cores, self._spins = cores, spin
        run, self._work, end = self._codes = _runner()
        # ctypes lets go of the GIL for this call.
        self._run = ctypes.CFUNCTYPE(_WORD, _ADDRESS, _ADDRESS, _ADDRESS, _WORD)(run.address)
        self.run: Any = functools.partial(_pinned, cores[:1], self._run) if cores else self._run
        self._words = HOST.allocate(seat(MOST_THREADS) * WORD).view("int64")
        self.address = self._words.ctypes.data
        self._growing = forks.lock()
        self._reset()
        forks.reset_in_child(self, Pool._reset)
        # Workers, and runs on daemon threads, may use these while Python takes itself apart.
        kept = self._words, self._codes
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        tell = ctypes.CFUNCTYPE(None, _ADDRESS, _WORD)(end.address)
        weakref.finalize(self, _end_workers, kept, tell).atexit = False

    def __reduce__(self) -> Any:
        return shared_pool, (self.cores, self._spins)

    def grow(self, threads: int) -> None:
        """If the system refuses a thread, the others take its share."""
        with self._growing:
            for number in range(self.threads, threads):
                own = self._words[seat(number) : seat(number + 1)]
                if not own[InSeat.THREAD]:
                    self._start(number, own)
                self.threads = number + 1

    def _start(self, number: int, own: Array) -> None:
        lock = _new_lock()
        _acquire(lock, 1)
        own[[InSeat.LOCK, InSeat.POOL, InSeat.NUMBER]] = lock, self.address, number
        libc, handle = _libc(), _ADDRESS(own[InSeat.THREAD :].ctypes.data)
        start = _ADDRESS(self._work.address), _ADDRESS(own.ctypes.data)
        with _kept_on(self._cores_of(number)):  # which the new thread inherits
            if libc.pthread_create(handle, None, *start):
                own[InSeat.THREAD] = 0
            elif sys.platform == "linux":
                name = f"sartor-{number}".encode()
                libc.pthread_setname_np(_ADDRESS(int(own[InSeat.THREAD])), name)

    def _reset(self) -> None:
        self._words[:] = 0
        self._words[InPool.ACQUIRE] = _address(_acquire)
        self._words[InPool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._words[InPool.CLOCK] = _address(_libc().clock_gettime)
        self._words[InPool.YIELD] = _address(_libc().sched_yield)
        self._words[InPool.PATIENCE] = SPIN_NANOSECONDS if self._spins else BRIEF_NANOSECONDS
        self._words[InPool.PROCESS] = os.getpid()
        self.threads = 1  # the leader counts

    def _cores_of(self, thread: int) -> set[int]:
        if self.cores:
            return {self.cores[thread % len(self.cores)]}
        fast = fast_cores(allowed_cores())
        return fast if thread < len(fast) else allowed_cores()


@contextmanager
def _kept_on(cores: Collection[int]) -> Iterator[None]:
    if (before := allowed_cores()) == set(cores):
        yield
        return
    try:
        pin_thread(cores)
        yield
    finally:
        pin_thread(before)


def _pinned(cores: Collection[int], run: Any, *arguments: Any) -> Any:
    with _kept_on(cores):
        return run(*arguments)


def _end_workers(kept: tuple[Array, object], tell: Any) -> None:
    words = kept[0]
    if words[InPool.PROCESS] == os.getpid():  # else they are the parent's
        tell(words.ctypes.data, MOST_THREADS)
        seats = words[seat(0) :].reshape(MOST_THREADS, InSeat.WORDS)
        for own in seats[seats[:, InSeat.LOCK] != 0].tolist():
            if own[InSeat.THREAD]:
                _libc().pthread_join(_ADDRESS(own[InSeat.THREAD]), None)
            _free_lock(own[InSeat.LOCK])
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(kept))


_starting = forks.lock()
_pools: weakref.WeakValueDictionary[object, Pool] = weakref.WeakValueDictionary()


def shared_pool(cores: tuple[int, ...], spin: bool) -> Pool:
    """All models with these settings share one."""
    with _starting:
        if (pool := _pools.get((cores, spin))) is None:
            pool = _pools[cores, spin] = Pool(cores, spin)
        return pool
