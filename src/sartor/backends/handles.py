"""Kinds of memory, and handles on the tensors that lie in them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from sartor.ir import Array, DType, Layout, Shape
from sartor.support.errors import InputError, SartorError

T = TypeVar("T")
ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer that each run supplies: an arena, or a caller's array."""

    number: int


class Band:
    """Stands for a tensor of which only a few rows exist at a time, between two chained layers."""


@dataclass(frozen=True, eq=False)
class TensorHandle:
    """A tensor in a buffer. A sub-tensor is just another layout on the same buffer."""

    buffer: Any = field(repr=False)  # a `Slot`, a `Band`, or a buffer of some `Memory`
    dtype: DType
    layout: Layout
    parent: TensorHandle | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def byte_offset(self) -> int:
        return int(self.layout.offset) * self.dtype.itemsize

    @property
    def byte_range(self) -> range:
        """The bytes of the buffer from its lowest element to its highest."""
        if 0 in self.shape:
            return range(0)
        ends = [
            int((n - 1) * step) for n, step in zip(self.shape, self.layout.strides, strict=True)
        ]
        lowest, highest = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        size = self.dtype.itemsize
        return range(self.byte_offset + lowest * size, self.byte_offset + (highest + 1) * size)

    def subtensor(self, origin: Sequence[int], shape: Sequence[int]) -> TensorHandle:
        """`shape` elements from `origin` on, where they lie."""
        fits = len(origin) == len(shape) == len(self.shape) and all(
            isinstance(first + size, int | np.integer) and 0 <= first <= first + size <= whole
            for first, size, whole in zip(origin, shape, self.shape, strict=True)
        )
        if not fits:
            raise InputError(f"{list(shape)} from {list(origin)} is no part of {list(self.shape)}")
        layout = self.layout.region(tuple(map(int, origin)), tuple(map(int, shape)))
        return replace(self, layout=layout, parent=self)

    def in_slot(self, number: int) -> TensorHandle:
        return TensorHandle(Slot(number), self.dtype, self.layout)

    def shares_buffer(self, other: TensorHandle) -> bool:
        slots = isinstance(self.buffer, Slot) and isinstance(other.buffer, Slot)
        return bool(self.buffer == other.buffer) if slots else self.buffer is other.buffer


@dataclass(frozen=True)
class Extent:
    """Where a buffer lies. Buffers in different spaces never overlap."""

    space: Hashable
    start: int
    nbytes: int
    writable: bool


class Memory(ABC):
    """A place for tensors. Back ends with the same one pass tensors without a copy.

    Its *arrays* are what callers keep there: NumPy's on the host, and PyOpenCL's on a device.
    """

    name: str
    largest_buffer: float = math.inf  # bytes

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer that lives as long as something refers to it."""

    @abstractmethod
    def at_offset(self, buffer: Any, offset: int) -> Any:
        """The rest of the buffer, from this byte on."""

    @abstractmethod
    def extent(self, buffer: Any) -> Extent | None:
        """None if it is no buffer of this memory."""

    @abstractmethod
    def borrow(self, array: Any) -> TensorHandle:
        """A handle on one of its arrays, as `handle_on` makes it. Raises InputError for others."""

    @abstractmethod
    def new_array(self, shape: Shape, dtype: DType, like: Any) -> Any:
        """A dense array, of the same making as the array `like`."""

    @abstractmethod
    def write(self, context: Context, handle: TensorHandle, array: Array) -> None:
        """Copies a C-contiguous array to a dense handle, after all that the context has begun."""

    @abstractmethod
    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        """Copies a dense handle to a C-contiguous array, which is complete on return."""

    @abstractmethod
    def await_owner(self, buffer: Any) -> None:
        """Waits for whatever the caller has begun on a borrowed buffer."""

    @abstractmethod
    def finish(self, context: Context) -> None:
        """Waits for all that the context has begun here, and raises what went wrong in it."""

    def finish_quietly(self, context: Context) -> None:
        """After a run has failed, so that nothing of it still writes to a caller's array."""
        with suppress(SartorError):
            self.finish(context)

    def send(self, context: Context, handle: TensorHandle, array: Array) -> None:
        """A write that only this context is sure to see, until it has next waited."""
        self.write(context, handle, array)

    def read_all(self, context: Context, reads: Sequence[tuple[TensorHandle, Array]]) -> None:
        """Several reads, for which a device may wait just once."""
        for handle, array in reads:
            self.read(context, handle, array)

    def dense(self, shape: Shape, dtype: DType) -> TensorHandle:
        """A tensor in a new buffer."""
        nbytes = math.prod(shape) * dtype.itemsize
        return TensorHandle(self.allocate(nbytes), dtype, Layout.dense(shape))


def handle_on(array: Any, address: int, buffer_at: Callable[[range], Any]) -> TensorHandle:
    """`buffer_at` gives a buffer for a range of bytes, which count from the array's first element.

    Kernels need aligned elements, so a misaligned array is given as bytes, on one more axis.
    """
    shape, dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
    strides = tuple(int(step) * (n > 1) for n, step in zip(shape, array.strides, strict=True))
    if 0 in shape or all(each % dtype.itemsize == 0 for each in (address, *strides)):
        layout = Layout(shape, tuple(step // dtype.itemsize for step in strides))
    else:
        layout, dtype = Layout((*shape, dtype.itemsize), (*strides, 1)), np.dtype(np.uint8)
    byte_range = TensorHandle(None, dtype, layout).byte_range
    layout = replace(layout, offset=-byte_range.start // dtype.itemsize)
    return TensorHandle(buffer_at(byte_range), dtype, layout)


class HostMemory(Memory):
    """Its buffers are C-contiguous NumPy arrays of any type."""

    name = "host"

    def allocate(self, nbytes: int) -> Array:
        whole = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -whole.ctypes.data % ALIGNMENT
        return whole[start : start + nbytes]

    def at_offset(self, buffer: Array, offset: int) -> Array:
        return buffer.reshape(-1).view(np.uint8)[offset:]

    def extent(self, buffer: Any) -> Extent | None:
        if not isinstance(buffer, np.ndarray) or not buffer.flags.c_contiguous:
            return None
        return Extent(self, buffer.ctypes.data, buffer.nbytes, buffer.flags.writeable)

    def borrow(self, array: Any) -> TensorHandle:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InputError(f"it takes a NumPy array of numbers, not {type(array).__name__}")

        def buffer_at(byte_range: range) -> Array:
            ends = [slice(-1, None) if step < 0 else slice(1) for step in array.strides]
            lowest = np.asarray(array)[(*ends, None)].reshape(-1).view(np.uint8)
            return np.lib.stride_tricks.as_strided(lowest, (len(byte_range),), (1,))

        return handle_on(array, array.ctypes.data, buffer_at)

    def new_array(self, shape: Shape, dtype: DType, like: Any) -> Array:
        return np.empty(shape, dtype)

    def write(self, context: Context, handle: TensorHandle, array: Array) -> None:
        context.array(handle)[...] = array

    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        array[...] = context.array(handle)

    def await_owner(self, buffer: Any) -> None:
        """Nothing on the host is left running."""

    def finish(self, context: Context) -> None:
        """Nothing on the host is left running."""


HOST = HostMemory()


@dataclass(eq=False)
class Context:
    """All that one inference owns. Two inferences at once need two contexts and nothing else."""

    buffers: list[Any] = field(default_factory=list)  # one for each slot
    scratches: dict[Memory, tuple[int, Any]] = field(default_factory=dict)  # sizes and buffers
    _locals: dict[Hashable, Any] = field(default_factory=dict)

    def buffer(self, handle: TensorHandle) -> Any:
        buffer = handle.buffer
        return self.buffers[buffer.number] if isinstance(buffer, Slot) else buffer

    def array(self, handle: TensorHandle) -> Array:
        """A tensor in host memory: itself, not a copy."""
        if 0 in handle.shape:
            return np.empty(handle.shape, handle.dtype)
        strides = [stride * handle.dtype.itemsize for stride in handle.layout.strides]
        buffer = self.buffer(handle)
        return np.ndarray(handle.shape, handle.dtype, buffer, handle.byte_offset, strides)

    def scratch(self, nbytes: int, memory: Memory = HOST) -> Any:
        """At least this many bytes, which every workload that runs in this context overwrites."""
        found = self.scratches.get(memory)
        if found is None or found[0] < nbytes:
            found = self.scratches[memory] = nbytes, memory.allocate(nbytes)
        return found[1]

    def local(self, owner: Hashable, make: Callable[[], T]) -> T:
        """What `owner` keeps in this context from run to run, such as a queue."""
        try:
            return self._locals[owner]  # type: ignore[no-any-return]
        except KeyError:
            made = self._locals[owner] = make()
            return made
