"""Compiled kernels. Equal schedules share one, across layers, specialisations and models."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

from sartor.backends.cpu.abi import ARGUMENTS, CONTEXT, KERNEL_PARAMETERS, Function, word
from sartor.backends.cpu.jit import Library
from sartor.backends.cpu.schedules.base import Schedule
from sartor.kernels.builder import Builder, Declare
from sartor.kernels.expr import advance
from sartor.kernels.generalise import Call, pointer_parameter, size_parameter
from sartor.kernels.scalar import Scalar


class Kernel:
    """It has an address once it has been through `compile_all`."""

    address: int

    def __init__(self, call: Call[Schedule]) -> None:
        self.schedule = call.form
        self._pointers, self._sizes = len(call.pointers), len(call.sizes)
        self.library: Library | None = None

    def function(self, suffix: int = 0) -> Function:
        k = Builder()
        for number in range(self._pointers):
            base = word(CONTEXT, word(ARGUMENTS, 2 * number), Scalar.POINTER)
            address = advance(base, word(ARGUMENTS, 2 * number + 1))
            k.body.append(Declare(pointer_parameter(number), address))
        for number in range(self._sizes):
            size = word(ARGUMENTS, 2 * self._pointers + number)
            k.body.append(Declare(size_parameter(number), size))
        self.schedule.emit(k)
        name = f"{self.schedule.name}_{self.schedule.isa.name}_{suffix}"
        return Function(name, KERNEL_PARAMETERS, k.body)


_kernels: weakref.WeakValueDictionary[Schedule, Kernel] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def kernel_for(call: Call[Schedule]) -> Kernel:
    with _lock:
        return _kernels.setdefault(call.form, Kernel(call))


def compile_all(kernels: Iterable[Kernel]) -> None:
    """Those that are new go into one library. All are for the same instruction set."""
    with _lock:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel.library is None]
        if not new:
            return
        functions = [kernel.function(number) for number, kernel in enumerate(new)]
        library = Library(functions, new[0].schedule.isa)
        for kernel, function in zip(new, functions, strict=True):
            kernel.address, kernel.library = library.address(function.name), library
