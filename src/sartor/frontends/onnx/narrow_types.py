"""ONNX's narrow element types, which NumPy lacks: bfloat16, small floats, int4 and int2.

Tensors can hold these types, by way of `ml_dtypes`, but arithmetic widens them first.
"""

from typing import Any, Literal, get_args

import numpy as np

from sartor.frontends.importer.compose.arithmetic import cast
from sartor.frontends.importer.nodes import TypeName, dtype_named
from sartor.frontends.onnx.operators.formulas import F32, I32, clamp
from sartor.ir import DType, Value, apply
from sartor.ops import Reinterpret

SmallFloatName = Literal[
    "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1"
]
SmallIntegerName = Literal["int4", "uint4", "int2", "uint2"]
ElementName = Literal[TypeName, "bfloat16", SmallFloatName, SmallIntegerName]

_WIDER: dict[str, DType] = dict.fromkeys(["bfloat16", *get_args(SmallFloatName)], F32) | {
    name: np.dtype(np.uint8 if name[0] == "u" else np.int8) for name in get_args(SmallIntegerName)
}
_SPELLINGS = {  # ml_dtypes' names, where they differ from ONNX's
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float4e2m1": "float4_e2m1fn",
}
_WIDER_BY_SPELLING = {_SPELLINGS.get(name, name): dtype for name, dtype in _WIDER.items()}


def element_type(name: str) -> DType:
    """Returns the dtype for ONNX's name of a type, or `OPAQUE` if a graph cannot hold it."""
    if name not in _WIDER:
        return dtype_named(name)
    import ml_dtypes  # which takes a second

    dtype: DType = np.dtype(getattr(ml_dtypes, _SPELLINGS.get(name, name)))
    return dtype


def wider(dtype: DType) -> DType:
    """Returns the NumPy type that holds all values of a narrow type. Other types stay the same."""
    return _WIDER_BY_SPELLING.get(dtype.type.__name__, dtype)


def _limits(dtype: DType) -> Any:
    import ml_dtypes

    describe: Any = ml_dtypes.finfo if wider(dtype) == F32 else ml_dtypes.iinfo
    return describe(dtype)


def bits(dtype: DType) -> int:
    if wider(dtype) == dtype:
        return 8 * dtype.itemsize
    return int(_limits(dtype).bits)


def widen(x: Value) -> Value:
    return cast(x, wider(x.type.dtype))


def narrowed(result: Value, dtype: DType) -> Value:
    """Converts an operator's result to a narrow type. It saturates if that has no infinity."""
    return convert(result, dtype, saturate=dtype.type.__name__ != "float8_e5m2")


def as_bits(x: Value) -> Value:
    """Reinterprets `x` as unsigned integers, which any operator can move without changing them."""
    return from_bits(x, np.dtype(f"u{x.type.dtype.itemsize}"))


def from_bits(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else apply(Reinterpret(dtype), x)


def saturated(x: Value, dtype: DType) -> Value:
    """Converts `x` to a narrow type, clamped to that type's finite range."""
    limits = _limits(dtype)
    return cast(clamp(x, float(limits.min), float(limits.max)), dtype)


def convert(x: Value, dtype: DType, saturate: bool = True) -> Value:
    """Casts by ONNX's rules, in which an integer that is too large wraps around.

    `saturate` applies only to floats of 8 bits or fewer.
    """
    if x.type.dtype == dtype or wider(dtype) == dtype:
        return x if x.type.dtype == dtype else cast(widen(x), dtype)
    if wider(dtype) != F32:
        return cast(cast(x, F32 if wider(x.type.dtype).kind == "f" else I32), dtype)
    x = cast(x, F32)
    return saturated(x, dtype) if saturate and dtype.itemsize == 1 else cast(x, dtype)
