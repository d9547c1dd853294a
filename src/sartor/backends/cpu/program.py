"""Workloads linked into a step table, which one native call runs."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.backends.contract import BackendWorkload, Program, Timing
from sartor.backends.cpu.abi import WORD, InContext
from sartor.backends.cpu.kernels import Kernel, compile_all
from sartor.backends.cpu.pool import Pool
from sartor.backends.handles import ALIGNMENT, Context, Slot
from sartor.ir import Array, ceil_div
from sartor.support.errors import InputError

_FAILED, _TIMESTAMPS = int(InContext.FAILED), int(InContext.TIMESTAMPS)  # enums are slow to read
_SCRATCH, _SCRATCH_STRIDE = int(InContext.SCRATCH), int(InContext.SCRATCH_STRIDE)
_DATA_FIELD = object.__basicsize__  # in NumPy's C interface, right after the object's head
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, which alone would take longer than a small model's kernels."""
    return _pointer_at(id(array) + _DATA_FIELD).value


@dataclass(frozen=True)
class Step:
    """One kernel, and all that it is called with."""

    layer: str
    kernel: Kernel
    pointers: tuple[tuple[Any, int], ...]  # each a slot or a buffer, and an offset in bytes
    sizes: tuple[int, ...]
    units: int
    threads: int
    scratch_bytes: int

    def arguments(self) -> list[int]:
        words = []
        for buffer, offset in self.pointers:
            if isinstance(buffer, Slot):
                words += [InContext.SLOTS + buffer.number, offset]
            else:
                words += [InContext.NULL, address_of(buffer) + offset]
        return [*words, *self.sizes]


class _NativeContext:
    """A context's words. They grow to fit the programs that use them."""

    slots = -1

    def fit(self, slots: int) -> None:
        self.slots = slots
        self.words = (ctypes.c_int64 * (InContext.SLOTS + slots))()
        self.address = ctypes.addressof(self.words)


class CpuProgram(Program):
    def __init__(
        self, workloads: Sequence[BackendWorkload], parts: Sequence[Sequence[Step]], pool: Pool
    ) -> None:
        """`parts` are the steps of each workload."""
        super().__init__(workloads)
        self.steps = steps = tuple(step for part in parts for step in part)
        self._bounds = [0, *itertools.accumulate(map(len, parts))]
        compile_all(step.kernel for step in steps)
        self._pool = pool
        self._threads = max((step.threads for step in steps), default=1)
        self._pool.grow(self._threads)
        scratch = max((step.scratch_bytes for step in steps), default=0)
        self._scratch_stride = ceil_div(scratch, 2 * ALIGNMENT) * 2 * ALIGNMENT
        self.scratch_bytes = self._threads * self._scratch_stride
        slots = {at.number for step in steps for at, _ in step.pointers if isinstance(at, Slot)}
        self._slots = [(int(InContext.SLOTS) + number, number) for number in slots]
        self._slot_count = max(slots, default=-1) + 1

        arguments = [step.arguments() for step in steps]
        self._arguments = np.array([word for each in arguments for word in each], np.int64)
        starts = address_of(self._arguments) + WORD * np.cumsum([0, *map(len, arguments)])
        rows = zip(steps, starts, strict=False)
        table = [(step.kernel.code.address, at, step.units, step.threads) for step, at in rows]
        self._table = np.array(table, np.int64)
        self._table_address = address_of(self._table)

    def __reduce__(self) -> Any:
        parts = [self.steps[first:stop] for first, stop in itertools.pairwise(self._bounds)]
        return CpuProgram, (self.workloads, parts, self._pool)

    def run(self, context: Context, timestamps: Array | None = None) -> None:
        """`timestamps`, an int64 for each step, get the monotonic clock at the end of each."""
        native = context.local(CpuProgram, _NativeContext)
        if native.slots < self._slot_count:
            native.fit(self._slot_count)
        pool, words, buffers = self._pool, native.words, context.buffers
        if pool.threads < self._threads:  # after a fork
            pool.grow(self._threads)
        if self.scratch_bytes:
            words[_SCRATCH] = address_of(context.scratch(self.scratch_bytes))
            words[_SCRATCH_STRIDE] = self._scratch_stride
        for at, slot in self._slots:
            words[at] = _pointer_at(id(buffers[slot]) + _DATA_FIELD).value
        words[_TIMESTAMPS] = 0 if timestamps is None else address_of(timestamps)
        done, count = 0, len(self.steps)
        while done < count:
            done = pool.run(pool.address, self._table_address, native.address, done, count)
            if words[_FAILED]:
                words[_FAILED] = 0
                raise InputError(f"{self.steps[done - 1].layer}: an index is out of range")

    def timed(self, context: Context) -> list[Timing]:
        stamps = np.empty(len(self.steps) + 1, np.int64)
        ends = stamps[1:]
        # The runner's clock is not Python's everywhere, so both are read at the start.
        start, stamps[0] = time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self.run(context, ends)
        times = (stamps[self._bounds] - stamps[0] + start).tolist()
        return [Timing(begin, end - begin) for begin, end in itertools.pairwise(times)]
