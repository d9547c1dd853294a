"""Turns the graphs of an ONNX protobuf message into the importer's nodes and weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sartor.frontends.importer.nodes import OPAQUE, Body, Node, Subgraph, Unreadable, Weights
from sartor.frontends.onnx.messages import proto
from sartor.frontends.onnx.narrow_types import element_type
from sartor.frontends.onnx.scopes import with_subgraphs
from sartor.frontends.onnx.sparse import read_sparse_tensor
from sartor.frontends.onnx.tensors import TensorFiles, read_tensor, text, type_name
from sartor.ir import TensorType
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import UnsupportedError

OLDEST_OPSET = 7
# Every release of onnx that Sartor works with knows this opset, so `onnx` is not asked about it.
_USUAL_OPSET = 24
# These attributes hold the number of an element type. Converters get the type's name.
_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "precision", "stash_type", "to"}
DAMAGED = "the ONNX file is truncated or damaged"


def read_graph(
    model: proto.ModelProto, files: TensorFiles
) -> tuple[list[proto.ValueInfoProto], Body]:
    """Checks the model's opset, and returns the inputs and the body of its main graph.

    An input that has an initializer counts as a constant, and is not returned.
    """
    versions = {_domain(each.domain): each.version for each in model.opset_import}
    require(versions, f"{DAMAGED}: it names no operator set")
    graph = model.graph
    # A model of `ai.onnx.ml` operators alone may name opset 1, which then means nothing.
    if not graph.node or any(not _domain(node.domain) for node in graph.node):
        _check_opset(versions.get("", OLDEST_OPSET))
    return _body(graph, versions, files)


def _check_opset(version: int) -> None:
    if OLDEST_OPSET <= version <= _USUAL_OPSET:
        return
    if version < OLDEST_OPSET:
        raise UnsupportedError(
            f"the model has ONNX opset {version}; Sartor reads {OLDEST_OPSET} and later. Export it "
            "with a later opset, or convert it: "
            "`onnx.save(onnx.version_converter.convert_version(onnx.load(OLD), 13), NEW)`"
        )
    from onnx import defs  # which is slow to import

    newest = defs.onnx_opset_version()
    if version > newest:
        raise UnsupportedError(
            f"the model has ONNX opset {version}; Sartor reads {OLDEST_OPSET} to {newest}"
        )


def _body(
    graph: proto.GraphProto, versions: Mapping[str, int], files: TensorFiles
) -> tuple[list[proto.ValueInfoProto], Body]:
    """Reads a graph, and returns the inputs that have no initializer along with its body."""
    limits.check("layers", len(graph.node), "the model has {} or more operators")
    initializers = {text(each.name): read_tensor(each, files) for each in graph.initializer}
    initializers |= {
        text(s.values.name): read_sparse_tensor(s, files) for s in graph.sparse_initializer
    }
    weights = {name: each for name, each in initializers.items() if isinstance(each, Weights)}
    unreadable = {name: each for name, each in initializers.items() if isinstance(each, Unreadable)}
    inputs = [each for each in graph.input if text(each.name) not in initializers]
    for each in inputs:
        if element_type(kind := value_type_name(each.type)) == OPAQUE:
            unreadable[text(each.name)] = Unreadable(f"{kind} tensors")
    return inputs, Body([_node(each, versions, files) for each in graph.node], weights, unreadable)


def _subgraph(graph: proto.GraphProto, versions: Mapping[str, int], files: TensorFiles) -> Subgraph:
    """Reads a graph attribute. Its inputs need no declared types: they take their arguments'."""
    described, body = _body(graph, versions, files)
    inputs = [text(each.name) for each in described]
    unreadable = {name: each for name, each in body.unreadable.items() if name not in inputs}
    outputs = [text(each.name) for each in graph.output]
    declared = {
        text(each.name): TensorType(tuple(max(d.dim_value, 0) for d in tensor.shape.dim), dtype)
        for each in (*described, *graph.output)
        if (tensor := each.type.tensor_type).HasField("shape")
        and (dtype := element_type(value_type_name(each.type))) != OPAQUE
    }
    return Subgraph(replace(body, unreadable=unreadable), inputs, outputs, declared=declared)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def value_type_name(type: proto.TypeProto) -> str:
    """Names a tensor's element type, or the kind of a value that is no tensor ("sequence")."""
    if type.HasField("tensor_type"):
        return type_name(type.tensor_type.elem_type)
    return (type.WhichOneof("value") or "undefined").removesuffix("_type")


def _node(node: proto.NodeProto, versions: Mapping[str, int], files: TensorFiles) -> Node:
    domain, kind = _domain(node.domain), text(node.op_type)
    require(kind, f"{DAMAGED}: a node has no operator")
    require(domain or "" in versions, f"{DAMAGED}: it does not name ONNX's own operator set")
    outputs = tuple(map(text, node.output))
    read = Node(
        f"{domain}.{kind}" if domain else kind,
        text(node.name) or next(filter(None, outputs), kind),
        tuple(map(text, node.input)),
        outputs,
        {text(each.name): _attribute(each, files) for each in node.attribute},
        versions.get(domain, 0),
    )
    graphs = [each for each in node.attribute if each.type == proto.AttributeProto.GRAPH]
    subgraphs = {text(each.name): _subgraph(each.g, versions, files) for each in graphs}
    return with_subgraphs(read, subgraphs) if subgraphs else read


def _attribute(attribute: proto.AttributeProto, files: TensorFiles) -> Any:
    """Returns an attribute as a Python value. A graph is `Unreadable` until `_node` reads it."""
    match attribute.type:
        case proto.AttributeProto.INT:
            return type_name(attribute.i) if attribute.name in _TYPE_ATTRIBUTES else attribute.i
        case proto.AttributeProto.INTS:
            return tuple(attribute.ints)
        case proto.AttributeProto.FLOAT:
            return attribute.f
        case proto.AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case proto.AttributeProto.STRING:
            return text(attribute.s)
        case proto.AttributeProto.STRINGS:
            return tuple(map(text, attribute.strings))
        case proto.AttributeProto.TENSOR:
            return read_tensor(attribute.t, files)
        case proto.AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(attribute.sparse_tensor, files)
    kind = proto.AttributeProto.AttributeType.Name(attribute.type).lower()
    return Unreadable(f"an attribute of type {kind}")
