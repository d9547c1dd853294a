"""A run on callers' own arrays, on the host or on a device, which are copied only if they must."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend
from sartor.compiler.memory.copying import copy, download, overlap, overlaps_itself
from sartor.compiler.specialisation import Specialisation
from sartor.ir import DType, Shape
from sartor.runtime.signature import is_on_device
from sartor.support.errors import InputError


@dataclass(frozen=True)
class _Borrowed:
    """A caller's array on a device."""

    backend: Backend
    handle: TensorHandle
    is_plain: bool  # dense and aligned, as the kernels expect

    def overlaps(self, other: _Borrowed) -> bool:
        return overlap(self.backend.memory, self.handle, other.handle)


class Exchange:
    """Fills one run's slots from callers' arrays, and completes the outputs after it.

    The host slot of a tensor whose twin is a caller's array holds None, which stops the transfer.
    """

    def __init__(
        self,
        ready: Specialisation,
        device: Backend | None,
        context: Context,
        buffers: list[Any],
        like: Any,
    ) -> None:
        """`buffers` are those of the plan's slots up to the inputs.

        `like` is the first of the model's inputs that is on a device, or None.
        """
        self._ready, self._device, self._context = ready, device, context
        context.buffers = list(buffers)
        self._first = len(buffers)
        self._host_inputs: list[Any] = []
        self._device_inputs: list[_Borrowed] = []
        self._afterwards: list[Callable[[], object]] = []
        self._like = like

    def take_inputs(self, names: Sequence[str], arrays: Sequence[Any]) -> None:
        """Those on the host are C-contiguous and aligned."""
        for name, array in zip(names, arrays, strict=True):
            if is_on_device(array):
                self._device_input(self._borrow(f"input {name!r}", array))
            else:
                self._host_inputs.append(array)
                self._context.buffers.append(array)

    def take_outputs(self, names: Sequence[str], given: Sequence[Any]) -> list[Any]:
        """Makes an array for each that is None, on the device if an input is there."""
        arrays = [
            self._new(*form) if array is None else _checked(name, array, *form)
            for name, array, form in zip(names, given, self._ready.outputs, strict=True)
        ]
        borrowed = {
            name: self._borrow(f"output {name!r}", array)
            for name, array in zip(names, arrays, strict=True)
            if is_on_device(array)
        }
        on_host = {n: a for n, a in zip(names, given, strict=True) if isinstance(a, np.ndarray)}
        _refuse_overlap(on_host, _arrays_overlap)
        _refuse_overlap(borrowed, _Borrowed.overlaps)
        for name, array in zip(names, arrays, strict=True):
            if name in borrowed:
                self._device_output(name, borrowed[name], array)
            else:
                self._host_output(name, array)
        return arrays

    def complete(self) -> None:
        for step in self._afterwards:
            step()
        if self._device is not None:
            self._device.memory.finish(self._context)

    def _new(self, shape: Shape, dtype: DType) -> Any:
        memory = HOST if self._like is None or self._device is None else self._device.memory
        return memory.new_array(shape, dtype, self._like)

    def _borrow(self, what: str, array: Any) -> _Borrowed:
        if self._device is None:
            raise InputError(f'{what} is on an OpenCL device, but "opencl" is not in `backends`')
        try:
            handle = self._device.memory.borrow(array)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        self._device.memory.await_owner(handle.buffer)
        is_dense = array.flags.c_contiguous or handle.layout.is_dense
        is_plain = handle.dtype == array.dtype and is_dense
        return _Borrowed(self._device, handle, is_plain)

    def _stands_in(self, memory: Memory, dense: TensorHandle) -> bool:
        """Puts `dense` in the place of the next input's or output's twin, if it has one."""
        buffers = self._context.buffers
        slot, home = self._ready.twins.get(len(buffers) - self._first, (0, None))
        if home is memory:
            buffers[slot] = dense.buffer
            buffers.append(None)
        return home is memory

    def _device_input(self, given: _Borrowed) -> None:
        backend, dense = given.backend, given.handle
        if given.is_plain:
            self._device_inputs.append(given)
        else:
            dense = backend.memory.dense(dense.shape, dense.dtype)
            copy(backend, self._context, given.handle, dense)
        if not self._stands_in(backend.memory, dense):
            self._context.buffers.append(download(backend, self._context, dense))

    def _device_output(self, name: str, given: _Borrowed, array: Any) -> None:
        backend, dense, context = given.backend, given.handle, self._context
        check_writable(f"output {name!r}", backend.memory, dense)
        if not given.is_plain or any(map(given.overlaps, self._device_inputs)):
            dense = backend.memory.dense(dense.shape, dense.dtype)
        if not self._stands_in(backend.memory, dense):
            result = np.empty(array.shape, array.dtype)
            context.buffers.append(result)
            self._afterwards.append(lambda: backend.memory.write(context, dense, result))
        if dense is not given.handle:
            self._afterwards.append(lambda: copy(backend, context, dense, given.handle))

    def _host_output(self, name: str, array: Any) -> None:
        if not array.flags.carray:
            check_writable(f"output {name!r}", HOST, HOST.borrow(array))
        elif not any(np.may_share_memory(array, each) for each in self._host_inputs):
            self._context.buffers.append(array)
            return
        result = np.empty(array.shape, array.dtype)
        self._context.buffers.append(result)
        self._afterwards.append(functools.partial(np.copyto, array, result))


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
