"""Reads a TFLite flatbuffer once, and checks every index and size that it holds."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import tflite

from sartor.frontends.nodes import OPAQUE, Body, Node, Unreadable, Weights, dtype_named
from sartor.frontends.scales import checked
from sartor.frontends.tflite.options import (
    DETECTION,
    OPERATOR_NAMES,
    TRANSPOSE_CONV_BIAS,
    TYPE_NAMES,
    listed,
    read_custom_options,
    read_options,
    read_transposed_window,
)
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.frontends.wiring import FileModel
from sartor.ir import Array, Quantization, TensorInfo, TensorType
from sartor.ops.base import require
from sartor.support.errors import ModelError, quoted

T = TypeVar("T")

_SCHEMA_VERSION = 3
_NARROW = (np.int8, np.uint8, np.int16, np.uint16)
# These have no meaning on plain narrow integers, so a missing scale is a fault of the file.
_NEED_SCALES = {
    *("BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "L2_POOL_2D"),
    *("DEQUANTIZE", "LOGISTIC", "MEAN", "QUANTIZE", "SOFTMAX", "TANH", "TRANSPOSE_CONV"),
}
_CUSTOM_READERS = {DETECTION: read_custom_options, TRANSPOSE_CONV_BIAS: read_transposed_window}
_DAMAGED = "the TFLite file is truncated or damaged"


@dataclass(frozen=True)
class _Tensor:
    name: str
    type: TensorType
    signature: tuple[int, ...]  # its shape, with -1 for open dimensions; may be empty
    data: Array
    unreadable: Unreadable | None

    def info(self) -> TensorInfo:
        sizes = self.type.shape
        signature = self.signature if len(self.signature) == len(sizes) else sizes
        shape = tuple(
            size if min(size, stated) >= 0 else None
            for size, stated in zip(sizes, signature, strict=True)
        )
        return TensorInfo(self.name, shape, self.type.dtype, self.type.quantization)


def parse_tflite(data: bytes) -> FileModel:
    try:
        return _read_model(data)
    # These are what the schema's accessors raise for an offset that leads out of the file.
    except (struct.error, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError(f"{_DAMAGED}: it refers to data beyond its {len(data)} bytes") from None


def _read_model(data: bytes) -> FileModel:
    model = tflite.Model.GetRootAs(data)
    version = model.Version()
    require(version == _SCHEMA_VERSION, f"{_DAMAGED}: its schema version is {version}, not 3")
    require(model.SubgraphsLength() > 0, f"{_DAMAGED}: it has no graph")
    names = _each(model.OperatorCodes, model.OperatorCodesLength(), _operator_name)
    buffers = _each(model.Buffers, model.BuffersLength(), lambda each: _buffer(each, data))

    graph = model.Subgraphs(0)
    inputs, outputs = listed(graph.InputsAsNumpy()), listed(graph.OutputsAsNumpy())
    tensors = _each(graph.Tensors, graph.TensorsLength(), lambda each: _tensor(each, buffers))
    _make_names_unique(tensors, (*inputs, *outputs))
    nodes = _each(
        graph.Operators, graph.OperatorsLength(), lambda each: _node(each, names, tensors)
    )
    weights = {
        each.name: Weights.from_bytes(each.data, each.type, f"tensor {quoted(each.name)}")
        for each in tensors
        if each.unreadable is None and (each.data.size or 0 in each.type.shape)
    }
    unreadable = {each.name: each.unreadable for each in tensors if each.unreadable}
    return FileModel(
        tuple(tensors[index].info() for index in inputs),
        tuple(tensors[index].info() for index in outputs),
        Body(nodes, weights, unreadable),
        operator,
        [tuple(max(size, 1) for size in tensors[index].type.shape) for index in inputs],
    )


def _each(item: Callable[[int], Any], count: int, read: Callable[[Any], T]) -> list[T]:
    return [read(item(index)) for index in range(count)]


def _at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"{_DAMAGED}: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def _operator_name(code: Any) -> str:
    # Old files fill only the first field, new ones both, and the accessor reads only one of them.
    number = max(code.DeprecatedBuiltinCode(), code.BuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom operator {_text(code.CustomCode())!r}"
    return OPERATOR_NAMES.get(number, f"built-in operator {number}")


def _buffer(buffer: Any, data: bytes) -> Array:
    if (offset := buffer.Offset()) > 1:  # it lies after the flatbuffer
        return np.frombuffer(data, np.uint8, buffer.Size(), offset)
    contents = buffer.DataAsNumpy()
    return contents if isinstance(contents, np.ndarray) else np.empty(0, np.uint8)


def _tensor(tensor: Any, buffers: Sequence[Array]) -> _Tensor:
    code = tensor.Type()
    kind = TYPE_NAMES.get(code, f"type {code}")
    dtype = dtype_named(kind)
    quantization = _quantization(tensor.Quantization()) if dtype.kind in "iu" else None
    unreadable = None
    if dtype == OPAQUE:
        unreadable = Unreadable(f"{kind} tensors")
    elif tensor.Sparsity() is not None:
        unreadable = Unreadable("sparse tensors")
    elif tensor.IsVariable():
        unreadable = Unreadable("variable tensors")
    number = tensor.Buffer()
    return _Tensor(
        _text(tensor.Name()),
        TensorType(listed(tensor.ShapeAsNumpy()), dtype, quantization),
        listed(tensor.ShapeSignatureAsNumpy()),
        _at(buffers, number, "buffer") if number else np.empty(0, np.uint8),
        unreadable,
    )


def _quantization(parameters: Any) -> Quantization | None:
    """Converters give plain integers a table too: without scales, or with a scale of 0."""
    scales = () if parameters is None else listed(parameters.ScaleAsNumpy())
    if not any(scales):
        return None
    zero_points = listed(parameters.ZeroPointAsNumpy()) or (0,)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = parameters.QuantizedDimension() if len(scales) > 1 else None
    return Quantization(scales, zero_points, axis)


def _make_names_unique(tensors: list[_Tensor], first: Sequence[int]) -> None:
    """A name that is empty or taken gets the tensor's index. Those in `first` have first pick."""
    taken = {""}
    for index in dict.fromkeys((*first, *range(len(tensors)))):
        while (name := _at(tensors, index, "tensor").name) in taken:
            tensors[index] = replace(tensors[index], name=f"{name}#{index}")
        taken.add(name)


def _node(entry: Any, names: Sequence[str], tensors: Sequence[_Tensor]) -> Node:
    name = _at(names, entry.OpcodeIndex(), "operator code")
    inputs = [
        None if index == -1 else _at(tensors, index, "tensor")
        for index in listed(entry.InputsAsNumpy())
    ]
    outputs = [_at(tensors, index, "tensor") for index in listed(entry.OutputsAsNumpy())]
    attributes = _CUSTOM_READERS.get(name, read_options)(entry)
    narrow = [each for each in (*inputs, *outputs) if each and each.type.dtype in _NARROW]
    scaled = [
        checked(each.type.quantization, each.type.dtype, each.type.shape, each.name)
        for each in narrow  # nothing reads the scales of a bias, and converters leave odd ones
        if each.type.quantization is not None
    ]
    if scaled or (narrow and name in _NEED_SCALES):
        name = QUANTIZED + name
    return Node(
        name,
        outputs[0].name if outputs else name,
        [each.name if each else "" for each in inputs],
        [each.name for each in outputs],
        attributes,
        declared=[each.type for each in outputs],
    )
