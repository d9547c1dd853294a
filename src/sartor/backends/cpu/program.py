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
from sartor.backends.cpu.abi import ARRAY_DATA, WORD, InContext, InProgram
from sartor.backends.cpu.kernels import Kernel, compile_all
from sartor.backends.cpu.pool import Pool
from sartor.backends.handles import ALIGNMENT, HOST, Context, Slot
from sartor.ir import Array, ceil_div
from sartor.support.errors import InputError

_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, which alone would take longer than a small model's kernels."""
    return _pointer_at(id(array) + ARRAY_DATA).value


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
    first_unit: int = 0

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
    scratch: Any = None  # the context's record of the one whose address is in the words

    def fit(self, slots: int) -> None:
        words = np.zeros(InContext.SLOTS + slots, np.int64)
        address = ctypes.c_void_p(address_of(words))
        self.words, self.address, self.scratch, self.slots = words, address, None, slots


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
        stride = ceil_div(scratch, 2 * ALIGNMENT) * 2 * ALIGNMENT
        self.scratch_bytes = self._threads * stride
        slots = {at.number for step in steps for at, _ in step.pointers if isinstance(at, Slot)}
        self._slot_count = max(slots, default=-1) + 1

        arguments = [step.arguments() for step in steps]
        self._arguments = np.array([word for each in arguments for word in each], np.int64)
        starts = address_of(self._arguments) + WORD * np.cumsum([0, *map(len, arguments)])
        table = [
            (step.kernel.code.address, at, step.first_unit, step.units, step.threads)
            for step, at in zip(steps, starts, strict=False)
        ]
        self._table, self._count = np.array(table, np.int64), len(steps)
        head = pool.address, address_of(self._table), len(steps), stride, 0, len(slots)
        self._words = np.array([*head, *slots], np.int64)
        self._address = ctypes.c_void_p(address_of(self._words))

    def __reduce__(self) -> Any:
        parts = [self.steps[first:stop] for first, stop in itertools.pairwise(self._bounds)]
        return CpuProgram, (self.workloads, parts, self._pool)

    def run(self, context: Context, address: ctypes.c_void_p | None = None) -> None:
        """`address` is that of other words than the program's own."""
        native = context.local(CpuProgram, _NativeContext)
        if native.slots < self._slot_count:
            native.fit(self._slot_count)
        pool, buffers = self._pool, context.buffers
        if type(buffers) is not list or len(buffers) < self._slot_count:
            raise InputError(f"the context needs a list of {self._slot_count} buffers")
        if pool.threads < self._threads:  # after a fork
            pool.grow(self._threads)
        if self.scratch_bytes:
            found = context.scratches.get(HOST)
            if found is None or found is not native.scratch or found[0] < self.scratch_bytes:
                address_now = address_of(context.scratch(self.scratch_bytes))
                native.words[InContext.SCRATCH] = address_now
                native.scratch = context.scratches[HOST]
        done = 0
        while done < self._count:
            done = pool.run(address or self._address, native.address, id(buffers), done)
            if done < 0:
                raise InputError(f"{self.steps[-done - 1].layer}: an index is out of range")

    def timed(self, context: Context) -> list[Timing]:
        stamps, words = np.empty(len(self.steps) + 1, np.int64), self._words.copy()
        words[InProgram.TIMESTAMPS] = address_of(stamps) + WORD
        # The runner's clock is not Python's everywhere, so both are read at the start.
        start, stamps[0] = time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self.run(context, ctypes.c_void_p(address_of(words)))
        times = (stamps[self._bounds] - stamps[0] + start).tolist()
        return [Timing(begin, end - begin) for begin, end in itertools.pairwise(times)]
