"""A device's memory, and the queue through which one context reaches it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.backends.handles import ALIGNMENT, Context, Memory, TensorHandle
from sartor.backends.opencl.devices import Device, pyopencl, reporting
from sartor.ir import Array
from sartor.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Buffer:
    """PyOpenCL's buffer, in a form that can be referred to weakly."""

    native: Any


@dataclass(frozen=True, eq=False)
class ErrorWord:
    """An int32 on the device: 0, or one more than the number of the first launch to fail."""

    buffer: Buffer
    layers: Sequence[str]  # the layer of each launch


class DeviceMemory(Memory):
    """It owns the device's OpenCL context. Get it from `memory_of`."""

    name = "opencl"

    def __init__(self, device: Device) -> None:
        self.device = device
        with reporting(f"open {device.name}"):
            self.native = pyopencl().Context([device.native])

    def allocate(self, nbytes: int) -> Buffer:
        cl = pyopencl()
        size = max(int(nbytes), ALIGNMENT)  # OpenCL has no empty buffers
        with reporting(f"allocate {size} bytes on {self.device.name}"):
            return Buffer(cl.Buffer(self.native, cl.mem_flags.READ_WRITE, size))

    def constant(self, array: Array) -> Buffer:
        """A buffer that holds `array` on return, for kernels to read."""
        if array.size == 0:
            return self.allocate(0)
        cl = pyopencl()
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        with reporting(f"allocate {array.nbytes} bytes on {self.device.name}"):
            return Buffer(cl.Buffer(self.native, flags, hostbuf=np.ascontiguousarray(array)))

    def stream(self, context: Context) -> Stream:
        return context.local(self, lambda: Stream(self))

    def write(self, context: Context, handle: TensorHandle, array: Array) -> None:
        if array.size:
            self.stream(context).write(context.buffer(handle), handle.byte_offset, array)

    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        if array.size:
            self.stream(context).read(context, handle, array)


_memories: dict[Any, DeviceMemory] = {}
_opening = threading.Lock()


def memory_of(device: Device) -> DeviceMemory:
    """The process's one memory for this device, so that all models on it can share buffers."""
    with _opening:
        if device.native not in _memories:
            _memories[device.native] = DeviceMemory(device)
        return _memories[device.native]


class Stream:
    """One context's in-order queue on one device. Only `read` waits for kernels."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._cl = pyopencl()
        with reporting(f"make a queue on {memory.device.name}"):
            self.queue = self._cl.CommandQueue(memory.native)
        self.busy = False  # whether kernels were launched since the last wait
        self._copies: list[Any] = []  # events of unfinished copies: dropping one would wait for it
        self._watched: dict[ErrorWord, list[Any]] = {}  # with the slots of the run that set it
        self._scratch: tuple[int, Buffer] | None = None

    def scratch(self, nbytes: int) -> Buffer:
        """Room for what the kernels of one layer pass to each other."""
        if self._scratch is None or self._scratch[0] < nbytes:
            self._scratch = nbytes, self._memory.allocate(nbytes)
        return self._scratch[1]

    def watch(self, context: Context, word: ErrorWord) -> None:
        """Clears the word. The next `read` of this run raises InputError if a kernel has set it."""
        self.write(word.buffer, 0, np.zeros(1, np.int32))
        self._watched[word] = context.buffers

    def write(self, buffer: Buffer, offset: int, array: Array) -> None:
        """The caller may reuse `array` on return, so a copy of it queues behind any kernels."""
        source = array.copy() if self.busy else array
        with reporting(f"copy {array.nbytes} bytes to {self._memory.device.name}"):
            event = self._cl.enqueue_copy(
                self.queue, buffer.native, source, dst_offset=offset, is_blocking=not self.busy
            )
        if self.busy:
            self._copies.append(event)

    def read(self, context: Context, handle: TensorHandle, array: Array) -> None:
        # A run that ended early may have left words behind, which say nothing about this one.
        words = [word for word, slots in self._watched.items() if slots is context.buffers]
        self._watched.clear()
        codes = [np.zeros(1, np.int32) for _ in words]
        copy, source = self._cl.enqueue_copy, context.buffer(handle).native
        with reporting(f"finish its work and read the result from {self._memory.device.name}"):
            for word, code in zip(words, codes, strict=True):
                self._copies.append(copy(self.queue, code, word.buffer.native, is_blocking=False))
            copy(self.queue, array, source, src_offset=handle.byte_offset)
        self.busy = False
        self._copies.clear()
        for word, code in zip(words, codes, strict=True):
            if code.item():
                raise InputError(f"{word.layers[code.item() - 1]}: an index is out of range")
