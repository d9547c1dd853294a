"""What an ONNX file declares: its metadata, inputs and outputs.

Importing `onnx` takes longer than all the rest of a warm start, and protobuf's parser would copy
the weights. So this walks the few messages that it needs, by their field numbers in ONNX's schema.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sartor.compat.onnxruntime.elements import type_name
from sartor.compat.onnxruntime.errors import InvalidArgument, InvalidProtobuf

Data = bytes | mmap.mmap
Dimension = int | str | None

_PRODUCER, _DOMAIN, _VERSION, _MODEL_DOC, _GRAPH, _PROPERTIES = 2, 4, 5, 6, 7, 14  # ModelProto
_GRAPH_NAME, _INITIALIZERS, _GRAPH_DOC, _INPUTS, _OUTPUTS = 2, 5, 10, 11, 12  # GraphProto
_SPARSE_INITIALIZERS, _SPARSE_VALUES, _TENSOR_NAME = 15, 1, 8
_KEY, _VALUE = 1, 2  # StringStringEntryProto
_NAME, _TYPE = 1, 2  # ValueInfoProto
_TENSOR_TYPE, _ELEMENT, _SHAPE, _DIMENSIONS = 1, 1, 2, 1  # from TypeProto inwards
_SIZE, _SYMBOL = 1, 2  # Dimension
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True, repr=False)
class NodeArg:
    name: str
    type: str
    _shape: tuple[Dimension, ...]

    @property
    def shape(self) -> list[Dimension]:
        """A new list each time, since programs fill in its open dimensions."""
        return list(self._shape)

    def _reshaped(self, shape: Iterable[Dimension]) -> NodeArg:
        return NodeArg(self.name, self.type, tuple(shape))

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Header:
    metadata: ModelMetadata
    inputs: list[NodeArg]  # without those that have a stored value
    outputs: list[NodeArg]
    shapeless: set[str]  # the inputs and outputs that have not even a rank


class _Message:
    """Its fields are ints, or the ranges of the file's bytes that they take."""

    def __init__(self, data: Data, *parts: range) -> None:
        self._data = data
        self._fields: dict[int, list[Any]] = defaultdict(list)
        for part in parts:
            self._place = part.start
            while self._place < part.stop:
                number, kind = divmod(self._varint(), 8)
                if kind == _VARINT:
                    self._fields[number].append(self._varint())
                else:
                    length = self._varint() if kind == _DELIMITED else _FIXED_BYTES[kind]
                    self._fields[number].append(range(self._place, self._place + length))
                    self._place += length
            if self._place != part.stop:
                raise IndexError

    def __contains__(self, number: int) -> bool:
        return bool(self._fields[number])

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._place]
            self._place += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise IndexError

    def _ranges(self, number: int) -> list[range]:
        return [each for each in self._fields[number] if isinstance(each, range)]

    def integer(self, number: int, default: int) -> int:
        found = [each for each in self._fields[number] if isinstance(each, int)]
        return (found[-1] + 2**63) % 2**64 - 2**63 if found else default

    def text(self, number: int) -> str:
        last = (self._ranges(number) or [range(0)])[-1]
        return self._data[last.start : last.stop].decode(errors="replace")

    def message(self, number: int) -> _Message:
        return _Message(self._data, *self._ranges(number))

    def messages(self, number: int) -> list[_Message]:
        return [_Message(self._data, each) for each in self._ranges(number)]


def read_header(data: Data, label: str) -> Header:
    try:
        model = _Message(data, range(len(data)))
        if _GRAPH not in model:
            raise InvalidArgument(f"cannot load {label}: it holds no graph")
        return _header(model, model.message(_GRAPH))
    except LookupError:
        raise InvalidProtobuf(f"cannot load {label}: it is no ONNX model, or is damaged") from None


def _header(model: _Message, graph: _Message) -> Header:
    metadata = ModelMetadata(
        model.text(_PRODUCER),
        graph.text(_GRAPH_NAME),
        model.text(_DOMAIN),
        model.text(_MODEL_DOC),
        graph.text(_GRAPH_DOC),
        model.integer(_VERSION, _NO_VERSION),
        {each.text(_KEY): each.text(_VALUE) for each in model.messages(_PROPERTIES)},
    )
    sparse = [each.message(_SPARSE_VALUES) for each in graph.messages(_SPARSE_INITIALIZERS)]
    stored = {each.text(_TENSOR_NAME) for each in (*graph.messages(_INITIALIZERS), *sparse)}
    shapeless = set()

    def argument(value: _Message) -> NodeArg:
        name, tensor = value.text(_NAME), value.message(_TYPE).message(_TENSOR_TYPE)
        if _SHAPE not in tensor:
            shapeless.add(name)
        shape: list[Dimension] = [
            size if (size := each.integer(_SIZE, -1)) >= 0 else each.text(_SYMBOL) or None
            for each in tensor.message(_SHAPE).messages(_DIMENSIONS)
        ]
        return NodeArg(name, type_name(max(tensor.integer(_ELEMENT, 0), 0)), tuple(shape))

    inputs = [argument(each) for each in graph.messages(_INPUTS) if each.text(_NAME) not in stored]
    return Header(metadata, inputs, list(map(argument, graph.messages(_OUTPUTS))), shapeless)
