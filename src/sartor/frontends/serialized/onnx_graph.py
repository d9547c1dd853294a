"""A model from ONNX, stored with ONNX's operators and attributes. Nothing here imports `onnx`."""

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
from sartor.frontends.serialized.container import Arrays, Pieces, Shelf, dtype_name, named_dtype
from sartor.frontends.serialized.fields import Fields, damaged, filled, misplaced, of_kind
from sartor.ir import DType, TensorInfo, TensorType


def pieces(model: FileModel, about: Mapping[str, Any]) -> Pieces:
    def info(each: TensorInfo, has_shape: bool = True) -> dict[str, Any]:
        dtype = None if each.dtype == OPAQUE else dtype_name(each.dtype)
        shape = {"shape": each.shape} if has_shape else {}
        return {"name": each.name, **filled({"dtype": dtype}), **shape}

    shelf = Shelf()
    graph = {
        "kind": "onnx",
        "about": filled(about),
        "inputs": [info(each, each.name not in model.shapeless) for each in model.inputs],
        "outputs": [info(each) for each in model.outputs],
    }
    return shelf.pieces(filled(graph | _write_body(model.body, shelf)))


def _write_body(body: Body, shelf: Shelf) -> dict[str, Any]:
    return {
        "nodes": [_write_node(each, shelf) for each in body.nodes],
        "initializers": {name: _written(shelf, each) for name, each in body.weights.items()},
        "omitted": {name: each.what for name, each in body.unreadable.items()},
    }


def _write_node(node: Node, shelf: Shelf) -> dict[str, Any]:
    """What its subgraphs read from outside is not among its inputs, as in ONNX."""
    graphs = {key: each for key, each in node.attributes.items() if isinstance(each, Subgraph)}
    captured = max((each.captured for each in graphs.values()), default=0)
    others = {key: each for key, each in node.attributes.items() if key not in graphs}
    fields = {
        "operator": node.operator,
        "opset": node.version,
        "name": node.name,
        "inputs": node.inputs[: len(node.inputs) - captured],
        "outputs": node.outputs,
        "attributes": {k: values.written(x, partial(_written, shelf)) for k, x in others.items()},
        "graphs": {key: _write_subgraph(each, shelf) for key, each in graphs.items()},
    }
    return filled(fields)


def _write_subgraph(graph: Subgraph, shelf: Shelf) -> dict[str, Any]:
    declared = {
        name: {"dtype": dtype_name(each.dtype), "shape": each.shape}
        for name, each in graph.declared.items()
    }
    inputs = graph.inputs[: len(graph.inputs) - graph.captured]
    ends = {"inputs": inputs, "outputs": graph.outputs, "declared": declared}
    return filled(ends | _write_body(graph.body, shelf))


def _written(shelf: Shelf, value: object) -> Any:
    if isinstance(value, Weights):
        return {"array": shelf.put(value.constant.array()), "dtype": dtype_name(value.type.dtype)}
    return {"omitted": value.what} if isinstance(value, Unreadable) else None


def read(graph: Fields, arrays: Arrays) -> FileModel:
    with graph:
        graph.optional("about", dict)
        inputs, outputs = graph.each("inputs", dict), graph.each("outputs", dict)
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
        shape: tuple[Any, ...] = fields.each("shape", object)
    _check_sizes([size for size in shape if not isinstance(size, str | None)])
    if not name:
        raise damaged("an input or output has no name")
    return TensorInfo(name, shape, OPAQUE if dtype is None else _dtype(dtype))


def _check_sizes(sizes: Sequence[Any]) -> None:
    for size in sizes:
        if not 0 <= of_kind(size, int, "a size") < 2**63:
            raise misplaced(size, "a size")


def _dtype(name: str) -> DType:
    return named_dtype(name, may_be_narrow=True)


def _read_body(fields: Fields, arrays: Arrays, depth: int) -> Body:
    check_nesting(depth)
    return Body(
        [_read_node(each, arrays, depth) for each in fields.each("nodes", dict)],
        {name: _read_tensor(x, arrays) for name, x in fields.named("initializers", dict).items()},
        {name: Unreadable(what) for name, what in fields.named("omitted", str).items()},
    )


def _read_node(value: object, arrays: Arrays, depth: int) -> Node:
    with Fields(value, "a node") as fields:
        attributes = fields.named("attributes", object)
        node = Node(
            fields.take("operator", str),
            fields.take("name", str),
            fields.each("inputs", str),
            fields.each("outputs", str),
            {key: _read_attribute(each, arrays) for key, each in attributes.items()},
            fields.take("opset", int),
        )
        graphs = fields.named("graphs", dict)
    if not node.operator or node.operator[0] == " " or not 0 <= node.version < 2**31:
        raise damaged(f"there is no operator {node.operator!r} in opset {node.version}")
    subgraphs = {key: _read_subgraph(each, arrays, depth + 1) for key, each in graphs.items()}
    return with_subgraphs(node, subgraphs) if subgraphs else node


def _read_subgraph(value: object, arrays: Arrays, depth: int) -> Subgraph:
    with Fields(value, "a subgraph") as fields:
        inputs, outputs = fields.each("inputs", str), fields.each("outputs", str)
        declared = {name: _read_type(x) for name, x in fields.named("declared", dict).items()}
        return Subgraph(_read_body(fields, arrays, depth), inputs, outputs, declared=declared)


def _read_type(value: object) -> TensorType:
    with Fields(value, "a type") as fields:
        _check_sizes(shape := fields.each("shape", int))
        return TensorType(shape, _dtype(fields.take("dtype", str)))


def _read_tensor(value: object, arrays: Arrays) -> Weights:
    with Fields(value, "a tensor") as fields:
        return Weights.of(arrays.get(fields.take("array", str), _dtype(fields.take("dtype", str))))


def _read_attribute(value: object, arrays: Arrays) -> Any:
    match value:
        case {"omitted": str(what)}:
            return Unreadable(what)
        case {"array": _}:
            return _read_tensor(value, arrays)
    attribute = values.read_flat(value)
    kinds = set(map(type, attribute if isinstance(attribute, tuple) else [attribute]))
    if len(kinds) > 1 or not kinds <= {int, float, str}:
        raise misplaced(value, "an attribute")
    return attribute
