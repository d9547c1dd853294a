"""Binds callers' arrays to a run's inputs and outputs, and copies only those that need it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend
from sartor.compiler.executable import Executable
from sartor.compiler.memory.copying import copy, download, overlap, overlaps_itself
from sartor.ir import DType, Shape
from sartor.runtime.signature import is_on_device
from sartor.support.errors import InputError


@dataclass(frozen=True)
class _DeviceArray:
    """A caller's array on a device."""

    backend: Backend
    handle: TensorHandle
    is_plain: bool  # dense and aligned, as the kernels expect

    def overlaps(self, other: _DeviceArray) -> bool:
        return overlap(self.backend.memory, self.handle, other.handle)


class IoBinding:
    """Fills one run's slots from the caller's arrays, which may be on the host or on a device.

    An array that kernels cannot use as it is, because of its strides or an overlap, goes through a
    temporary. When a caller's device array replaces a tensor's device copy, the tensor's slot on
    the host holds None, which makes the transfer do nothing.
    """

    def __init__(
        self,
        executable: Executable,
        device: Backend | None,
        context: Context,
        buffers: list[Any],
        device_example: Any,
    ) -> None:
        """`buffers` fill the plan's slots before the inputs.

        `device_example` is the first of the model's inputs that is on a device, or None. New
        outputs are made like it.
        """
        self._executable, self._device, self._context = executable, device, context
        context.buffers = list(buffers)
        self._first_input_slot = len(buffers)
        self._host_inputs: list[Any] = []
        self._device_inputs: list[_DeviceArray] = []
        self._deferred_copies: list[Callable[[], object]] = []
        self._device_example = device_example

    def bind_inputs(self, names: Sequence[str], arrays: Sequence[Any]) -> None:
        """Binds the inputs in order. Those on the host must be C-contiguous and aligned."""
        for name, array in zip(names, arrays, strict=True):
            if is_on_device(array):
                self._device_input(self._borrow(f"input {name!r}", array))
            else:
                self._host_inputs.append(array)
                self._context.buffers.append(array)

    def bind_outputs(self, names: Sequence[str], given: Sequence[Any]) -> list[Any]:
        """Binds and returns the outputs. A None gets a new array, on the device if an input is."""
        arrays = [
            self._new_output(*form) if array is None else _checked(name, array, *form)
            for name, array, form in zip(names, given, self._executable.outputs, strict=True)
        ]
        borrowed = {
            name: self._borrow(f"output {name!r}", array)
            for name, array in zip(names, arrays, strict=True)
            if is_on_device(array)
        }
        on_host = {n: a for n, a in zip(names, given, strict=True) if isinstance(a, np.ndarray)}
        _refuse_overlap(on_host, _arrays_overlap)
        _refuse_overlap(borrowed, _DeviceArray.overlaps)
        for name, array in zip(names, arrays, strict=True):
            if name in borrowed:
                self._device_output(name, borrowed[name], array)
            else:
                self._host_output(name, array)
        return arrays

    def complete(self) -> None:
        """After the run, copies temporaries to the caller's outputs and waits for the device."""
        for step in self._deferred_copies:
            step()
        if self._device is not None:
            self._device.memory.finish(self._context)

    def _new_output(self, shape: Shape, dtype: DType) -> Any:
        memory = (
            HOST if self._device_example is None or self._device is None else self._device.memory
        )
        return memory.new_array(shape, dtype, self._device_example)

    def _borrow(self, what: str, array: Any) -> _DeviceArray:
        if self._device is None:
            raise InputError(f'{what} is on an OpenCL device, but "opencl" is not in `backends`')
        try:
            handle = self._device.memory.borrow(array)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        self._device.memory.await_owner(handle.buffer)
        is_dense = array.flags.c_contiguous or handle.layout.is_dense
        is_plain = handle.dtype == array.dtype and is_dense
        return _DeviceArray(self._device, handle, is_plain)

    def _replace_device_copy(self, memory: Memory, dense: TensorHandle) -> bool:
        """Puts `dense` in the slot of the next tensor's device copy, and says if it has one."""
        buffers = self._context.buffers
        slot, home = self._executable.device_copies.get(
            len(buffers) - self._first_input_slot, (0, None)
        )
        if home is memory:
            buffers[slot] = dense.buffer
            buffers.append(None)
        return home is memory

    def _device_input(self, given: _DeviceArray) -> None:
        backend, dense = given.backend, given.handle
        if given.is_plain:
            self._device_inputs.append(given)
        else:
            dense = backend.memory.dense(dense.shape, dense.dtype)
            copy(backend, self._context, given.handle, dense)
        if not self._replace_device_copy(backend.memory, dense):
            self._context.buffers.append(download(backend, self._context, dense))

    def _device_output(self, name: str, given: _DeviceArray, array: Any) -> None:
        backend, dense, context = given.backend, given.handle, self._context
        check_writable(f"output {name!r}", backend.memory, dense)
        if not given.is_plain or any(map(given.overlaps, self._device_inputs)):
            dense = backend.memory.dense(dense.shape, dense.dtype)
        if not self._replace_device_copy(backend.memory, dense):
            result = np.empty(array.shape, array.dtype)
            context.buffers.append(result)
            self._deferred_copies.append(lambda: backend.memory.write(context, dense, result))
        if dense is not given.handle:
            self._deferred_copies.append(lambda: copy(backend, context, dense, given.handle))

    def _host_output(self, name: str, array: Any) -> None:
        if not array.flags.carray:
            check_writable(f"output {name!r}", HOST, HOST.borrow(array))
        elif not any(np.may_share_memory(array, each) for each in self._host_inputs):
            self._context.buffers.append(array)
            return
        result = np.empty(array.shape, array.dtype)
        self._context.buffers.append(result)
        self._deferred_copies.append(functools.partial(np.copyto, array, result))


def check_writable(what: str, memory: Memory, handle: TensorHandle) -> None:
    extent = memory.extent(handle.buffer)
    if extent is None or not extent.writable:
        raise InputError(f"{what} is read-only")
    if overlaps_itself(handle):
        raise InputError(f"{what} has strides by which its elements may share memory")


def _checked(name: str, array: Any, shape: Shape, dtype: DType) -> Any:
    if not isinstance(array, np.ndarray) and not is_on_device(array):
        raise InputError(f"output {name!r} needs an array to write to, not {type(array).__name__}")
    if array.dtype != dtype or array.shape != shape:
        wanted, given = f"{dtype}{list(shape)}", f"{array.dtype}{list(array.shape)}"
        raise InputError(f"output {name!r} needs an array of {wanted}, not {given}")
    return array


def _arrays_overlap(a: Any, b: Any) -> bool:
    return bool(np.may_share_memory(a, b)) and overlap(HOST, HOST.borrow(a), HOST.borrow(b))


def _refuse_overlap(outputs: dict[str, Any], overlapping: Callable[[Any, Any], bool]) -> None:
    for a, b in itertools.combinations(outputs, 2):
        if overlapping(outputs[a], outputs[b]):
            raise InputError(f"the arrays for outputs {a!r} and {b!r} overlap")
