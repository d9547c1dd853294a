"""From schedules to functions that are built and ready to launch."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from sartor.backends.opencl.codegen.alignment import WIDEST
from sartor.backends.opencl.codegen.grid import GroupedSchedule, Schedule
from sartor.backends.opencl.codegen.instructions import (
    INSTRUCTIONS,
    NVIDIA,
    WARP,
    Form,
    Instruction,
    known_answers,
)
from sartor.backends.opencl.codegen.printer import Source, print_kernel
from sartor.backends.opencl.device.binaries import Builds
from sartor.backends.opencl.device.discovery import left_to_parent, new_kernel, pyopencl, reporting
from sartor.backends.opencl.device.memory import Buffer, DeviceMemory
from sartor.backends.opencl.device.traits import Traits
from sartor.ir import ceil_div
from sartor.kernels.expr import Expr, index
from sartor.kernels.generalise import KernelCall
from sartor.kernels.tensor import Origin
from sartor.support import forks
from sartor.support.errors import BackendError

# Work-items on the first axis of a launch, or groups if their size is fixed. With 2**31 work-items
# in all, neither axis reaches 65,535 groups.
MOST_WIDTH = 3 << 14

_verdicts: weakref.WeakKeyDictionary[DeviceMemory, dict[Instruction, bool]]
_verdicts = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Launch:
    """One use of a kernel."""

    layer: str
    schedule: Schedule  # generalised
    pointers: tuple[tuple[Any, int], ...]  # a `Buffer` or a `Slot`, and a byte offset into it
    sizes: tuple[int, ...]
    aligned: tuple[bool, ...] = ()  # the pointers that it may take for multiples of `WIDEST`

    @property
    def form(self) -> tuple[Schedule, tuple[bool, ...]]:
        """Launches with equal forms share a function."""
        return self.schedule, self.aligned or (False,) * len(self.pointers)


def launch_of(
    layer: str,
    call: KernelCall[Schedule],
    locate: Callable[[Origin], tuple[Any, int]],
    traits: Traits,
) -> Launch:
    """It takes buffers to be aligned, except on a processor, which would gain nothing."""
    pointers = tuple(map(locate, call.pointers))
    aligned = [
        traits.is_gpu and offset % WIDEST == (origin.step or 0) % WIDEST == 0
        for (_, offset), origin in zip(pointers, call.pointers, strict=True)
    ]
    return Launch(layer, call.form, pointers, call.sizes, tuple(aligned))


@dataclass
class Function:
    """A kernel for all launches of one form. `items` and `scratch_bytes` follow the sizes."""

    name: str
    items: Expr
    scratch_bytes: Expr
    checks: bool
    offset_format: str
    group_size: int
    is_group_fixed: bool = False
    program: Any = None

    def grid(self, items: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The global and local sizes for at least this many work-items."""
        height = ceil_div(items, MOST_WIDTH * (self.group_size if self.is_group_fixed else 1))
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
    """Builds each form of launch once, and keeps it as long as the model lives."""

    def __init__(self, memory: DeviceMemory, traits: Traits, caches: bool = True) -> None:
        self.memory, self.traits = memory, traits
        self._device = memory.device.native
        self._builds = Builds(memory, caches)
        self._functions: dict[object, Function] = {}
        self._adding = forks.lock()
        left_to_parent(self)

    def functions(self, launches: Sequence[Launch]) -> list[Function]:
        """One for each launch. Those that are new are built together, as one program."""
        with self._adding:
            return self._found(launches)

    def _found(self, launches: Sequence[Launch]) -> list[Function]:
        new = {each.form: each for each in reversed(launches)}
        if missing := [x for x in reversed(new.values()) if x.form not in self._functions]:
            self._add(missing)
        return [self._functions[each.form] for each in launches]

    def instruction(self, form: Form) -> Instruction | None:
        """The first that the device lists, builds and gets right. Each is tried once a process."""
        listed, verdicts = self._device.extensions.split(), _verdicts.setdefault(self.memory, {})
        for each in INSTRUCTIONS:
            if each.form is form and each.extension in listed:
                if each not in verdicts:
                    verdicts[each] = self._gives_known_answers(each)
                if verdicts[each]:
                    return each
        return None

    def _gives_known_answers(self, instruction: Instruction) -> bool:
        cl, (questions, expected) = pyopencl(), known_answers(instruction.form)
        answers = np.zeros_like(expected)
        try:
            program = self._builds.program(instruction.trial)
            buffers = [self.memory.allocate(each.nbytes).native for each in questions]
            with reporting("try an instruction"):
                kernel, queue = new_kernel(program.native, "trial"), self.memory.new_queue()
                for number, (buffer, question) in enumerate(zip(buffers, questions, strict=True)):
                    cl.enqueue_copy(queue, buffer, question)
                    kernel.set_arg(number, buffer)
                warp = (WARP,) if instruction.form.is_matrix else None
                cl.enqueue_nd_range_kernel(queue, kernel, (WARP,), warp)
                cl.enqueue_copy(queue, answers, buffers[-1])
        except BackendError:
            return False
        self._builds.keep(program)
        return np.array_equal(answers, expected)

    def _add(self, launches: Sequence[Launch]) -> None:
        printed = [self._print(launch, number) for number, launch in enumerate(launches)]
        try:
            with naming(launches[0].layer):
                program = self._builds.program("\n".join(source.text for _, source in printed))
        except BackendError:
            if len(launches) == 1:
                raise
            for launch in launches:  # to find the culprit, unless only the whole was too much
                self._add([launch])
            return
        queue, spare = self.memory.new_queue(), self.memory.allocate(0)
        smaller = {}
        for launch, (function, _) in zip(launches, printed, strict=True):
            function.program = program.native
            with naming(launch.layer), reporting("launch a kernel"):
                kernel = new_kernel(function.program, function.name)
                limit = self._group_limit(kernel, function)
                if not function.is_group_fixed:
                    function.group_size = min(function.group_size, limit)
                    _launch_idle(kernel, function, launch, queue, spare)
                elif function.group_size > limit:
                    smaller[launch.form] = replace(launch, schedule=_within(launch.schedule, limit))
                    continue
            self._functions[launch.form] = function
        self._builds.keep(program)
        self._functions.update(zip(smaller, self._found([*smaller.values()]), strict=True))

    def _print(self, launch: Launch, number: int) -> tuple[Function, Source]:
        (schedule, aligned), bits = launch.form, self._device.address_bits
        kernel = schedule.kernel()
        name = f"{kernel.name}_{number:03}"  # Oclgrind would give `f_1` the local memory of `f_11`
        with naming(launch.layer):
            source = print_kernel(kernel, name, aligned, len(launch.sizes), bits)
        counts = index(kernel.items), index(kernel.scratch_bytes)
        group = kernel.group or self.traits.usual_group, kernel.group is not None
        return Function(name, *counts, source.checks, "Q" if bits == 64 else "I", *group), source

    def _group_limit(self, kernel: Any, function: Function) -> int:
        """A kernel with many registers has a lower one than its device."""
        if function.is_group_fixed and NVIDIA in self._device.extensions:
            return function.group_size  # it says 256 of all, but fits the registers to the group
        wanted = pyopencl().kernel_work_group_info.WORK_GROUP_SIZE
        return int(kernel.get_work_group_info(wanted, self._device))


def _within(schedule: Schedule, limit: int) -> Schedule:
    while (schedule.kernel().group or 0) > limit:
        schedule = cast(GroupedSchedule, schedule).halved()
    return schedule


def _launch_idle(
    kernel: Any, function: Function, launch: Launch, queue: Any, spare: Buffer
) -> None:
    """Some drivers finish compiling only at a launch. A fixed group would always do some work."""
    for number, argument in enumerate(function.arguments(launch, 0, spare, spare, 0)):
        kernel.set_arg(number, argument if isinstance(argument, bytes) else spare.native)
    pyopencl().enqueue_nd_range_kernel(queue, kernel, *function.grid(1)).wait()
