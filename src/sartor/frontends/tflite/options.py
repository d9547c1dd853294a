"""Reads any of the schema's options tables into attributes."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

DETECTION = "custom operator 'TFLite_Detection_PostProcess'"
TRANSPOSE_CONV_BIAS = "custom operator 'Convolution2DTransposeBias'"
POOL_WITH_ARGMAX = "custom operator 'MaxPoolingWithArgmax2D'"
POOLS_3D = ("custom operator 'AveragePool3D'", "custom operator 'MaxPool3D'")
UNPOOLING = "custom operator 'MaxUnpooling2D'"
_PADDING_IN_C = {1: "SAME", 2: "VALID"}


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


# The `tflite` package is older than LiteRT's schema, which adds the entries that are spelled out.
OPERATOR_NAMES = _names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
TYPE_NAMES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
TYPE_NAMES |= {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}
_QUANT_SPEC = 5  # the slot of that field of FullyConnectedOptions

_TABLES, _FURTHER_TABLES = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
# The generated classes do not say which fields are enumerations.
_ENUMERATIONS = {
    "combiner": _names(tflite.CombinerType),
    "fused_activation_function": _names(tflite.ActivationFunctionType),
    "mode": _names(tflite.MirrorPadMode),
    "out_type": TYPE_NAMES,
    "padding": _names(tflite.Padding),
    "reduce_function": _names(tflite.ReduceWindowFunction),
    "weights_format": _names(tflite.FullyConnectedOptionsWeightsFormat),
}


@dataclass(frozen=True)
class _Schema:
    readers: dict[str, Callable[[Any], Any]]
    slots: int  # with those of retired fields


@functools.cache
def _schema(table: str) -> _Schema:
    kind = getattr(tflite, table)
    readers = {}
    for name in vars(kind):
        if hasattr(tflite, f"{table}Add{name}"):
            field = re.sub("(?<!^)(?=[A-Z])", "_", name).lower()
            readers[field] = getattr(kind, f"{name}AsNumpy", getattr(kind, name))
            if hasattr(kind, f"{name}IsNone"):
                readers[field] = functools.partial(_vector, readers[field])
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{table}Start")(builder)
    return _Schema(readers, len(builder.current_vtable))


def _vector(read: Callable[[Any], Any], options: Any) -> tuple[Any, ...]:
    return listed(read(options))


def listed(vector: Any) -> tuple[Any, ...]:
    """From an accessor that ends in AsNumpy, which gives 0 for a vector that is absent."""
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def read_options(operator: Any) -> dict[str, Any]:
    """What is newer than the schema gets a name that no function takes, and so is unsupported."""
    if code := operator.BuiltinOptionsType():
        name, table = _TABLES.get(code), operator.BuiltinOptions()
    elif code := operator.BuiltinOptions2Type():
        name, table = _FURTHER_TABLES.get(code), operator.BuiltinOptions2()
    if not code or table is None:
        return {}
    if name is None:
        return {f"options table {code}": True}

    schema, options = _schema(name), getattr(tflite, name)()
    options.Init(table.Bytes, table.Pos)
    attributes = {field: read(options) for field, read in schema.readers.items()}
    for field in attributes.keys() & _ENUMERATIONS.keys():
        attributes[field] = _ENUMERATIONS[field].get(attributes[field], attributes[field])
    vtable = table.Pos - table.Get(flatbuffers.number_types.SOffsetTFlags, table.Pos)
    slots = table.Get(flatbuffers.number_types.VOffsetTFlags, vtable) // 2 - 2
    known = schema.slots
    if name == "FullyConnectedOptions":
        attributes, known = attributes | _quant_spec(table), _QUANT_SPEC + 1
    if slots > known:
        attributes[f"field {slots - 1}"] = True
    return attributes


def _quant_spec(table: Any) -> dict[str, Any]:
    """A FlexBuffers map that names another arithmetic for the layer, and gives its parameters."""
    offset = table.Offset(4 + 2 * _QUANT_SPEC)
    if not offset or not (data := table.String(table.Pos + offset)):
        return {}
    entries = _flexible_map(data)
    spec = {"quant_spec": entries.pop("spec", "one without a name")}
    return spec | {f"quant_spec_{key}": value for key, value in entries.items()}


def read_transposed_window(operator: Any) -> dict[str, Any]:
    """MediaPipe stores the C structure of LiteRT's own operator, whose later fields it ignores."""
    padding, across, down = struct.unpack_from("<3i", custom_bytes(operator))
    return {"padding": _PADDING_IN_C.get(padding, padding), "stride_w": across, "stride_h": down}


def read_pooling_window(operator: Any) -> dict[str, Any]:
    """Likewise."""
    padding, across, down, width, height, last = struct.unpack_from("<6i", custom_bytes(operator))
    return {
        "padding": _PADDING_IN_C.get(padding, padding),
        "strides": (down, across),
        "window": (height, width),
        "activation": _ENUMERATIONS["fused_activation_function"].get(last, last),
    }


def custom_bytes(operator: Any) -> bytes:
    if (offset := operator.LargeCustomOptionsOffset()) > 1:  # they lie after the flatbuffer
        size = operator.LargeCustomOptionsSize()
        return np.frombuffer(operator._tab.Bytes, np.uint8, size, offset).tobytes()
    return bytes(listed(operator.CustomOptionsAsNumpy()))


def read_custom_options(operator: Any) -> dict[str, Any]:
    return _flexible_map(custom_bytes(operator))


def _flexible_map(data: bytes) -> dict[str, Any]:
    """The entries of a FlexBuffers map. Keys that start with "_" were for the converter."""
    root = flexbuffers.GetRoot(data)
    if not root.IsMap:
        return {}
    entries = root.AsMap
    found = {entries.Keys[number].AsKey: entries.Values[number] for number in range(len(entries))}
    return {key: _plain(entry) for key, entry in found.items() if not key.startswith("_")}


def _plain(entry: Any) -> Any:
    if entry.IsNumeric or entry.IsBool or entry.IsString:
        return entry.Value
    if entry.IsTypedVector or (entry.IsVector and not entry.IsMap):
        items = entry.AsTypedVector if entry.IsTypedVector else entry.AsVector
        return tuple(items[n].Value if items[n].IsNumeric else None for n in range(len(items)))
    return None
