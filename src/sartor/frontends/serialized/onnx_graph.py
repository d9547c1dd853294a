"""Writes and reads the graph of a `.sartor` file that was converted from ONNX.

The graph has ONNX's operators and attributes. Nothing here imports the slow `onnx` package.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sartor.frontends.importer.file_model import FileModel
from sartor.frontends.importer.nodes import OPAQUE, Body, Node, Subgraph, Unreadable, Weights
from sartor.frontends.importer.support_check import check_nesting
from sartor.frontends.onnx.converters import CONVERTERS
from sartor.frontends.onnx.scopes import with_subgraphs
from sartor.frontends.serialized import values
from sartor.frontends.serialized.container import (
    ArrayReader,
    ArrayWriter,
    Pieces,
    dtype_name,
    named_dtype,
)
from sartor.frontends.serialized.fields import Fields, damaged, of_kind, unexpected, without_empty
from sartor.ir import DType, TensorInfo, TensorType


def pieces(model: FileModel, about: Mapping[str, Any]) -> Pieces:
    """Returns the `.sartor` file. `about` holds descriptions that loading does not use."""

    def info(each: TensorInfo, has_shape: bool = True) -> dict[str, Any]:
        dtype = None if each.dtype == OPAQUE else dtype_name(each.dtype)
        shape = {"shape": each.shape} if has_shape else {}
        return {"name": each.name, **without_empty({"dtype": dtype}), **shape}

    writer = ArrayWriter()
    graph = {
        "kind": "onnx",
        "about": without_empty(about),
        "inputs": [info(each, each.name not in model.shapeless) for each in model.inputs],
        "outputs": [info(each) for each in model.outputs],
    }
    return writer.pieces(without_empty(graph | _write_body(model.body, writer)))


def _write_body(body: Body, writer: ArrayWriter) -> dict[str, Any]:
    return {
        "nodes": [_write_node(each, writer) for each in body.nodes],
        "initializers": {name: _write_special(writer, each) for name, each in body.weights.items()},
        "omitted": {name: each.what for name, each in body.unreadable.items()},
    }


def _write_node(node: Node, writer: ArrayWriter) -> dict[str, Any]:
    """As in ONNX, the outer tensors that its subgraphs read are not among its saved inputs."""
    graphs = {key: each for key, each in node.attributes.items() if isinstance(each, Subgraph)}
    captured = max((each.captured for each in graphs.values()), default=0)
    others = {key: each for key, each in node.attributes.items() if key not in graphs}
    fields = {
        "operator": node.operator,
        "opset": node.version,
        "name": node.name,
        "inputs": node.inputs[: len(node.inputs) - captured],
        "outputs": node.outputs,
        "attributes": {
            k: values.to_json(x, partial(_write_special, writer)) for k, x in others.items()
        },
        "graphs": {key: _write_subgraph(each, writer) for key, each in graphs.items()},
    }
    return without_empty(fields)


def _write_subgraph(graph: Subgraph, writer: ArrayWriter) -> dict[str, Any]:
    declared = {
        name: {"dtype": dtype_name(each.dtype), "shape": each.shape}
        for name, each in graph.declared.items()
    }
    inputs = graph.inputs[: len(graph.inputs) - graph.captured]
    ends = {"inputs": inputs, "outputs": graph.outputs, "declared": declared}
    return without_empty(ends | _write_body(graph.body, writer))


def _write_special(writer: ArrayWriter, value: object) -> Any:
    """Returns the JSON for a tensor or an omitted value, and None for a plain value."""
    if isinstance(value, Weights):
        return {"array": writer.add(value.constant.array()), "dtype": dtype_name(value.type.dtype)}
    return {"omitted": value.what} if isinstance(value, Unreadable) else None


def read(graph: Fields, arrays: ArrayReader) -> FileModel:
    with graph:
        graph.optional("about", dict)
        inputs, outputs = graph.list_of("inputs", dict), graph.list_of("outputs", dict)
        body = _read_body(graph, arrays, 0)
    infos = tuple(map(_read_info, inputs))
    for info in infos:
        if info.dtype == OPAQUE and info.name not in body.unreadable:
            raise damaged(f"input {info.name!r} lacks 'dtype'")
    shapeless = {each["name"] for each in inputs if "shape" not in each}
    return FileModel(infos, tuple(map(_read_info, outputs)), body, CONVERTERS, shapeless=shapeless)


def _read_info(value: object) -> TensorInfo:
    with Fields(value, "an input or output") as fields:
        name, dtype = fields.take("name", str), fields.optional("dtype", str)
        shape: tuple[Any, ...] = fields.list_of("shape", object)
    _check_sizes([size for size in shape if not isinstance(size, str | None)])
    if not name:
        raise damaged("an input or output has no name")
    return TensorInfo(name, shape, OPAQUE if dtype is None else _dtype(dtype))


def _check_sizes(sizes: Sequence[Any]) -> None:
    for size in sizes:
        if not 0 <= of_kind(size, int, "a size") < 2**63:
            raise unexpected(size, "a size")


def _dtype(name: str) -> DType:
    return named_dtype(name, may_be_narrow=True)


def _read_body(fields: Fields, arrays: ArrayReader, depth: int) -> Body:
    check_nesting(depth)
    return Body(
        [_read_node(each, arrays, depth) for each in fields.list_of("nodes", dict)],
        {name: _read_tensor(x, arrays) for name, x in fields.dict_of("initializers", dict).items()},
        {name: Unreadable(what) for name, what in fields.dict_of("omitted", str).items()},
    )


def _read_node(value: object, arrays: ArrayReader, depth: int) -> Node:
    with Fields(value, "a node") as fields:
        attributes = fields.dict_of("attributes", object)
        node = Node(
            fields.take("operator", str),
            fields.take("name", str),
            fields.list_of("inputs", str),
            fields.list_of("outputs", str),
            {key: _read_attribute(each, arrays) for key, each in attributes.items()},
            fields.take("opset", int),
        )
        graphs = fields.dict_of("graphs", dict)
    if not node.operator or node.operator[0] == " " or not 0 <= node.version < 2**31:
        raise damaged(f"there is no operator {node.operator!r} in opset {node.version}")
    subgraphs = {key: _read_subgraph(each, arrays, depth + 1) for key, each in graphs.items()}
    return with_subgraphs(node, subgraphs) if subgraphs else node


def _read_subgraph(value: object, arrays: ArrayReader, depth: int) -> Subgraph:
    with Fields(value, "a subgraph") as fields:
        inputs, outputs = fields.list_of("inputs", str), fields.list_of("outputs", str)
        declared = {name: _read_type(x) for name, x in fields.dict_of("declared", dict).items()}
        return Subgraph(_read_body(fields, arrays, depth), inputs, outputs, declared=declared)


def _read_type(value: object) -> TensorType:
    with Fields(value, "a type") as fields:
        _check_sizes(shape := fields.list_of("shape", int))
        return TensorType(shape, _dtype(fields.take("dtype", str)))


def _read_tensor(value: object, arrays: ArrayReader) -> Weights:
    with Fields(value, "a tensor") as fields:
        return Weights.of(arrays.get(fields.take("array", str), _dtype(fields.take("dtype", str))))


def _read_attribute(value: object, arrays: ArrayReader) -> Any:
    match value:
        case {"omitted": str(what)}:
            return Unreadable(what)
        case {"array": _}:
            return _read_tensor(value, arrays)
    attribute = values.flat_from_json(value)
    kinds = set(map(type, attribute if isinstance(attribute, tuple) else [attribute]))
    if len(kinds) > 1 or not kinds <= {int, float, str}:
        raise unexpected(value, "an attribute")
    return attribute
