"""Prints schedules as OpenCL C, builds them, and keeps the built kernels."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from sartor.backends.opencl.codegen.alignment import is_aligned
from sartor.backends.opencl.codegen.grid import GroupedSchedule, Schedule
from sartor.backends.opencl.codegen.instructions import (
    INSTRUCTIONS,
    NVIDIA,
    WARP,
    Instruction,
    InstructionForm,
    known_answers,
)
from sartor.backends.opencl.codegen.printer import KernelSource, print_kernel
from sartor.backends.opencl.device.binaries import ProgramBuilder
from sartor.backends.opencl.device.discovery import (
    leak_in_forked_child,
    new_kernel,
    pyopencl,
    translating_errors,
)
from sartor.backends.opencl.device.memory import Buffer, DeviceMemory
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.selector import KernelSelector
from sartor.ir import SymDim, ceil_div
from sartor.ir.substitution import symbols_in
from sartor.kernels.expr import Expr, index
from sartor.kernels.generalise import KernelCall
from sartor.kernels.tensor import Origin
from sartor.support import forks
from sartor.support.errors import BackendError

# The most work-items on the first axis of a launch, or the most groups if their size is fixed.
# Larger launches use a second axis. With 2**31 work-items in all, neither reaches 65,535 groups.
MOST_WIDTH = 3 << 14

_instruction_works: weakref.WeakKeyDictionary[DeviceMemory, dict[Instruction, bool]]
_instruction_works = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch of a kernel: its schedule, and its arguments. Any number may be symbolic."""

    layer: str
    schedule: Schedule  # after `generalise`, so it holds no addresses and no open sizes
    pointers: tuple[tuple[Any, int], ...]  # a `Buffer` or a `Slot`, and a byte offset into it
    sizes: tuple[int, ...]
    aligned: tuple[bool, ...] = ()  # whether each pointer is a multiple of `MAX_LOAD_BYTES`
    # If a recurrence repeats the launch: the bytes by which each pointer advances, and how often.
    steps: tuple[int, ...] = ()
    time_steps: int = 1
    # If it runs only at some sizes: the selector that decides, and the number of its choice there.
    selected_by: tuple[KernelSelector, int] | None = None

    @property
    def symbols(self) -> set[SymDim]:
        offsets = [offset for _, offset in self.pointers]
        return symbols_in(offsets, self.sizes, self.steps, self.time_steps, self.selected_by)

    def is_selected(self, value: Callable[[int], int]) -> bool:
        """Returns whether it is to run, given a function that works out a size."""
        return self.selected_by is None or self.selected_by[0].select(value) == self.selected_by[1]

    @property
    def kernel_key(self) -> tuple[Schedule, tuple[bool, ...]]:
        """Launches with equal keys share one compiled kernel."""
        return self.schedule, self.aligned or (False,) * len(self.pointers)


def launch_of(
    layer: str,
    call: KernelCall[Schedule],
    locate: Callable[[Origin], tuple[Any, int]],
    traits: Traits,
) -> Launch:
    """Returns the launch for a call, with its pointers resolved by `locate`.

    On a GPU it assumes that buffers start at aligned addresses, which allows wider loads. A CPU
    would gain nothing from that.
    """
    pointers = tuple(map(locate, call.pointers))
    steps = tuple(0 if each.step is None else each.step for each in call.pointers)
    aligned = tuple(
        traits.is_gpu and is_aligned(offset) and is_aligned(step)
        for (_, offset), step in zip(pointers, steps, strict=True)
    )
    is_repeated = any(each.step is not None for each in call.pointers)
    return Launch(layer, call.form, pointers, call.sizes, aligned, steps if is_repeated else ())


class Number(NamedTuple):
    """A scalar argument of a kernel."""

    format: str  # its type, as `struct` names it
    size: int


@dataclass
class CompiledKernel:
    """A built kernel. `items` and `scratch_bytes` are expressions of a launch's sizes."""

    name: str
    items: Expr
    scratch_bytes: Expr
    checks: bool  # whether it checks indices, and so takes an error word
    offset_format: str  # for `struct`: byte offsets have the width of the device's addresses
    group_size: int
    is_group_fixed: bool = False
    program: Any = None

    def grid(self, items: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the global and local sizes that give at least this many work-items."""
        height = ceil_div(items, MOST_WIDTH * (self.group_size if self.is_group_fixed else 1))
        groups = ceil_div(ceil_div(items, height), self.group_size)
        return (groups * self.group_size, height), (self.group_size, 1)

    def arguments(
        self, launch: Launch, items: int, scratch: Any, error: Buffer | None, code: int
    ) -> list[Any]:
        """Returns the arguments as `KernelSource` orders them: buffers, slots and `Number`s."""
        arguments: list[Any] = [Number("I", items)]
        for buffer, offset in launch.pointers:
            arguments += [buffer, Number(self.offset_format, offset)]
        arguments += [Number("i", size) for size in launch.sizes]
        if self.scratch_bytes is not index(0):
            arguments.append(scratch)
        if self.checks:
            arguments += [error, Number("i", code)]
        return arguments


@contextmanager
def labelling_errors(layer: object) -> Iterator[None]:
    """Puts the layer's name in front of the message of a BackendError in the block."""
    try:
        yield
    except BackendError as error:
        raise BackendError(f"{layer}: {error}") from None


class Compiler:
    """Builds each distinct kernel once, and keeps it for as long as the model lives."""

    def __init__(self, memory: DeviceMemory, traits: Traits, caches: bool = True) -> None:
        self.memory, self.traits = memory, traits
        self._device = memory.device.native
        self._builder = ProgramBuilder(memory, caches)
        self._functions: dict[object, CompiledKernel] = {}
        self._lock = forks.lock()
        leak_in_forked_child(self)

    def functions(self, launches: Sequence[Launch]) -> list[CompiledKernel]:
        """Returns the kernel of each launch. New ones are built together, as one program."""
        with self._lock:
            return self._find_or_build(launches)

    def _find_or_build(self, launches: Sequence[Launch]) -> list[CompiledKernel]:
        new = {each.kernel_key: each for each in reversed(launches)}
        if missing := [x for x in reversed(new.values()) if x.kernel_key not in self._functions]:
            self._build(missing)
        return [self._functions[each.kernel_key] for each in launches]

    def instruction(self, form: InstructionForm) -> Instruction | None:
        """Returns the first instruction of this form that works on the device, if any.

        The device must list its extension, build it and compute right answers with it. Each
        instruction is tested once in a process.
        """
        listed, works = (
            self._device.extensions.split(),
            _instruction_works.setdefault(self.memory, {}),
        )
        for each in INSTRUCTIONS:
            if each.form is form and each.extension in listed:
                if each not in works:
                    works[each] = self._gives_known_answers(each)
                if works[each]:
                    return each
        return None

    def _gives_known_answers(self, instruction: Instruction) -> bool:
        cl, (operands, expected) = pyopencl(), known_answers(instruction.form)
        results = np.zeros_like(expected)
        try:
            program = self._builder.program(instruction.trial)
            buffers = [self.memory.allocate(each.nbytes).native for each in operands]
            with translating_errors("try an instruction"):
                kernel, queue = new_kernel(program.native, "trial"), self.memory.new_queue()
                for number, (buffer, operand) in enumerate(zip(buffers, operands, strict=True)):
                    cl.enqueue_copy(queue, buffer, operand)
                    kernel.set_arg(number, buffer)
                warp = (WARP,) if instruction.form.is_matrix else None
                cl.enqueue_nd_range_kernel(queue, kernel, (WARP,), warp)
                cl.enqueue_copy(queue, results, buffers[-1])
        except BackendError:
            return False
        self._builder.keep(program)
        return np.array_equal(results, expected)

    def _build(self, launches: Sequence[Launch]) -> None:
        """Builds the launches' kernels, with smaller work-groups where the driver needs that."""
        printed = [self._print(launch, number) for number, launch in enumerate(launches)]
        try:
            with labelling_errors(launches[0].layer):
                program = self._builder.program("\n".join(source.text for _, source in printed))
        except BackendError:
            if len(launches) == 1:
                raise
            # Building them one by one names the layer at fault, or succeeds if only the program as
            # a whole was too large.
            for launch in launches:
                self._build([launch])
            return
        queue, spare = self.memory.new_queue(), self.memory.allocate(0)
        smaller = {}
        for launch, (function, _) in zip(launches, printed, strict=True):
            function.program = program.native
            with labelling_errors(launch.layer), translating_errors("launch a kernel"):
                kernel = new_kernel(function.program, function.name)
                limit = self._group_limit(kernel, function)
                if not function.is_group_fixed:
                    function.group_size = min(function.group_size, limit)
                    _warm_up(kernel, function, launch, queue, spare)
                elif function.group_size > limit:
                    smaller[launch.kernel_key] = replace(
                        launch, schedule=_shrunk_to(launch.schedule, limit)
                    )
                    continue
            self._functions[launch.kernel_key] = function
        self._builder.keep(program)
        self._functions.update(zip(smaller, self._find_or_build([*smaller.values()]), strict=True))

    def _print(self, launch: Launch, number: int) -> tuple[CompiledKernel, KernelSource]:
        (schedule, aligned), bits = launch.kernel_key, self._device.address_bits
        kernel = schedule.kernel()
        # The number is padded, since Oclgrind would give `f_1` the local memory of `f_11`.
        name = f"{kernel.name}_{number:03}"
        with labelling_errors(launch.layer):
            source = print_kernel(kernel, name, aligned, len(launch.sizes), bits)
        counts = index(kernel.items), index(kernel.scratch_bytes)
        group = kernel.group or self.traits.usual_group, kernel.group is not None
        return CompiledKernel(
            name, *counts, source.checks, "Q" if bits == 64 else "I", *group
        ), source

    def _group_limit(self, kernel: Any, function: CompiledKernel) -> int:
        """Returns the kernel's largest work-group, which is small if it uses many registers."""
        if function.is_group_fixed and NVIDIA in self._device.extensions:
            # NVIDIA reports 256 for every kernel, but fits the registers to a required group size.
            return function.group_size
        wanted = pyopencl().kernel_work_group_info.WORK_GROUP_SIZE
        return int(kernel.get_work_group_info(wanted, self._device))


def _shrunk_to(schedule: Schedule, limit: int) -> Schedule:
    while (schedule.kernel().group or 0) > limit:
        schedule = cast(GroupedSchedule, schedule).halved()
    return schedule


def _warm_up(
    kernel: Any, function: CompiledKernel, launch: Launch, queue: Any, spare: Buffer
) -> None:
    """Launches a kernel with no work, since some drivers finish compiling only at a launch.

    This is not for kernels with a fixed group size, which always do some work.
    """
    for position, each in enumerate(function.arguments(launch, 0, spare, spare, 0)):
        is_number = isinstance(each, Number)
        kernel.set_arg(position, struct.pack(each.format, 0) if is_number else spare.native)
    pyopencl().enqueue_nd_range_kernel(queue, kernel, *function.grid(1)).wait()
