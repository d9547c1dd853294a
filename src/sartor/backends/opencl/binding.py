"""A program's kernel objects in one context, whose arguments change only when they have to."""

from __future__ import annotations

import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sartor.backends.handles import Context, Slot
from sartor.backends.opencl.compiler import CompiledKernel, Launch, Number, labelling_errors
from sartor.backends.opencl.device.discovery import new_kernel, pyopencl, translating_errors
from sartor.backends.opencl.device.eventless import (
    enqueue_eventless,
    eventless_enqueue,
    eventless_launch,
    resize_eventless,
)
from sartor.backends.opencl.device.memory import Buffer, ContextQueue, DeviceMemory, ErrorWord
from sartor.ir import SymDim
from sartor.ir.symbolic import is_symbolic, value_of
from sartor.support.errors import BackendError

# Stands for the context's scratch buffer, which like an arena is replaced when it must grow.
_SCRATCH = Slot(-1)
_MOST_ITEMS = 2**31 - 1  # since a kernel numbers its work-items with an int
_BEYOND = "which OpenCL kernels cannot count in 32 bits; use smaller inputs or another back end"
_PACKERS = {each: struct.Struct(each).pack for each in "iIQ"}

SizeValue = Callable[[int], int]  # works out a size for the run at hand


@dataclass(frozen=True, eq=False)
class PlannedLaunch:
    """A launch with its compiled kernel. Its counts may be symbolic."""

    workload: int  # its number in the program
    launch: Launch
    function: CompiledKernel
    items: int
    scratch_bytes: int


class _SizeValues(dict[SymDim, int]):
    """The values of sizes in one run. It works out each when it is first asked for."""

    def __missing__(self, size: int) -> int:
        return value_of(size, self)


class _NumberArgument:
    """A scalar argument of a kernel object. It calls the driver only for a new value."""

    __slots__ = ("_pack", "_position", "_set_bytes", "base", "held", "size", "step", "value")

    def __init__(self, kernel: Any, position: int, number: Number) -> None:
        # PyOpenCL's `set_arg` is slow for bytes, as it tries other types first.
        self._set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        self._position, self._pack = position, _PACKERS[number.format]
        self.held: int | None = None  # what the kernel object has now
        self.size = number.size
        self.value = 0 if is_symbolic(number.size) else number.size  # of `size`, in the latest run
        self.base = 0  # for an offset into a slot: where the slot's buffer starts
        self.step = 0  # for an offset in a recurrence: the bytes from one time step to the next

    def update(self, time: int = 0) -> None:
        if (wanted := self.base + self.value + time * self.step) != self.held:
            self.held = None  # in case Ctrl-C comes between the next two lines
            self._set_bytes(self._position, self._pack(wanted))
            self.held = wanted


class _BoundLaunch:
    """The kernel object of one launch. A recurrence uses it for every time step."""

    def __init__(
        self, planned: PlannedLaunch, error: Buffer | None, code: int, is_eventless: bool
    ) -> None:
        launch, function = planned.launch, planned.function
        self.planned, self.layer = planned, launch.layer
        self.kernel = new_kernel(function.program, function.name)
        # For each slot that it uses: the argument's position, and the offset that follows it.
        self.slots: list[tuple[Slot, int, _NumberArgument | None]] = []
        numbers = {}
        arguments = function.arguments(launch, planned.items, _SCRATCH, error, code)
        for position, each in enumerate(arguments):
            if isinstance(each, Number):
                numbers[position] = _NumberArgument(self.kernel, position, each)
                numbers[position].update()
            elif isinstance(each, Buffer):
                self.kernel.set_arg(position, each.native)
        for position, each in enumerate(arguments):
            if isinstance(each, Slot):
                offset = None if each is _SCRATCH else numbers[position + 1]
                self.slots.append((each, position, offset))
        self._symbolic = [each for each in numbers.values() if is_symbolic(each.size)]
        offsets = (numbers[position + 1] for position in range(1, 2 * len(launch.pointers), 2))
        self._steps = list(zip(offsets, launch.steps, strict=False))
        self.moving: list[_NumberArgument] = []  # the offsets that differ between time steps
        self._items, self.grid = 1, function.grid(1)
        self.eventless = eventless_launch(self.kernel, *self.grid) if is_eventless else None

    def resize(self, value: SizeValue) -> bool:
        """Sets what depends on the run's sizes, and returns whether the launch has any work."""
        planned = self.planned
        if not planned.launch.is_selected(value) or (items := value(planned.items)) <= 0:
            return False
        if items != self._items:
            if items > _MOST_ITEMS:
                raise BackendError(f"{self.layer}: it needs {items} work-items, {_BEYOND}")
            self._items, self.grid = 0, planned.function.grid(items)
            if self.eventless is not None:
                resize_eventless(self.eventless, self.grid[0])
            self._items = items
        for each in self._symbolic:
            each.value = number = value(each.size)
            if each.base + number != each.held:
                try:
                    each.update()
                except struct.error:
                    raise BackendError(f"{self.layer}: a size is {number}, {_BEYOND}") from None
        if self._steps:
            for offset, step in self._steps:
                offset.step = value(step)
                offset.update()
            self.moving = [offset for offset, _ in self._steps if offset.step]
        return True


class _Stretch:
    """Consecutive launches that run once, or once for each time step of a recurrence."""

    def __init__(self, launches: Sequence[_BoundLaunch], repeats: int) -> None:
        self.launches, self.repeats = launches, repeats
        self.layers = [each.layer for each in launches]
        self.calls = [(each.kernel, *each.grid) for each in launches]
        self.moving = [offset for each in launches for offset in each.moving]
        self.eventless = [each.eventless for each in launches if each.eventless is not None]
        self.eventless_but_last = self.eventless[:-1]


class BoundProgram:
    """A program's kernel objects in one context: one for each launch, with its arguments set."""

    def __init__(
        self,
        memory: DeviceMemory,
        planned: Sequence[PlannedLaunch],
        symbols: Sequence[SymDim],
        saves_events: bool,
    ) -> None:
        """With `saves_events`, only the last launch of a stretch gets an event, to save host time.

        That event shows whether the run succeeded. A timed run still gets an event for every
        launch.
        """
        self._memory, self._symbols, self._cl = memory, symbols, pyopencl()
        self._error: ErrorWord | None = None
        if any(each.function.checks for each in planned):
            self._error = ErrorWord(memory.allocate(4), [each.launch.layer for each in planned])
        error = self._error.buffer if self._error else None
        is_eventless = saves_events and eventless_enqueue() is not None
        self._launches: list[_BoundLaunch] = []
        self._uses: dict[Slot, list[tuple[Any, int, _NumberArgument | None]]] = {}
        for code, each in enumerate(planned, 1):
            with labelling_errors(each.launch.layer), translating_errors("set up a kernel"):
                self._launches.append(bound := _BoundLaunch(each, error, code, is_eventless))
            for slot, position, offset in bound.slots:
                self._uses.setdefault(slot, []).append((bound.kernel, position, offset))
        self._bound: dict[Slot, weakref.ref[Buffer]] = {}  # weakly, to let an outgrown arena go
        self._sizes: list[int | None] | None = None  # the symbols' values that the rest is for
        self._stretches: list[_Stretch] = []
        self._scratch_bytes = 0

    def run(self, context: Context, timed: list[tuple[int, Any]] | None = None) -> None:
        """Queues the launches. To a list `timed` it adds each one's workload number and event."""
        commands = self._memory.queue_for(context)
        if (sizes := [*map(context.sizes.get, self._symbols)]) != self._sizes:
            self._sizes = None
            self._resize(_SizeValues(context.sizes).__getitem__)
            self._sizes = sizes
        for slot in self._uses:
            if slot is _SCRATCH:
                self._bind(slot, context.scratch(self._scratch_bytes, self._memory))
            else:
                self._bind(slot, context.buffers[slot.number])
        if self._error is not None:
            commands.watch(self._error)
        with translating_errors("start its work"):
            for stretch in self._stretches:
                self._enqueue(commands, stretch, timed)
            commands.queue.flush()

    def _resize(self, value: Callable[[Any], int]) -> None:
        """Sets the arguments for new values of the symbols, and lists the launches with work."""
        with translating_errors("set up a kernel"):
            working = [each for each in self._launches if each.resize(value)]
        self._scratch_bytes = max([value(x.planned.scratch_bytes) for x in working], default=0)
        self._stretches = []
        for recurrence, group in itertools.groupby(working, _recurrence_of):
            launches = list(group)
            repeats = 1 if recurrence is None else value(launches[0].planned.launch.time_steps)
            if repeats > 0:
                self._stretches.append(_Stretch(launches, repeats))

    def _enqueue(
        self, commands: ContextQueue, stretch: _Stretch, timed: list[tuple[int, Any]] | None
    ) -> None:
        enqueue, queue, last = self._cl.enqueue_nd_range_kernel, commands.queue, stretch.repeats - 1
        record = commands.launching(stretch.layers)
        for time in range(stretch.repeats):
            for offset in stretch.moving:
                offset.update(time)
            first = 0
            if stretch.eventless and timed is None:  # one that fails is tried again below
                wanted = stretch.eventless_but_last if time == last else stretch.eventless
                first = enqueue_eventless(queue, wanted)
            events = record.restart(first)  # only the latest time step keeps its events
            try:
                for kernel, global_size, local_size in stretch.calls[first:]:
                    events.append(enqueue(queue, kernel, global_size, local_size))
            except self._cl.Error as error:
                layer = stretch.layers[first + len(events)]
                raise BackendError(f"{layer}: OpenCL failed to launch a kernel: {error}") from None
            if timed is not None:
                timed += zip((x.planned.workload for x in stretch.launches), events, strict=True)

    def _bind(self, slot: Slot, buffer: Buffer) -> None:
        """Points the kernels' arguments for a slot at `buffer`, unless they already are."""
        if slot in self._bound and self._bound[slot]() is buffer:
            return
        self._bound.pop(slot, None)
        with translating_errors("bind a buffer"):
            for kernel, position, offset in self._uses[slot]:
                kernel.set_arg(position, buffer.native)
                if offset is not None:
                    offset.base = buffer.offset
                    offset.update()
        self._bound[slot] = weakref.ref(buffer)


def _recurrence_of(each: _BoundLaunch) -> int | None:
    """Returns the number of the workload that repeats the launch, or None if it runs once."""
    return each.planned.workload if each.planned.launch.steps else None
