"""The native interpreter of step tables, written in the kernel language.

It does every instruction but `HOST`, so a whole model, with its branches and loops, is one call.
It uses nothing of Python's: its only argument beside the first instruction is the registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sartor.backends.cpu.targets import intrinsics
from sartor.backends.cpu.runner import dispatch
from sartor.backends.cpu.runner.abi import CONTEXT, WORD, Function, InStep, set_word, word
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.steps.table import (
    INSTRUCTION_WORDS,
    LARGEST_RESULT,
    LOG_ENTRIES,
    InLog,
    InRecord,
    InSlot,
    Opcode,
    Register,
)
from sartor.kernels.builder import Builder
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    advance,
    cast,
    clamp,
    equal,
    load,
    maximum,
    minimum,
    select,
    symbol,
    unequal,
)
from sartor.kernels.scalar import Scalar

SLICE_NANOSECONDS = 250_000_000  # a long run pauses this often, for Ctrl-C
CYCLES_WORTH_A_THREAD = 3000  # handing work over, and waiting for it, costs about a third of this
CYCLES_A_PIECE = 250_000_000  # for each thread. A longer kernel runs in pieces, to allow a pause

POINTER = Scalar.POINTER
_LOADED = {1: Scalar.UINT8, 2: Scalar.UINT16, 4: Scalar.UINT32}
_LOADED |= {-1: Scalar.INT8, -2: Scalar.INT16, -4: Scalar.INT32, -8: Scalar.INT64}


def run_function(isa: Isa) -> Function:
    """Writes the function behind `machine.Interpreter`."""
    first = symbol("first")
    writer = _Interpreter(isa, first)
    return Function("run", (CONTEXT, first), writer.k.body, writer.result)


def _register(number: Size, scalar: Scalar = Scalar.INDEX) -> Expr:
    return word(CONTEXT, number, scalar)


def _of_slot(slot: Expr, field: InSlot) -> Expr:
    return slot * len(InSlot) + (Register.SLOTS + field)


class _Interpreter:
    def __init__(self, isa: Isa, first: Expr) -> None:
        self.k = k = Builder()
        self._isa = isa
        k.declare(dispatch.POOL, _register(Register.POOL, POINTER))
        with k.when(equal(first, 0)):
            for each in (Register.FAILED, Register.UNITS_DONE, Register.LOGGED):
                self._set(each, 0)
        self._timespec = k.variable(intrinsics.stack_words(2))
        self._step = k.variable(intrinsics.stack_words(len(InStep)))
        self._deadline = dispatch.now(k, self._timespec) + SLICE_NANOSECONDS
        self._at, self._next = k.variable(first), k.variable(first)
        self._goes_on, self._pauses = k.variable(TRUE), k.variable(~TRUE)
        code = k.let(_register(Register.CODE, POINTER))
        with k.repeat_while(self._goes_on & ~self._pauses):
            k.assign(self._at, self._next)
            k.assign(self._next, self._at + 1)
            row = k.let(advance(code, self._at * (INSTRUCTION_WORDS * WORD)))
            self._instruction(*(k.let(word(row, n)) for n in range(INSTRUCTION_WORDS)))
        self.result = k.let(select(self._pauses, -1 - self._next, self._at))

    def _set(self, register: Size, value: Size) -> None:
        self.k.store(set_word(CONTEXT, register, value))

    @contextmanager
    def _case(self, opcode: Expr, wanted: Opcode) -> Iterator[None]:
        with self.k.when(equal(opcode, int(wanted))):
            yield

    def _instruction(self, opcode: Expr, a: Expr, b: Expr, c: Expr) -> None:
        k = self.k
        with self._case(opcode, Opcode.KERNEL):
            self._kernel(k.let(advance(_register(Register.RECORDS, POINTER), a * WORD)))
        with k.otherwise():
            with k.when(opcode <= int(Opcode.MOVE)):
                self._arithmetic(opcode, a, k.let(_register(b)), k.let(_register(c)))
            with k.otherwise():
                self._control(opcode, a, b, c)

    def _arithmetic(self, opcode: Expr, target: Expr, x: Expr, y: Expr) -> None:
        k = self.k
        result = k.variable(x)
        # The same in floats shows an overflow, with room to spare for their rounding.
        rough_x, rough_y = (cast(cast(each, Scalar.INT64), Scalar.FLOAT32) for each in (x, y))
        rough = k.variable(rough_x * 0)
        with self._case(opcode, Opcode.ADD):
            k.assign(result, x + y)
            k.assign(rough, rough_x + rough_y)
        with self._case(opcode, Opcode.MULTIPLY):
            k.assign(result, x * y)
            k.assign(rough, rough_x * rough_y)
        with self._case(opcode, Opcode.DIVIDE):
            k.assign(result, select(equal(y, 0), 0, 0 - x))
            with k.when(unequal(y, 0) & unequal(y, -1)):  # either could trap
                quotient = k.let(x // y)
                rest = k.let(x - quotient * y)
                k.assign(
                    result, select(unequal(rest, 0) & ((rest ^ y) < 0), quotient - 1, quotient)
                )
            k.assign(rough, cast(cast(result, Scalar.INT64), Scalar.FLOAT32))
        with self._case(opcode, Opcode.MINIMUM):
            k.assign(result, minimum(x, y))
        with self._case(opcode, Opcode.MAXIMUM):
            k.assign(result, maximum(x, y))
        k.assign(self._goes_on, (rough <= LARGEST_RESULT) & (rough >= -LARGEST_RESULT))
        # Workers read the registers, and a store would take the line out of their caches.
        with k.when(unequal(_register(target), result)):
            self._set(target, result)

    def _control(self, opcode: Expr, a: Expr, b: Expr, c: Expr) -> None:
        k = self.k
        k.assign(self._goes_on, opcode < int(Opcode.HOST))
        with self._case(opcode, Opcode.GUARD_EQUAL):
            k.assign(self._goes_on, equal(_register(a), _register(b)))
        with self._case(opcode, Opcode.GUARD_UNEQUAL):
            k.assign(self._goes_on, unequal(_register(a), _register(b)))
        with self._case(opcode, Opcode.GUARD_AT_LEAST):
            k.assign(self._goes_on, _register(a) >= _register(b))
        with self._case(opcode, Opcode.RESERVE):
            k.assign(self._goes_on, _register(_of_slot(a, InSlot.CAPACITY)) >= _register(b))
        with self._case(opcode, Opcode.JUMP), k.when(_register(a) <= 0):
            k.assign(self._next, b)
            with k.when(b < self._at):  # even a loop without kernels must hear Ctrl-C
                k.assign(self._pauses, dispatch.now(k, self._timespec) >= self._deadline)
        with self._case(opcode, Opcode.LOAD):
            address = k.let(_register(b, POINTER))
            for nbytes, scalar in _LOADED.items():
                with k.when(equal(c, nbytes)):
                    element = cast(load(address, scalar, 0), Scalar.INT64)
                    self._set(a, cast(element, Scalar.INDEX))
        with self._case(opcode, Opcode.SWAP):
            for field in InSlot:
                first, second = (k.let(_register(_of_slot(each, field))) for each in (a, b))
                self._set(_of_slot(a, field), second)
                self._set(_of_slot(b, field), first)
        with self._case(opcode, Opcode.ENTER), k.when(unequal(_register(Register.LOG), 0)):
            self._log(dispatch.now(k, self._timespec))

    def _kernel(self, record: Expr) -> None:
        k, step = self.k, self._step
        first, units, cycles, stride = (
            k.let(_register(word(record, field)))
            for field in (
                InRecord.FIRST_UNIT,
                InRecord.UNITS,
                InRecord.CYCLES,
                InRecord.SCRATCH_STRIDE,
            )
        )
        with k.when(units > 0):
            most = minimum(word(record, InRecord.MOST_THREADS), units)
            threads = k.let(clamp(cycles // CYCLES_WORTH_A_THREAD, 1, most))
            done, piece = k.let(_register(Register.UNITS_DONE)), k.variable(units)
            with k.when(cycles >= threads * (2 * CYCLES_A_PIECE)):
                rounds = k.let(minimum(cycles // (threads * CYCLES_A_PIECE) * threads, units))
                k.assign(piece, minimum((units + rounds - 1) // rounds * threads, units - done))
                is_last = done + piece >= units
                self._set(Register.UNITS_DONE, select(is_last, 0, done + piece))
                k.assign(self._next, select(is_last, self._next, self._at))
            kernels = k.let(_register(Register.KERNELS, POINTER))
            fields: dict[InStep, Expr] = {
                InStep.KERNEL: word(kernels, word(record, InRecord.KERNEL), POINTER),
                InStep.ARGUMENTS: advance(record, InRecord.ARGUMENTS * WORD),
                InStep.FIRST_UNIT: first + done,
                InStep.UNITS: piece,
                InStep.THREADS: minimum(threads, piece),
                InStep.SCRATCH_STRIDE: stride,
            }
            for field, value in fields.items():
                k.store(set_word(step, field, value))
            dispatch.run_step(k, self._isa, step)
            now = dispatch.now(k, self._timespec)
            k.assign(self._pauses, now >= self._deadline)
            with k.when(unequal(_register(Register.LOG), 0)):
                self._log(now)
            with k.when(unequal(_register(Register.FAILED), 0)):
                k.assign(self._pauses, TRUE)
                k.assign(self._next, self._at)

    def _log(self, now: Expr) -> None:
        k = self.k
        count = k.let(_register(Register.LOGGED))
        row = k.let(advance(_register(Register.LOG, POINTER), count * (len(InLog) * WORD)))
        k.store(set_word(row, InLog.INSTRUCTION, self._at))
        k.store(set_word(row, InLog.NANOSECONDS, now))
        self._set(Register.LOGGED, count + 1)
        k.assign(self._pauses, self._pauses | (count + 1 >= LOG_ENTRIES))
