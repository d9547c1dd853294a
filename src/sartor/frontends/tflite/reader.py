"""Reads a TFLite flatbuffer once, and checks every index and size that it holds."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tflite

from sartor.frontends.importer.file_model import FileModel
from sartor.frontends.importer.names import text, unique_names
from sartor.frontends.importer.nodes import (
    OPAQUE,
    Body,
    Node,
    Subgraph,
    Unreadable,
    Weights,
    dtype_named,
)
from sartor.frontends.importer.support_check import check_extent, check_nesting
from sartor.frontends.tflite import forms
from sartor.frontends.tflite.external import ExternalBuffers, external_id
from sartor.frontends.tflite.options import (
    DETECTION,
    OPERATOR_NAMES,
    POOL_WITH_ARGMAX,
    POOLS_3D,
    TRANSPOSE_CONV_BIAS,
    TYPE_NAMES,
    UNPOOLING,
    custom_bytes,
    listed,
    read_custom_options,
    read_options,
    read_pooling_window,
    read_transposed_window,
)
from sartor.frontends.tflite.records import (
    DAMAGED,
    GraphRecord,
    OperatorRecord,
    TensorRecord,
    at,
    custom_name,
)
from sartor.frontends.tflite.state import without_writes
from sartor.frontends.tflite.storage import PACKED, densified, read_blocks, unpacked
from sartor.frontends.tflite.table import operator
from sartor.ir import Array, DType, Quantization, TensorType
from sartor.ir.types import MOST_AXES
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import InputError, ModelError, quoted

T = TypeVar("T")

_SCHEMA_VERSION = 3
# These can give a tensor of a packed type, since its values are some of those that they took.
_MOVE_PACKED = {
    "CONCATENATION",
    "EXPAND_DIMS",
    "GATHER",
    "RESHAPE",
    "SLICE",
    "SQUEEZE",
    "TRANSPOSE",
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


def parse_tflite(data: bytes, folder: Path | None, signature: str | None = None) -> FileModel:
    with opened(data, folder) as (model, graph):
        index = 0 if signature is None else signature_index(_signatures(model), signature)
        return assembled(graph, model.SubgraphsLength(), index)


@contextmanager
def opened(data: bytes, folder: Path | None) -> Iterator[tuple[Any, Callable[[int], GraphRecord]]]:
    """The schema's model, and a function that reads a subgraph. Use both inside the block only.

    `folder` is where external buffers are found, or None if the model came as bytes.
    """
    try:
        yield _read_model(data, folder)
    # These are what the schema's accessors raise for an offset that leads out of the file.
    except (struct.error, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError(f"{DAMAGED}: it refers to data beyond its {len(data)} bytes") from None


def _read_model(data: bytes, folder: Path | None) -> tuple[Any, Callable[[int], GraphRecord]]:
    model = tflite.Model.GetRootAs(data)
    version = model.Version()
    require(version == _SCHEMA_VERSION, f"{DAMAGED}: its schema version is {version}, not 3")
    require(model.SubgraphsLength() > 0, f"{DAMAGED}: it has no graph")
    return model, _Tables(model, data, folder).graph


class _Tables:
    """Reads the file's tables, in no more time and memory than its size accounts for."""

    def __init__(self, model: Any, data: bytes, folder: Path | None) -> None:
        self._model, self._allowance = model, _MOST_READINGS * len(data)
        self._external = ExternalBuffers(model, folder)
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
            partial(_tensor, buffers=self._buffers, external=self._external),
            partial(_operator, names=self._names),
        )
        record = GraphRecord(
            self._each(graph.Tensors, graph.TensorsLength(), tensor, _tensor_items),
            self._each(graph.Operators, graph.OperatorsLength(), operator, _operator_items),
            listed(graph.InputsAsNumpy()),
            listed(graph.OutputsAsNumpy()),
        )
        return _with_refusals(record, graph.Tensors)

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
        require(self._allowance >= 0, f"{DAMAGED}: its tables list far more than it holds")


def _with_refusals(graph: GraphRecord, table: Callable[[int], Any]) -> GraphRecord:
    """Marks the tensors whose place in the graph is what Sartor cannot represent."""
    tensors = list(graph.tensors)

    def refuse(index: int, what: str) -> None:
        tensors[index] = replace(tensors[index], unreadable=Unreadable(what))

    def packed_type(index: int) -> str | None:
        is_byte = index != -1 and at(tensors, index, "tensor").type.dtype.itemsize == 1
        return kind if is_byte and (kind := _type_name(table(index))) in PACKED else None

    for index in graph.inputs:
        if kind := packed_type(index):
            refuse(index, f"{kind} tensors")
        elif index != -1 and external_id(table(index)):
            refuse(index, "an external buffer of its own")
    for entry in graph.operators:
        for index in entry.outputs:
            if kind := packed_type(index):
                moves = entry.name in _MOVE_PACKED and kind in map(packed_type, entry.inputs[:1])
                if not moves:
                    refuse(index, f"{kind} tensors")
    return replace(graph, tensors=tensors)


def _tensor_items(tensor: TensorRecord) -> int:
    scales = tensor.type.quantization.scale if tensor.type.quantization else ()
    lists = (tensor.name, tensor.signature, scales, tensor.blocks.shape if tensor.blocks else ())
    return tensor.type.rank + sum(map(len, lists))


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
        index = at(range(model.BuffersLength()), entry.Buffer(), "buffer")
        found[name := text(entry.Name())] = _buffer(model.Buffers(index), data).tobytes()
        total += len(name) + len(found[name])
        require(total <= _MOST_READINGS * len(data), f"{DAMAGED}: its metadata is too large")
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
            at(range(self._count), index, "subgraph")
            self._begun.add(index)
            self._done[index] = self._subgraph(self._graph(index), depth)
        return self._done[index]

    def _subgraph(self, graph: GraphRecord, depth: int) -> Subgraph:
        inputs, outputs = graph.inputs, graph.outputs
        tensors = forms.without_idle_scales(graph.tensors, graph.operators)
        _make_names_unique(tensors, (*inputs, *outputs))
        nodes = [forms.node(each, tensors) for each in graph.operators]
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


def _type_name(tensor: Any) -> str:
    return TYPE_NAMES.get(code := tensor.Type(), f"type {code}")


def _contents(
    tensor: Any, buffers: Sequence[Array], external: ExternalBuffers
) -> Array | Unreadable:
    number = tensor.Buffer()
    data = at(buffers, number, "buffer") if number else np.empty(0, np.uint8)
    if not (id := external_id(tensor)):
        return data
    require(not data.size, "it has both a buffer and an external buffer")
    contents = external.contents(id)
    is_lacking = not isinstance(contents, Unreadable) and not contents.size
    require(not is_lacking or 0 in listed(tensor.ShapeAsNumpy()), "its external buffer is empty")
    return contents


def _tensor(tensor: Any, buffers: Sequence[Array], external: ExternalBuffers) -> TensorRecord:
    name, kind, parameters = text(tensor.Name()), _type_name(tensor), tensor.Quantization()
    dtype = dtype_named(PACKED[kind][1] if kind in PACKED else _COMPLEX_PARTS.get(kind, kind))
    parts = (2,) if kind in _COMPLEX_PARTS else ()
    has_details = parameters is not None and parameters.DetailsType()
    quantization = None if has_details else _quantization(parameters, dtype)
    type = TensorType(listed(tensor.ShapeAsNumpy()) + parts, dtype, quantization)
    try:
        require(type.rank <= MOST_AXES, f"it has {type.rank} axes, which is more than {MOST_AXES}")
        contents = _contents(tensor, buffers, external)
        unreadable = contents if isinstance(contents, Unreadable) else None
        data = np.empty(0, np.uint8) if isinstance(contents, Unreadable) else contents
        takes_blocks = has_details and data.size > 0 and dtype in forms.NARROW
        blocks = read_blocks(parameters) if takes_blocks else None
        if unreadable is None:
            if dtype == OPAQUE:
                unreadable = Unreadable(f"{kind} tensors")
            elif has_details and not blocks:
                unreadable = Unreadable(f"{kind} tensors with this kind of quantization")
            elif tensor.Sparsity() is not None and (kind in PACKED or parts):
                unreadable = Unreadable(f"sparse {kind} tensors")
            elif tensor.Sparsity() is not None:
                data = densified(data, type, tensor.Sparsity())
            elif kind in PACKED and data.size:
                data = unpacked(data, kind, type.size)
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


def _quantization(parameters: Any, dtype: DType) -> Quantization | None:
    """Converters give plain integers a table too: without scales, or with a scale of 0.

    A narrow tensor keeps such a scale until `forms.without_idle_scales` finds what it means.
    """
    scales = listed(parameters.ScaleAsNumpy()) if parameters and dtype.kind in "iu" else ()
    if not scales or not (any(scales) or dtype in forms.NARROW):
        return None
    zero_points = listed(parameters.ZeroPointAsNumpy()) or (0,)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = parameters.QuantizedDimension() if len(scales) > 1 else None
    return Quantization(scales, zero_points, axis)


def _make_names_unique(tensors: list[TensorRecord], first: Sequence[int]) -> None:
    for index in first:
        at(tensors, index, "tensor")
    for index, name in enumerate(unique_names([each.name for each in tensors], first)):
        if name != tensors[index].name:
            tensors[index] = replace(tensors[index], name=name)


def _operator(entry: Any, names: Sequence[str]) -> OperatorRecord:
    name = at(names, entry.OpcodeIndex(), "operator code")
    return OperatorRecord(
        name,
        listed(entry.InputsAsNumpy()),
        listed(entry.OutputsAsNumpy()),
        _CUSTOM_READERS.get(name, read_options)(entry),
        listed(entry.IntermediatesAsNumpy()),
        custom_bytes(entry),
    )
