"""Reads a TFLite flatbuffer once, and checks every index and size that it holds."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tflite

from sartor.frontends.files import FileModel
from sartor.frontends.names import text, unique_names
from sartor.frontends.nodes import OPAQUE, Body, Node, Subgraph, Unreadable, Weights, dtype_named
from sartor.frontends.scales import checked
from sartor.frontends.survey import check_extent, check_nesting
from sartor.frontends.tflite.options import (
    DETECTION,
    OPERATOR_NAMES,
    POOL_WITH_ARGMAX,
    POOLS_3D,
    TRANSPOSE_CONV_BIAS,
    TYPE_NAMES,
    UNPOOLING,
    listed,
    read_custom_options,
    read_options,
    read_pooling_window,
    read_transposed_window,
)
from sartor.frontends.tflite.records import GraphRecord, OperatorRecord, TensorRecord, custom_name
from sartor.frontends.tflite.state import without_writes
from sartor.frontends.tflite.storage import block_scales, densified, unpacked
from sartor.frontends.tflite.table import BLOCKWISE, COMPLEX, QUANTIZED, operator
from sartor.ir import Array, Quantization, TensorType
from sartor.ir.types import MOST_AXES
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import InputError, ModelError, quoted

T = TypeVar("T")

_SCHEMA_VERSION = 3
_NARROW = (np.int8, np.uint8, np.int16, np.uint16)
# These have no meaning on plain narrow integers, so a missing scale is a fault of the file.
_NEED_SCALES = {
    *("BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "L2_POOL_2D"),
    *("DEQUANTIZE", "LOGISTIC", "MEAN", "QUANTIZE", "SOFTMAX", "TANH", "TRANSPOSE_CONV"),
}
_CUSTOM_READERS = {
    DETECTION: read_custom_options,
    TRANSPOSE_CONV_BIAS: read_transposed_window,
    **dict.fromkeys(POOLS_3D, read_custom_options),
    POOL_WITH_ARGMAX: read_pooling_window,
    UNPOOLING: read_pooling_window,
}
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
# Tables may share a vector or a string, so a small file could list one any number of times.
_MOST_READINGS = 16  # of each byte of the file, on average
_DAMAGED = "the TFLite file is truncated or damaged"


def parse_tflite(data: bytes, signature: str | None = None) -> FileModel:
    with opened(data) as (model, graph):
        index = 0 if signature is None else signature_index(_signatures(model), signature)
        return assembled(graph, model.SubgraphsLength(), index)


@contextmanager
def opened(data: bytes) -> Iterator[tuple[Any, Callable[[int], GraphRecord]]]:
    """The schema's model, and a function that reads a subgraph. Use both inside the block only."""
    try:
        yield _read_model(data)
    # These are what the schema's accessors raise for an offset that leads out of the file.
    except (struct.error, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError(f"{_DAMAGED}: it refers to data beyond its {len(data)} bytes") from None


def _read_model(data: bytes) -> tuple[Any, Callable[[int], GraphRecord]]:
    model = tflite.Model.GetRootAs(data)
    version = model.Version()
    require(version == _SCHEMA_VERSION, f"{_DAMAGED}: its schema version is {version}, not 3")
    require(model.SubgraphsLength() > 0, f"{_DAMAGED}: it has no graph")
    return model, _Tables(model, data).graph


class _Tables:
    """Reads the file's tables, in no more time and memory than its size accounts for."""

    def __init__(self, model: Any, data: bytes) -> None:
        self._model, self._allowance = model, _MOST_READINGS * len(data)
        self._names = self._each(
            model.OperatorCodes, model.OperatorCodesLength(), _operator_name, len
        )
        self._buffers = self._each(
            model.Buffers, model.BuffersLength(), lambda each: _buffer(each, data), lambda _: 1
        )

    def graph(self, index: int) -> GraphRecord:
        graph = self._model.Subgraphs(index)
        limits.check("layers", graph.OperatorsLength(), "the model has {} or more operators")
        self._spend(graph.InputsLength() + graph.OutputsLength())
        tensor, operator = (
            partial(_tensor, buffers=self._buffers),
            partial(_operator, names=self._names),
        )
        return GraphRecord(
            self._each(graph.Tensors, graph.TensorsLength(), tensor, _tensor_items),
            self._each(graph.Operators, graph.OperatorsLength(), operator, _operator_items),
            listed(graph.InputsAsNumpy()),
            listed(graph.OutputsAsNumpy()),
        )

    def _each(
        self,
        table: Callable[[int], Any],
        count: int,
        read: Callable[[Any], T],
        items: Callable[[T], int],
    ) -> list[T]:
        found = []
        for index in range(count):
            found.append(read(table(index)))
            self._spend(4 + items(found[-1]))
        return found

    def _spend(self, items: int) -> None:
        self._allowance -= items
        require(self._allowance >= 0, f"{_DAMAGED}: its tables list far more than it holds")


def _tensor_items(tensor: TensorRecord) -> int:
    scales = tensor.type.quantization.scale if tensor.type.quantization else ()
    return len(tensor.name) + tensor.type.rank + len(tensor.signature) + len(scales)


def _operator_items(entry: OperatorRecord) -> int:
    lists = (entry.inputs, entry.outputs, entry.intermediates, entry.custom_options, entry.options)
    return sum(len(each) for each in (*lists, *entry.options.values()) if isinstance(each, Sized))


def assembled(graph: Callable[[int], GraphRecord], count: int, index: int) -> FileModel:
    """The model that runs subgraph `index`, of the `count` that `graph` gives."""
    graphs = _Graphs(graph, count)
    main = graphs.read(index)
    check_extent(main.body)
    body, variables = without_writes(main, graphs.variable_tensors)
    tensors = graphs.tensors[main]
    return FileModel(
        tuple(tensors[name].info() for name in main.inputs),
        tuple(tensors[name].info() for name in main.outputs),
        body,
        operator,
        [tuple(max(size, 1) for size in tensors[name].type.shape) for name in main.inputs],
        variables=variables,
    )


def read_metadata(model: Any, data: bytes) -> dict[str, bytes]:
    """The buffers that the file names, such as TFLITE_METADATA."""
    found, total = {}, 0
    for entry in map(model.Metadata, range(model.MetadataLength())):
        index = _at(range(model.BuffersLength()), entry.Buffer(), "buffer")
        found[name := text(entry.Name())] = _buffer(model.Buffers(index), data).tobytes()
        total += len(name) + len(found[name])
        require(total <= _MOST_READINGS * len(data), f"{_DAMAGED}: its metadata is too large")
    return found


def _signatures(model: Any) -> dict[str, int]:
    signatures = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    return {text(each.SignatureKey()): int(each.SubgraphIndex()) for each in signatures}


def signature_index(indices: Mapping[str, int], wanted: str) -> int:
    """The number of the subgraph to run."""
    if wanted not in list(indices):
        listing = ", ".join(map(quoted, indices)) or "none"
        raise InputError(f"the model has no signature {wanted!r}; it has {listing}")
    return indices[wanted]


class _Graphs:
    """Reads each subgraph when the first operator refers to it."""

    def __init__(self, graph: Callable[[int], GraphRecord], count: int) -> None:
        self._graph, self._count = graph, count
        self._begun: set[int] = set()
        self._done: dict[int, Subgraph] = {}
        self.tensors: dict[Subgraph, dict[str, TensorRecord]] = {}
        self.variable_tensors: dict[Subgraph, dict[str, TensorType]] = {}

    def read(self, index: int, depth: int = 0) -> Subgraph:
        if index not in self._done:
            require(index not in self._begun, "its subgraphs call themselves")
            check_nesting(depth)
            _at(range(self._count), index, "subgraph")
            self._begun.add(index)
            self._done[index] = self._subgraph(self._graph(index), depth)
        return self._done[index]

    def _subgraph(self, graph: GraphRecord, depth: int) -> Subgraph:
        inputs, outputs, tensors = graph.inputs, graph.outputs, list(graph.tensors)
        _make_names_unique(tensors, (*inputs, *outputs))
        nodes = [_node(each, tensors) for each in graph.operators]
        weights = {
            each.name: Weights.from_bytes(each.data, each.type, f"tensor {quoted(each.name)}")
            for each in tensors
            if each.unreadable is None and (each.data.size or 0 in each.type.shape)
        }
        unreadable = {each.name: each.unreadable for each in tensors if each.unreadable}
        taken, given = ([tensors[index].name for index in side] for side in (inputs, outputs))
        variables = {x.name: x.type for x in tensors if x.is_variable and not x.unreadable}
        for name in variables.keys() & {*taken, *weights}:
            unreadable[name] = Unreadable("variable tensors that are inputs or have contents")
            del variables[name]
        body = Body([self._linked(node, depth) for node in nodes], weights, unreadable)
        subgraph = Subgraph(body, taken, given)
        self.tensors[subgraph] = {each.name: each for each in tensors}
        self.variable_tensors[subgraph] = variables
        return subgraph

    def _linked(self, node: Node, depth: int) -> Node:
        """An attribute such as `body_subgraph_index` gives way to `body_subgraph`."""
        attributes = dict(node.attributes)
        for key, index in node.attributes.items():
            if key.endswith("_subgraph_index") and not node.operator.startswith("custom"):
                attributes[key.removesuffix("_index")] = self.read(index, depth + 1)
                del attributes[key]
        return replace(node, attributes=attributes)


def _at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"{_DAMAGED}: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _operator_name(code: Any) -> str:
    # Old files fill only the first field, new ones both, and the accessor reads only one of them.
    number = max(code.DeprecatedBuiltinCode(), code.BuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return custom_name(text(code.CustomCode()))
    return OPERATOR_NAMES.get(number, f"built-in operator {number}")


def _buffer(buffer: Any, data: bytes) -> Array:
    if (offset := buffer.Offset()) > 1:  # it lies after the flatbuffer
        return np.frombuffer(data, np.uint8, buffer.Size(), offset)
    contents = buffer.DataAsNumpy()
    return contents if isinstance(contents, np.ndarray) else np.empty(0, np.uint8)


def _tensor(tensor: Any, buffers: Sequence[Array]) -> TensorRecord:
    code = tensor.Type()
    kind = TYPE_NAMES.get(code, f"type {code}")
    number = tensor.Buffer()
    data = _at(buffers, number, "buffer") if number else np.empty(0, np.uint8)
    is_packed = kind == "int4" and data.size > 0
    dtype = dtype_named("int8" if is_packed else _COMPLEX_PARTS.get(kind, kind))
    parts = (2,) if kind in _COMPLEX_PARTS else ()
    quantization = _quantization(tensor.Quantization()) if dtype.kind in "iu" else None
    has_details = tensor.Quantization() and tensor.Quantization().DetailsType()
    blocks = block_scales(tensor.Quantization()) if has_details and is_packed else None
    unreadable = None
    if dtype == OPAQUE:
        unreadable = Unreadable(f"{kind} tensors")
    elif has_details and not blocks:
        unreadable = Unreadable(f"{kind} tensors with this kind of quantization")
    elif tensor.Sparsity() is not None and (is_packed or parts):
        unreadable = Unreadable(f"sparse {kind} tensors")
    name = text(tensor.Name())
    type = TensorType(listed(tensor.ShapeAsNumpy()) + parts, dtype, quantization)
    try:
        require(type.rank <= MOST_AXES, f"it has {type.rank} axes, which is more than {MOST_AXES}")
        if unreadable is None and tensor.Sparsity() is not None:
            data = densified(data, type, tensor.Sparsity())
        elif unreadable is None and is_packed:
            data = unpacked(data, type.size)
    except ModelError as error:
        raise ModelError(f"tensor {quoted(name)}: {error}") from None
    limits.count("arena_bytes", data.size)
    signature = listed(tensor.ShapeSignatureAsNumpy())
    return TensorRecord(
        name,
        type,
        signature and signature + parts,
        data,
        unreadable,
        bool(parts),
        bool(tensor.IsVariable()),
        blocks,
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


def _make_names_unique(tensors: list[TensorRecord], first: Sequence[int]) -> None:
    for index in first:
        _at(tensors, index, "tensor")
    for index, name in enumerate(unique_names([each.name for each in tensors], first)):
        if name != tensors[index].name:
            tensors[index] = replace(tensors[index], name=name)


def _operator(entry: Any, names: Sequence[str]) -> OperatorRecord:
    name = _at(names, entry.OpcodeIndex(), "operator code")
    return OperatorRecord(
        name,
        listed(entry.InputsAsNumpy()),
        listed(entry.OutputsAsNumpy()),
        _CUSTOM_READERS.get(name, read_options)(entry),
        listed(entry.IntermediatesAsNumpy()),
        bytes(listed(entry.CustomOptionsAsNumpy())),
    )


def _node(entry: OperatorRecord, tensors: Sequence[TensorRecord]) -> Node:
    name, attributes = entry.name, dict(entry.options)
    inputs = [None if index == -1 else _at(tensors, index, "tensor") for index in entry.inputs]
    outputs = [_at(tensors, index, "tensor") for index in entry.outputs]
    if name in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"):  # these hold scales of the integer form
        inner = entry.intermediates
        attributes["intermediates"] = tuple(_at(tensors, index, "tensor").type for index in inner)
    narrow = [each for each in (*inputs, *outputs) if each and each.type.dtype in _NARROW]
    scaled = [
        checked(each.type.quantization, each.type.dtype, each.type.shape, each.name)
        for each in narrow  # nothing reads the scales of a bias, and converters leave odd ones
        if each.type.quantization is not None
    ]
    if scaled or (narrow and name in _NEED_SCALES):
        name = QUANTIZED + name
    takes, gives = (any(each and each.is_complex for each in side) for side in (inputs, outputs))
    if name == "CAST" and gives:
        name = f"{COMPLEX * takes}CAST to complex"
    elif takes or gives:
        name = COMPLEX + name
    for each in list(inputs):
        if each and each.blocks:
            scales, size = _at(tensors, each.blocks[0], "tensor"), each.blocks[1]
            fits = scales.type.size * size == each.type.size
            require(fits, f"tensor {quoted(each.name)} does not have one scale for each block")
            name, inputs = BLOCKWISE + name.removeprefix(QUANTIZED), [scales, *inputs]
    return Node(
        name,
        outputs[0].name if outputs else name,
        [each.name if each else "" for each in inputs],
        [each.name for each in outputs],
        attributes,
        declared=[each.type for each in outputs],
        custom_options=entry.custom_options,
    )
