"""The layout of the tables of 64-bit words that Python, the native runner and kernels share."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from sartor.kernels.builder import Statement
from sartor.kernels.expr import Expr, Size, index, load, symbol
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store

WORD = 8  # bytes


@dataclass(frozen=True)
class Function:
    """A function in the kernel language, ready to be printed as LLVM IR."""

    name: str
    parameters: tuple[Expr, ...]
    body: list[Statement]
    result: Expr | None = None


# A kernel computes the units from BEGIN up to END of one step. ARGUMENTS holds two words for each
# pointer: the index of the context's word that has its base address, and an offset in bytes. The
# sizes that vary between calls follow.
ARGUMENTS = symbol("arguments", Scalar.POINTER)
CONTEXT = symbol("context", Scalar.POINTER, mutable=True)
SCRATCH = symbol("scratch", Scalar.POINTER, mutable=True)
BEGIN, END = symbol("begin"), symbol("end")
KERNEL_PARAMETERS = (ARGUMENTS, CONTEXT, SCRATCH, BEGIN, END)


class InProgram(IntEnum):
    """The index of each word in a program's header."""

    POOL = 0
    STEPS = 1  # the address of its step table
    STEP_COUNT = 2
    SCRATCH_STRIDE = 3
    TIMESTAMPS = 4  # null, or room for a word for each step: the nanosecond at which it ended
    SLOT_COUNT = 5
    SLOTS = 6  # from here on, the numbers of the slots that it uses


class InStep(IntEnum):
    """The index of each word in a row of a program's step table."""

    KERNEL = 0
    ARGUMENTS = 1
    FIRST_UNIT = 2
    UNITS = 3
    THREADS = 4


class InContext(IntEnum):
    """The index of each word in the table that belongs to one run."""

    FAILED = 0  # set by a kernel whose check fails
    SCRATCH = 1
    SCRATCH_STRIDE = 2  # bytes from one thread's scratch to the next
    NULL = 3  # always 0, as the base of absolute addresses
    SLOTS = 4  # from here on, the address of each slot's buffer


# Where the C interfaces of CPython and NumPy put a list's items and an array's data, in bytes.
LIST_ITEMS = object.__basicsize__ + WORD
ARRAY_DATA = object.__basicsize__


def word(table: Expr, at: Size, scalar: Scalar = Scalar.INDEX) -> Expr:
    return load(table, scalar, at if isinstance(at, Expr) else int(at))


def set_word(table: Expr, at: Size, value: Size) -> Store:
    value = index(value)
    return Store(table, value.type, index(at if isinstance(at, Expr) else int(at)), value)
