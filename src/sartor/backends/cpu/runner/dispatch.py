"""The native loop over a program's steps, and the workers that share each step with it.

The caller's thread leads. For a step that is worth sharing it deals out the units: every thread
gets the same stretch as in the step before, so its rows are still in its cache. A thread claims
half of what is left of its stretch at a time, then takes from the far end of the others'. The step
ends when its units are done, not when all threads arrive, so a late or absent worker holds up
nobody. While a worker holds a claimed unit the step cannot end, which is what makes it safe to
read the job; at other times it touches nothing but the pool.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from sartor.backends.cpu.llvm import intrinsics
from sartor.backends.cpu.runner.abi import (
    ARRAY_DATA,
    CONTEXT,
    LIST_ITEMS,
    WORD,
    Function,
    InContext,
    InProgram,
    InStep,
    set_word,
    word,
)
from sartor.backends.cpu.targets.isa import Isa
from sartor.kernels.builder import Builder
from sartor.kernels.expr import TRUE, Expr, Size, advance, equal, literal, select, symbol, unequal
from sartor.kernels.scalar import Scalar

SLICE_NANOSECONDS = 250_000_000  # a long run returns to Python this often, for Ctrl-C
_SPINS_BETWEEN_YIELDS = 256

POINTER = Scalar.POINTER
POOL = symbol("pool", POINTER, mutable=True)


class InPool(IntEnum):
    """Groups that different threads write are 128 bytes apart."""

    # C functions: CPython's locks work without the GIL, and wherever Python does.
    ACQUIRE = 0
    RELEASE = 1
    CLOCK = 2
    YIELD = 3
    PATIENCE = 4  # for how many nanoseconds an idle worker stays awake
    ENDING = 5  # set when no run can come any more
    PROCESS = 6  # the one that the workers are in
    TAKEN = 16  # 1 while a run is sharing a step
    STEP = 32
    CONTEXT = 33
    DONE = 34  # units
    SEATS = 48


class InSeat(IntEnum):
    """One for each thread. The leader has the first."""

    STRETCH = 0  # the end of its unclaimed units in the high half, and the first in the low
    ASLEEP = 1
    LOCK = 2  # held, except to wake the worker
    POOL = 3
    NUMBER = 4
    THREAD = 5  # its pthread_t, once it has been started
    WORDS = 16


def seat(thread: int) -> int:
    return InPool.SEATS + thread * InSeat.WORDS


def _pool(field: InPool) -> Expr:
    return advance(POOL, field * WORD)


def _seat(thread: Size, field: InSeat) -> Expr:
    return advance(POOL, (thread * int(InSeat.WORDS) + (InPool.SEATS + field)) * WORD)


def _stretch(begin: Expr, end: Expr) -> Expr:
    return (end << 32) | begin


def _has_units(stretch: Expr) -> Expr:
    return (stretch & 0xFFFFFFFF) < (stretch >> 32)


def _now(k: Builder, timespec: Expr) -> Expr:
    clock = literal(time.CLOCK_MONOTONIC, Scalar.INT32)
    k.evaluate(intrinsics.call(word(POOL, InPool.CLOCK, POINTER), clock, timespec))
    return k.let(word(timespec, 0) * 1_000_000_000 + word(timespec, 1))


def _call_kernel(k: Builder, step: Expr, context: Expr, thread: Size, *units: Size) -> None:
    stride = word(context, InContext.SCRATCH_STRIDE)
    scratch = advance(word(context, InContext.SCRATCH, POINTER), stride * thread)
    kernel, arguments = word(step, InStep.KERNEL, POINTER), word(step, InStep.ARGUMENTS, POINTER)
    first = word(step, InStep.FIRST_UNIT)
    k.evaluate(intrinsics.call(kernel, arguments, context, scratch, *(first + x for x in units)))


@contextmanager
def _spinning(k: Builder, isa: Isa, condition: Expr) -> Iterator[None]:
    """Spins while `condition` holds. Now and then it offers the core up, and runs the body."""
    spins = k.variable(0)
    with k.repeat_while(condition):
        k.evaluate(intrinsics.relax(isa.architecture))
        k.assign(spins, spins + 1)
        with k.when(equal(spins % _SPINS_BETWEEN_YIELDS, 0)):
            k.evaluate(intrinsics.call(word(POOL, InPool.YIELD, POINTER)))
            yield


def _take_part(k: Builder, thread: Size, leads: bool) -> None:
    """Runs its own stretch, and then what is left of the others'."""
    finished, visited, threads = k.variable(0), k.variable(0), k.variable(1)
    if leads:
        k.assign(threads, word(word(POOL, InPool.STEP, POINTER), InStep.THREADS))
    with k.repeat_while(visited < threads):
        own, onward = equal(visited, 0), visited + thread
        address = _seat(select(own | (onward < threads), onward, onward - threads), InSeat.STRETCH)
        stretch = k.let(intrinsics.atomic_load(address))
        with k.when(_has_units(stretch)):
            begin, end = stretch & 0xFFFFFFFF, stretch >> 32
            count = (end - begin + 1) >> 1
            left = select(own, _stretch(begin + count, end), _stretch(begin, end - count))
            with k.when(intrinsics.atomic_replace(address, stretch, left)):
                step = k.let(word(POOL, InPool.STEP, POINTER))
                context = k.let(word(POOL, InPool.CONTEXT, POINTER))
                first = k.let(select(own, begin, end - count))
                _call_kernel(k, step, context, thread, first, first + count)
                k.assign(finished, finished + count)
                k.assign(threads, word(step, InStep.THREADS))
        with k.otherwise():
            k.assign(visited, visited + 1)
    with k.when(finished > 0):
        k.evaluate(intrinsics.atomic_add(_pool(InPool.DONE), finished))


def _wake(k: Builder, threads: Expr) -> None:
    k.evaluate(intrinsics.fence())
    for thread in k.range(1, threads):
        asleep = _seat(thread, InSeat.ASLEEP)
        with (
            k.when(intrinsics.atomic_load(asleep) > 0),
            k.when(intrinsics.atomic_swap(asleep, 0) > 0),
        ):
            lock = word(_seat(thread, InSeat.LOCK), 0, POINTER)
            k.evaluate(intrinsics.call(word(POOL, InPool.RELEASE, POINTER), lock))


def _share(k: Builder, isa: Isa, step: Expr) -> None:
    units, threads = k.let(word(step, InStep.UNITS)), k.let(word(step, InStep.THREADS))
    k.store(set_word(POOL, InPool.STEP, step))
    k.store(set_word(POOL, InPool.CONTEXT, CONTEXT))
    k.evaluate(intrinsics.atomic_store(_pool(InPool.DONE), 0))
    for thread in k.range(0, threads):
        stretch = _stretch(units * thread // threads, units * (thread + 1) // threads)
        k.evaluate(intrinsics.atomic_store(_seat(thread, InSeat.STRETCH), stretch))
    _wake(k, threads)
    _take_part(k, 0, leads=True)
    with _spinning(k, isa, intrinsics.atomic_load(_pool(InPool.DONE)) < units):
        pass


def _fill_context(k: Builder, program: Expr, buffers: Expr) -> None:
    """`buffers` is a Python list of arrays, which only the calling thread changes."""
    k.store(set_word(CONTEXT, InContext.FAILED, 0))
    k.store(set_word(CONTEXT, InContext.SCRATCH_STRIDE, word(program, InProgram.SCRATCH_STRIDE)))
    items = k.let(word(buffers, LIST_ITEMS // WORD, POINTER))
    for number in k.range(0, word(program, InProgram.SLOT_COUNT)):
        slot = k.let(word(program, number + int(InProgram.SLOTS)))
        data = word(word(items, slot, POINTER), ARRAY_DATA // WORD)
        k.store(set_word(CONTEXT, slot + int(InContext.SLOTS), data))


def run_function(isa: Isa) -> Function:
    """Runs the steps from `first` on, and returns the number of the first that it has not run.

    It returns early when its time slice is over, and after a failed check with the number negated.
    """
    program, buffers = symbol("program", POINTER), symbol("buffers", POINTER)
    first = symbol("first")
    k = Builder()
    k.declare(POOL, word(program, InProgram.POOL, POINTER))
    _fill_context(k, program, buffers)
    steps, stamps = (word(program, x, POINTER) for x in (InProgram.STEPS, InProgram.TIMESTAMPS))
    timespec = k.variable(intrinsics.stack_words(2))
    deadline = _now(k, timespec) + SLICE_NANOSECONDS
    number, going = k.variable(first), k.variable(TRUE)
    with k.repeat_while(going & (number < word(program, InProgram.STEP_COUNT))):
        step = k.let(advance(steps, number * (len(InStep) * WORD)))
        shared = k.variable(word(step, InStep.THREADS) > 1)
        with k.when(shared):  # if another run has the pool, this one goes on alone
            k.assign(shared, intrinsics.atomic_replace(_pool(InPool.TAKEN), 0, 1))
        with k.when(shared):
            _share(k, isa, step)
            k.evaluate(intrinsics.atomic_store(_pool(InPool.TAKEN), 0))
        with k.otherwise():
            _call_kernel(k, step, CONTEXT, 0, 0, word(step, InStep.UNITS))
        now = _now(k, timespec)
        with k.when(unequal(word(program, InProgram.TIMESTAMPS), 0)):
            k.store(set_word(stamps, number, now))
        k.assign(going, equal(word(CONTEXT, InContext.FAILED), 0) & (now < deadline))
        k.assign(number, number + 1)
    result = k.let(select(equal(word(CONTEXT, InContext.FAILED), 0), number, -number))
    return Function("run", (program, CONTEXT, buffers, first), k.body, result)


def end_function(isa: Isa) -> Function:
    """Tells the workers among the first `threads` to return."""
    threads = symbol("threads")
    k = Builder()
    k.evaluate(intrinsics.atomic_store(_pool(InPool.ENDING), 1))
    _wake(k, threads)
    return Function("end", (POOL, threads), k.body)


def work_function(isa: Isa) -> Function:
    """A worker's whole life, as `pthread_create` starts it. It never touches Python's state."""
    own = symbol("seat", POINTER)
    k = Builder()
    k.declare(POOL, word(own, InSeat.POOL, POINTER))
    thread = k.let(word(own, InSeat.NUMBER))
    timespec = k.variable(intrinsics.stack_words(2))
    asleep = _seat(thread, InSeat.ASLEEP)
    goes_on = equal(intrinsics.atomic_load(_pool(InPool.ENDING)), 0)
    idle = goes_on & ~_has_units(intrinsics.atomic_load(_seat(thread, InSeat.STRETCH)))
    with k.repeat_while(goes_on):
        bedtime = k.variable(_now(k, timespec) + word(POOL, InPool.PATIENCE))
        with _spinning(k, isa, idle), k.when(_now(k, timespec) > bedtime):
            k.evaluate(intrinsics.atomic_swap(asleep, 1))
            sleeps = k.variable(idle)
            with k.when(~sleeps):  # work came just now, and perhaps a wake-up call with it
                k.assign(sleeps, equal(intrinsics.atomic_swap(asleep, 0), 0))
            with k.when(sleeps):
                lock = word(_seat(thread, InSeat.LOCK), 0, POINTER)
                wait = literal(1, Scalar.INT32)
                k.evaluate(intrinsics.call(word(POOL, InPool.ACQUIRE, POINTER), lock, wait))
                k.assign(bedtime, _now(k, timespec) + word(POOL, InPool.PATIENCE))
        _take_part(k, thread, leads=False)
    return Function("work", (own,), k.body)
