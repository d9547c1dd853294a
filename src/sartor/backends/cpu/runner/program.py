"""Links workloads into a table of steps, which one native call runs."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sartor.backends.cpu.kernels import compile_all
from sartor.backends.cpu.runner.abi import WORD, InContext, InProgram
from sartor.backends.cpu.runner.chains import take_turns
from sartor.backends.cpu.runner.steps import Step, address_of
from sartor.backends.cpu.runner.thread_pool import ThreadPool
from sartor.backends.handles import ALIGNMENT, HOST, Band, Context, Slot
from sartor.backends.interface import Program, Timing
from sartor.ir import ceil_div
from sartor.support.errors import InputError


class _NativeContext:
    """The native table of one context (see `InContext`). It grows to fit the programs run."""

    slots = -1
    scratch: Any = None  # the entry of `Context.scratches` whose address the table holds

    def fit(self, slots: int) -> None:
        words = np.zeros(InContext.SLOTS + slots, np.int64)
        address = ctypes.c_void_p(address_of(words))
        self.words, self.address, self.scratch, self.slots = words, address, None, slots


class CpuProgram(Program):
    def __init__(self, workloads: Sequence[Any], pool: ThreadPool) -> None:
        """Compiles the kernels and builds the tables, for configured cpu workloads."""
        super().__init__(workloads)
        self._owners, steps, chains = _in_order(workloads)
        self.steps = steps
        spares = (kernel for each in workloads for kernel in each.spares)
        compile_all([*(step.kernel for step in steps), *spares])
        self._pool = pool
        self._threads = max((step.threads for step in steps), default=1)
        self._pool.grow(self._threads)
        scratch = max((step.scratch_bytes for step in steps), default=0)
        stride = ceil_div(scratch, 2 * ALIGNMENT) * 2 * ALIGNMENT
        self.scratch_bytes = shared = self._threads * stride
        # Bands lie after the threads' own scratch. Chains never run at once, so they share space.
        bands: dict[Band, int] = {}
        for sizes in chains:
            rooms = (ceil_div(each, ALIGNMENT) * ALIGNMENT for each in sizes.values())
            *starts, end = itertools.accumulate(rooms, initial=shared)
            bands.update(zip(sizes, starts, strict=True))
            self.scratch_bytes = max(self.scratch_bytes, end)
        slots = {at.number for step in steps for at, _ in step.pointers if isinstance(at, Slot)}
        self._slot_count = max(slots, default=-1) + 1

        arguments = [step.arguments(bands) for step in steps]
        self._arguments = np.array([word for each in arguments for word in each], np.int64)
        places = address_of(self._arguments) + WORD * np.cumsum([0, *map(len, arguments)])
        table = [
            (step.kernel.code.address, at, step.first_unit, step.units, step.threads)
            for step, at in zip(steps, places, strict=False)
        ]
        self._table, self._count = np.array(table, np.int64), len(steps)
        head = pool.address, address_of(self._table), len(steps), stride, 0, len(slots)
        self._words = np.array([*head, *slots], np.int64)
        self._address = ctypes.c_void_p(address_of(self._words))

    def __reduce__(self) -> Any:
        return CpuProgram, (self.workloads, self._pool)

    def run(self, context: Context, address: ctypes.c_void_p | None = None) -> None:
        """Runs all steps. `timed` passes the `address` of a header that asks for timestamps."""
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
                raise self._failure(-done - 1)

    def bound(self, context: Context, first: list[Any]) -> Callable[[list[Any]], None]:
        native, pool, threads, count = _NativeContext(), self._pool, self._threads, self._count
        native.fit(self._slot_count)
        native.scratch = context.scratch(self.scratch_bytes)
        native.words[InContext.SCRATCH] = address_of(native.scratch)
        run, address = pool.run, self._address

        def call(rest: list[Any]) -> None:
            if pool.threads < threads:  # after a fork
                pool.grow(threads)
            buffers, done = first + rest, 0
            while done < count:
                done = run(address, native.address, id(buffers), done)
                if done < 0:
                    raise self._failure(-done - 1)

        return call

    def _failure(self, step: int) -> InputError:
        return InputError(f"{self.steps[step].layer}: an index is out of range")

    def timed(self, context: Context) -> list[Timing]:
        stamps, words = np.empty(len(self.steps) + 1, np.int64), self._words.copy()
        words[InProgram.TIMESTAMPS] = address_of(stamps) + WORD
        # The runner's clock is not Python's everywhere, so both are read at the start.
        start, stamps[0] = time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self.run(context, ctypes.c_void_p(address_of(words)))
        durations = np.zeros(len(self.workloads), np.int64)
        np.add.at(durations, self._owners, np.diff(stamps))  # a chain's turns, as if end to end
        times = [*itertools.accumulate(durations.tolist(), initial=start)]
        return [Timing(begin, end - begin) for begin, end in itertools.pairwise(times)]


def _in_order(workloads: Sequence[Any]) -> tuple[list[int], list[Step], list[dict[Band, int]]]:
    """Returns each step's workload number, the steps, and the band sizes of each chain."""
    owned, chains, links = [], [], []
    for number, workload in enumerate(workloads):
        if workload.link is None:
            owned += [(number, step) for step in workload.steps]
            continue
        links.append(workload.link)
        if workload.link.band is None:
            turns, first = take_turns(links), number + 1 - len(links)
            owned += [(first + place, step) for place, step in turns.steps]
            chains.append(turns.bands)
            links = []
    assert not links, "a program must hold the whole of a chain"
    return [number for number, _ in owned], [step for _, step in owned], chains
