"""Kinds of memory, and handles on the tensors that lie in them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from sartor.ir import Array, DType, Layout, Shape

T = TypeVar("T")
ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer that each run supplies: an arena, or a caller's array."""

    number: int


@dataclass(frozen=True, eq=False)
class TensorHandle:
    """A tensor in a buffer. A sub-tensor is just another layout on the same buffer."""

    buffer: Any  # a `Slot`, or a buffer of some `Memory`
    dtype: DType
    layout: Layout
    parent: TensorHandle | None = None

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def byte_offset(self) -> int:
        return int(self.layout.offset) * self.dtype.itemsize

    def view(self, layout: Layout) -> TensorHandle:
        return TensorHandle(self.buffer, self.dtype, layout, self)

    def shares_buffer(self, other: TensorHandle) -> bool:
        slots = isinstance(self.buffer, Slot) and isinstance(other.buffer, Slot)
        return bool(self.buffer == other.buffer) if slots else self.buffer is other.buffer


@dataclass(eq=False)
class Context:
    """All that one inference owns. Two inferences at once need two contexts and nothing else."""

    buffers: list[Any] = field(default_factory=list)  # one for each slot
    _locals: dict[Hashable, Any] = field(default_factory=dict)

    def buffer(self, handle: TensorHandle) -> Any:
        buffer = handle.buffer
        return self.buffers[buffer.number] if isinstance(buffer, Slot) else buffer

    def local(self, owner: Hashable, make: Callable[[], T]) -> T:
        """What `owner` keeps in this context from run to run, such as a queue or scratch."""
        try:
            return self._locals[owner]  # type: ignore[no-any-return]
        except KeyError:
            made = self._locals[owner] = make()
            return made


class Memory(ABC):
    """A place for tensors. Back ends with the same one pass tensors without a copy."""

    name: str

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer that lives as long as something refers to it."""

    @abstractmethod
    def write(self, context: Context, handle: TensorHandle, array: Array) -> None:
        """Copies a C-contiguous array to a dense handle, after all that the context has begun."""

    @abstractmethod
    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        """Copies a dense handle to a C-contiguous array, which is complete on return."""


class HostMemory(Memory):
    """Its buffers are C-contiguous NumPy arrays of any type."""

    name = "host"

    def allocate(self, nbytes: int) -> Array:
        whole = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -whole.ctypes.data % ALIGNMENT
        return whole[start : start + nbytes]

    def array(self, context: Context, handle: TensorHandle) -> Array:
        """The tensor itself, not a copy."""
        if 0 in handle.shape:
            return np.empty(handle.shape, handle.dtype)
        strides = [stride * handle.dtype.itemsize for stride in handle.layout.strides]
        buffer = context.buffer(handle)
        return np.ndarray(handle.shape, handle.dtype, buffer, handle.byte_offset, strides)

    def write(self, context: Context, handle: TensorHandle, array: Array) -> None:
        self.array(context, handle)[...] = array

    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        array[...] = self.array(context, handle)


HOST = HostMemory()
