"""Reads an ONNX file once. Nothing refers to its protobuf afterwards, so that memory is freed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from sartor.frontends.importer.file_model import FileModel
from sartor.frontends.importer.nodes import OPAQUE, Body, Node, Subgraph, Unreadable, Weights
from sartor.frontends.onnx.local_functions import inlined
from sartor.frontends.onnx.messages import proto
from sartor.frontends.onnx.narrow import element_type
from sartor.frontends.onnx.scopes import with_subgraphs
from sartor.frontends.onnx.sparse import read_sparse_tensor
from sartor.frontends.onnx.table import operator
from sartor.frontends.onnx.tensors import read_tensor, text, type_name
from sartor.ir import TensorInfo, TensorType
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7
_USUAL_OPSET = 24  # every release of onnx that Sartor takes knows this one
_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "precision", "stash_type", "to"}
_DAMAGED = "the ONNX file is truncated or damaged"


def parse_onnx(data: bytes, folder: Path | None) -> FileModel:
    """`folder` is where external data may lie."""
    model = inlined(_decode(data))
    versions = {_domain(each.domain): each.version for each in model.opset_import}
    require(versions, f"{_DAMAGED}: it names no operator set")
    graph = model.graph
    # A model of `ai.onnx.ml` operators alone may name opset 1, which then means nothing.
    if not graph.node or any(not _domain(node.domain) for node in graph.node):
        _check_opset(versions.get("", OLDEST_OPSET))

    inputs, body = _body(graph, versions, folder)
    sequences = [text(each.name) for each in graph.output if _is_sequence_of_tensors(each.type)]
    refused = dict.fromkeys(sequences, Unreadable("a sequence that leaves the model"))
    body = replace(body, unreadable={**refused, **body.unreadable})
    return FileModel(
        tuple(map(_info, inputs)),
        tuple(map(_info, graph.output)),
        body,
        operator,
        shapeless={
            text(each.name)
            for each in inputs
            if each.type.HasField("tensor_type") and not each.type.tensor_type.HasField("shape")
        },
    )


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
    graph: proto.GraphProto, versions: Mapping[str, int], folder: Path | None
) -> tuple[list[proto.ValueInfoProto], Body]:
    """With the inputs that have no stored value."""
    limits.check("layers", len(graph.node), "the model has {} or more operators")
    stored = {text(each.name): read_tensor(each, folder) for each in graph.initializer}
    stored |= {text(s.values.name): read_sparse_tensor(s, folder) for s in graph.sparse_initializer}
    weights = {name: each for name, each in stored.items() if isinstance(each, Weights)}
    unreadable = {name: each for name, each in stored.items() if isinstance(each, Unreadable)}
    inputs = [each for each in graph.input if text(each.name) not in stored]
    for each in inputs:
        if element_type(kind := _kind(each.type)) == OPAQUE:
            unreadable[text(each.name)] = Unreadable(f"{kind} tensors")
    return inputs, Body([_node(each, versions, folder) for each in graph.node], weights, unreadable)


def _subgraph(
    graph: proto.GraphProto, versions: Mapping[str, int], folder: Path | None
) -> Subgraph:
    """Its inputs take the types of what they are given, so they need not declare any."""
    described, body = _body(graph, versions, folder)
    inputs = [text(each.name) for each in described]
    unreadable = {name: each for name, each in body.unreadable.items() if name not in inputs}
    outputs = [text(each.name) for each in graph.output]
    declared = {
        text(each.name): TensorType(tuple(max(d.dim_value, 0) for d in tensor.shape.dim), dtype)
        for each in (*described, *graph.output)
        if (tensor := each.type.tensor_type).HasField("shape")
        and (dtype := element_type(_kind(each.type))) != OPAQUE
    }
    return Subgraph(replace(body, unreadable=unreadable), inputs, outputs, declared=declared)


def _decode(data: bytes) -> proto.ModelProto:
    # Writers put the version of the format first, and that is all there is to know the file by.
    refusal = _DAMAGED if data[0] == 8 else "it is not a TFLite or ONNX model"
    model = proto.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ModelError(refusal) from None
    require(model.HasField("graph"), f"{refusal}: it holds no graph")
    return model


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _kind(type: proto.TypeProto) -> str:
    """The name of a tensor's element type, or of what it is in place of a tensor."""
    if type.HasField("tensor_type"):
        return type_name(type.tensor_type.elem_type)
    return (type.WhichOneof("value") or "undefined").removesuffix("_type")


def _is_sequence_of_tensors(type: proto.TypeProto) -> bool:
    return _kind(type) == "sequence" and _kind(type.sequence_type.elem_type) != "map"


def _info(value: proto.ValueInfoProto) -> TensorInfo:
    require(value.name, f"{_DAMAGED}: an input or output has no name")
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else text(each.dim_param) or None
        for each in value.type.tensor_type.shape.dim
    )
    return TensorInfo(text(value.name), shape, element_type(_kind(value.type)))


def _node(node: proto.NodeProto, versions: Mapping[str, int], folder: Path | None) -> Node:
    domain, kind = _domain(node.domain), text(node.op_type)
    require(kind, f"{_DAMAGED}: a node has no operator")
    require(domain or "" in versions, f"{_DAMAGED}: it does not name ONNX's own operator set")
    outputs = tuple(map(text, node.output))
    read = Node(
        f"{domain}.{kind}" if domain else kind,
        text(node.name) or next(filter(None, outputs), kind),
        tuple(map(text, node.input)),
        outputs,
        {text(each.name): _attribute(each, folder) for each in node.attribute},
        versions.get(domain, 0),
    )
    graphs = [each for each in node.attribute if each.type == proto.AttributeProto.GRAPH]
    subgraphs = {text(each.name): _subgraph(each.g, versions, folder) for each in graphs}
    return with_subgraphs(read, subgraphs) if subgraphs else read


def _attribute(attribute: proto.AttributeProto, folder: Path | None) -> Any:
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
            return read_tensor(attribute.t, folder)
        case proto.AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(attribute.sparse_tensor, folder)
    kind = proto.AttributeProto.AttributeType.Name(attribute.type).lower()
    return Unreadable(f"an attribute of type {kind}")
