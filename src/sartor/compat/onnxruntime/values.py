"""OrtValue and IOBinding, for memory on the host."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from sartor.compat.onnxruntime.element_types import numpy_type, type_code, type_name
from sartor.compat.onnxruntime.errors import BadValueError, LibraryError
from sartor.compat.onnxruntime.runner import SessionRunner
from sartor.ir import Array


class _Session(Protocol):
    """What a binding needs of the `InferenceSession` that it belongs to."""

    _sess: SessionRunner


def _require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise LibraryError(f"tensors can lie only on the device 'cpu', not on {device_type!r}")


def _at_address(address: int, shape: Sequence[int], element_type: Any) -> Array:
    """Views the caller's memory at `address` as an array."""
    dtype, sizes = numpy_type(element_type), [int(size) for size in shape]
    count: int = math.prod(sizes)
    if min(sizes, default=0) < 0 or (count and not address):
        raise LibraryError(f"there can be no tensor of shape {sizes} at address {address}")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)


class OrtValue:
    """A tensor on the host. One that is made from a contiguous array shares that array's memory."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_host(device_type)
        return cls(np.asarray(array, numpy_type(array.dtype), order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        _require_host(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, own = np.asarray(data), self._array
        if (array.size, array.dtype) != (own.size, own.dtype):
            raise LibraryError(
                f"the OrtValue holds {own.size} of {own.dtype}, not {array.size} of {array.dtype}"
            )
        own[...] = array.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return type_code(self._array.dtype)

    def data_type(self) -> str:
        return type_name(self.element_type())

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    has_value = is_tensor
    is_tensor_sequence = is_sparse_tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class IOBinding:
    """The inputs and outputs that are bound for `run_with_iobinding`.

    Results are copied into the bound outputs after a run, so an output may share an input's memory.
    """

    def __init__(self, session: _Session) -> None:
        self._session = session._sess
        self._inputs: dict[str, Any] = {}
        # An output that is bound to None has no memory of the caller's: the first run allocates it.
        self._bound_outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._session.input_names:
            raise LibraryError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_host(device_type)
        self.bind_cpu_input(name, _at_address(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bound_outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(device_type)
        if buffer_ptr is None:
            self._bound_outputs[name] = None
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise BadValueError("`buffer_ptr` needs `element_type` and `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(_at_address(buffer_ptr, shape, element_type)))

    def get_outputs(self) -> list[OrtValue]:
        if self._bound_outputs.keys() - self._results.keys():
            raise LibraryError("the outputs have no values before run_with_iobinding()")
        return [self._results[name] for name in self._bound_outputs]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [each.numpy().copy() for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._bound_outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing, because a run has finished by the time it returns."""

    synchronize_outputs = synchronize_inputs

    def _write_results(self, arrays: Sequence[Array]) -> None:
        """Writes a run's results into the outputs' OrtValues, which the caller may be holding."""
        results = dict(zip(self._bound_outputs, arrays, strict=True))
        for name, bound in self._bound_outputs.items():
            if bound is not None and not _same_shape_and_type(
                target := bound._array, array := results[name]
            ):
                raise LibraryError(
                    f"output {name!r} is {array.dtype} {list(array.shape)}, "
                    f"but is bound to {target.dtype} {list(target.shape)}"
                )
        for name, array in results.items():
            if (value := self._results.get(name)) is None:
                self._results[name] = OrtValue(array)
            elif _same_shape_and_type(value._array, array):
                value._array[...] = array
            else:
                value._array = array  # ONNX Runtime refuses a new shape here


def _same_shape_and_type(array: Array, other: Array) -> bool:
    return (array.shape, array.dtype) == (other.shape, other.dtype)
