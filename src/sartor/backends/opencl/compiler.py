"""From schedules to functions that are built and ready to launch."""

from __future__ import annotations

import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.backends.opencl.devices import pyopencl, reporting
from sartor.backends.opencl.dot_products import DOT_PRODUCTS, DotProduct, known_answers
from sartor.backends.opencl.grid import Schedule
from sartor.backends.opencl.memory import Buffer, DeviceMemory, Stream
from sartor.backends.opencl.printer import Source, preamble, print_kernel
from sartor.ir import ceil_div
from sartor.kernels.expr import Expr, index
from sartor.support.errors import BackendError

GROUP_SIZE = 64
# Work-items on the first axis of a launch. With 2**31 in all, neither axis reaches 65,535 groups.
MOST_WIDTH = 3 << 14

_building = threading.Lock()  # it also guards the process's warning filters while they are changed
_verdicts: dict[tuple[DeviceMemory, DotProduct], bool] = {}


@dataclass(frozen=True)
class Launch:
    """One use of a kernel."""

    layer: str
    schedule: Schedule  # generalised
    pointers: tuple[tuple[Any, int], ...]  # a `Buffer` or a `Slot`, and a byte offset into it
    sizes: tuple[int, ...]


@dataclass
class Function:
    """A kernel for all launches with one schedule. `items` and `scratch_bytes` follow the sizes."""

    name: str
    items: Expr
    scratch_bytes: Expr
    checks: bool
    offset_format: str
    program: Any = None
    group_size: int = GROUP_SIZE

    def grid(self, items: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The global and local sizes for at least this many work-items."""
        height = ceil_div(items, MOST_WIDTH)
        groups = ceil_div(ceil_div(items, height), self.group_size)
        return (groups * self.group_size, height), (self.group_size, 1)

    def arguments(
        self, launch: Launch, items: int, scratch: Any, error: Buffer | None, code: int
    ) -> list[Any]:
        """Bytes for each number, and the buffers as they are given, in the order of `Source`."""
        arguments: list[Any] = [struct.pack("I", items)]
        for buffer, offset in launch.pointers:
            arguments += [buffer, struct.pack(self.offset_format, offset)]
        arguments += [struct.pack("i", size) for size in launch.sizes]
        if self.scratch_bytes is not index(0):
            arguments.append(scratch)
        if self.checks:
            arguments += [error, struct.pack("i", code)]
        return arguments


@contextmanager
def naming(layer: object) -> Iterator[None]:
    """Puts the layer's name before a BackendError."""
    try:
        yield
    except BackendError as error:
        raise BackendError(f"{layer}: {error}") from None


class Compiler:
    """Builds each schedule once, and keeps it as long as the model lives."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._device = memory.device.native
        self._functions: dict[Schedule, Function] = {}
        self._options = ["-cl-std=CL1.2", "-w"]
        exact = pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        if self._device.single_fp_config & exact:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def functions(self, launches: Sequence[Launch]) -> list[Function]:
        """One for each launch. Those that are new are built together, as one program."""
        with _building:
            new = {each.schedule: each for each in reversed(launches)}
            missing = [
                each for each in reversed(new.values()) if each.schedule not in self._functions
            ]
            if missing:
                self._add(missing)
            return [self._functions[each.schedule] for each in launches]

    def dot_product(self) -> DotProduct | None:
        """The first that the device lists, builds and gets right. Each is tried once a process."""
        listed = self._device.extensions.split()
        with _building:
            for each in (each for each in DOT_PRODUCTS if each.extension in listed):
                key = self._memory, each
                if key not in _verdicts:
                    _verdicts[key] = self._gives_known_answers(each)
                if _verdicts[key]:
                    return each
        return None

    def _gives_known_answers(self, dot_product: DotProduct) -> bool:
        cl, memory = pyopencl(), self._memory
        questions, expected = known_answers()
        answers = np.zeros_like(expected)
        try:
            program = self._build([Source(dot_product.trial, checks=False)])
            buffers = memory.constant(questions), memory.allocate(answers.nbytes)
            with reporting("try a dot product"):
                kernel, queue = cl.Kernel(program, "trial"), Stream(memory).queue
                kernel.set_args(*(each.native for each in buffers))
                cl.enqueue_nd_range_kernel(queue, kernel, answers.shape, None)
                cl.enqueue_copy(queue, answers, buffers[1].native)
        except BackendError:
            return False
        return np.array_equal(answers, expected)

    def _add(self, launches: Sequence[Launch]) -> None:
        printed = [self._print(launch, number) for number, launch in enumerate(launches)]
        try:
            program = self._build([source for _, source in printed])
        except BackendError:
            for launch, (_, source) in zip(launches, printed, strict=True):
                with naming(launch.layer):
                    self._build([source])
            raise
        stream, spare = Stream(self._memory), self._memory.allocate(0)
        for launch, (function, _) in zip(launches, printed, strict=True):
            function.program = program
            with naming(launch.layer), reporting("launch a kernel"):
                self._try_out(function, launch, stream, spare)
            self._functions[launch.schedule] = function

    def _print(self, launch: Launch, number: int) -> tuple[Function, Source]:
        kernel, bits = launch.schedule.kernel(), self._device.address_bits
        name = f"{kernel.name}_{number}"
        with naming(launch.layer):
            source = print_kernel(kernel, name, len(launch.pointers), len(launch.sizes), bits)
        counts = index(kernel.items), index(kernel.scratch_bytes)
        return Function(name, *counts, source.checks, "Q" if bits == 64 else "I"), source

    def _build(self, sources: Sequence[Source]) -> Any:
        cl = pyopencl()
        with reporting("build a kernel"), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
            has_fma = bool(self._device.single_fp_config & cl.device_fp_config.FMA)
            text = "\n".join([preamble(has_fma), *(each.text for each in sources)])
            program = cl.Program(self._memory.native, text)
            return program.build(self._options, cache_dir=False)

    def _try_out(self, function: Function, launch: Launch, stream: Stream, spare: Buffer) -> None:
        """Launches it with nothing to do, since some drivers finish compiling only then."""
        cl = pyopencl()
        kernel = cl.Kernel(function.program, function.name)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        function.group_size = min(GROUP_SIZE, limit, self._device.max_work_item_sizes[0])
        for number, argument in enumerate(function.arguments(launch, 0, spare, spare, 0)):
            kernel.set_arg(number, argument if isinstance(argument, bytes) else spare.native)
        cl.enqueue_nd_range_kernel(stream.queue, kernel, *function.grid(1)).wait()
