"""Converts the values that every kind of graph has to JSON and back.

A value for which JSON has no form becomes an object whose key says what it is, such as `{"float":
"inf"}`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sartor.frontends.serialized.container import ArrayReader, ArrayWriter
from sartor.frontends.serialized.fields import Fields, of_kind, unexpected, without_empty
from sartor.ir import Quantization
from sartor.support.errors import UnsupportedError

_MAX_INLINE_SCALES = 8  # longer lists are saved as arrays, outside the JSON


def to_json(value: object, convert_special: Callable[[Any], Any] | None = None) -> Any:
    """`convert_special` handles the values of one kind of graph, and returns None for others."""
    if convert_special is not None and (special := convert_special(value)) is not None:
        return special
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": str(float(value))}
        case list() | tuple():
            return [to_json(each, convert_special) for each in value]
    raise UnsupportedError(f"a .sartor file cannot hold a value of type {type(value).__name__}")


def from_json(value: Any, convert_special: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Undoes `to_json`, but gives tuples for lists. `convert_special` gets any other object."""
    match value:
        case list():
            return tuple(from_json(each, convert_special) for each in value)
        case {"float": "inf" | "-inf" | "nan" as name} if len(value) == 1:
            return float(name)
        case dict():
            if convert_special is None or (special := convert_special(value)) is None:
                raise unexpected(value, "a value")
            return special
    return value


def flat_from_json(value: object) -> Any:
    """Reads one plain value or a list of them, which is what an operator's attribute holds."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, list):
            raise unexpected(value, "a value or a flat list")
        if type(each) is int:
            of_kind(each, int, "an attribute")
    return from_json(value)


def write_quantization(quantization: Quantization, writer: ArrayWriter) -> dict[str, Any]:
    """Returns a quantization as JSON. Its scales are float32, unless that would round them.

    A caller of `Network` may have given its fields as numbers, lists or arrays.
    """
    scale = np.ravel(quantization.scale).astype(np.float64)
    zero_point = np.ravel(quantization.zero_point).astype(np.int64)
    with np.errstate(over="ignore"):
        scale = scale.astype(np.float32) if all(scale.astype(np.float32) == scale) else scale
    scales, zero_points = (
        writer.add(each) if each.size > _MAX_INLINE_SCALES else to_json(each.tolist())
        for each in (scale, zero_point)
    )
    axis = None if quantization.axis is None else int(quantization.axis)
    return {"scale": scales, "zero_point": zero_points, **without_empty({"axis": axis})}


def read_quantization(value: object, arrays: ArrayReader) -> Quantization:
    def numbers(given: object) -> tuple[Any, ...]:
        if isinstance(given, str):
            return tuple(arrays.get(given).ravel().tolist())
        return tuple(from_json(of_kind(given, list, "a quantization")))

    with Fields(value, "a quantization") as fields:
        scale = numbers(fields.take("scale", object))
        zero_point = numbers(fields.take("zero_point", object))
        axis = fields.optional("axis", int)
    if not scale or not all(type(each) in (int, float) for each in scale):
        raise unexpected(value, "a quantization with numbers for its scales")
    if not zero_point or not all(type(n) is int and -(2**63) <= n < 2**63 for n in zero_point):
        raise unexpected(value, "a quantization with whole numbers for its zero points")
    return Quantization(tuple(map(float, scale)), zero_point, axis)


def write_bytes(data: bytes, writer: ArrayWriter) -> str:
    """Saves bytes as an array, and returns its key."""
    return writer.add(np.frombuffer(data, np.uint8))


def read_bytes(key: str, arrays: ArrayReader) -> bytes:
    return arrays.get(key, np.dtype(np.uint8)).tobytes()
