"""The values that every kind of graph has, to JSON and back.

What JSON has no form for is an object whose key says what it is, such as `{"float": "inf"}`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sartor.frontends.serialized.container import Arrays, Shelf
from sartor.frontends.serialized.fields import Fields, filled, misplaced, of_kind
from sartor.ir import Quantization
from sartor.support.errors import UnsupportedError

_MOST_LISTED = 8  # more scales than these are stored as a tensor


def written(value: object, other: Callable[[Any], Any] | None = None) -> Any:
    """`other` writes the values that only one kind of graph has, or gives None."""
    if other is not None and (special := other(value)) is not None:
        return special
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": str(float(value))}
        case list() | tuple():
            return [written(each, other) for each in value]
    raise UnsupportedError(f"a .sartor file cannot hold a value of type {type(value).__name__}")


def read(value: Any, other: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Lists become tuples. `other` reads the further objects, or gives None."""
    match value:
        case list():
            return tuple(read(each, other) for each in value)
        case {"float": "inf" | "-inf" | "nan" as name} if len(value) == 1:
            return float(name)
        case dict():
            if other is None or (special := other(value)) is None:
                raise misplaced(value, "a value")
            return special
    return value


def read_flat(value: object) -> Any:
    """One plain value or a list of them, such as the attributes of TFLite and ONNX are."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, list):
            raise misplaced(value, "a value or a flat list")
        if type(each) is int:
            of_kind(each, int, "an attribute")
    return read(value)


def write_quantization(quantization: Quantization, shelf: Shelf) -> dict[str, Any]:
    """Callers of `Network` give theirs as numbers, lists or arrays."""
    scale = np.ravel(quantization.scale).astype(np.float64)
    zero_point = np.ravel(quantization.zero_point).astype(np.int64)
    with np.errstate(over="ignore"):
        scale = scale.astype(np.float32) if all(scale.astype(np.float32) == scale) else scale
    scales, zero_points = (
        shelf.put(each) if each.size > _MOST_LISTED else written(each.tolist())
        for each in (scale, zero_point)
    )
    axis = None if quantization.axis is None else int(quantization.axis)
    return {"scale": scales, "zero_point": zero_points, **filled({"axis": axis})}


def read_quantization(value: object, arrays: Arrays) -> Quantization:
    def numbers(given: object) -> tuple[Any, ...]:
        if isinstance(given, str):
            return tuple(arrays.get(given).ravel().tolist())
        return tuple(read(of_kind(given, list, "a quantization")))

    with Fields(value, "a quantization") as fields:
        scale = numbers(fields.take("scale", object))
        zero_point = numbers(fields.take("zero_point", object))
        axis = fields.optional("axis", int)
    if not scale or not all(type(each) in (int, float) for each in scale):
        raise misplaced(value, "a quantization with numbers for its scales")
    if not zero_point or not all(type(n) is int and -(2**63) <= n < 2**63 for n in zero_point):
        raise misplaced(value, "a quantization with whole numbers for its zero points")
    return Quantization(tuple(map(float, scale)), zero_point, axis)


def write_bytes(data: bytes, shelf: Shelf) -> str:
    return shelf.put(np.frombuffer(data, np.uint8))


def read_bytes(key: str, arrays: Arrays) -> bytes:
    return arrays.get(key, np.dtype(np.uint8)).tobytes()
