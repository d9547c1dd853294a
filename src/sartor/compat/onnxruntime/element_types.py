"""Converts between ONNX's numbers for element types, ONNX Runtime's names and NumPy's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from sartor.compat.onnxruntime.errors import LibraryError
from sartor.ir import DType

_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2"),
)
_DTYPES = {
    code: np.dtype("float32" if name == "float" else name)
    for code, name in enumerate(_NAMES[: _NAMES.index("complex64")])
    if name not in ("undefined", "string")
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def type_name(code: int) -> str:
    return f"tensor({_NAMES[code if 0 <= code < len(_NAMES) else 0]})"


def code_named(name: str) -> int | None:
    """Is the inverse of `type_name`."""
    return next((code for code in range(1, len(_NAMES)) if type_name(code) == name), None)


def type_code(dtype: DType) -> int:
    if dtype not in _CODES:
        raise LibraryError(f"an OrtValue cannot hold {dtype}")
    return _CODES[dtype]


def numpy_type(element_type: Any) -> DType:
    """Returns the dtype for a NumPy type or for ONNX's number, if an OrtValue can hold it."""
    if not isinstance(element_type, int):
        return _DTYPES[type_code(np.dtype(element_type))]
    if element_type not in _DTYPES:
        raise LibraryError(f"an OrtValue cannot hold ONNX's type {element_type}")
    return _DTYPES[element_type]
