"""Inlines the functions that a model defines itself, before its graph is read."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator

from sartor.frontends.importer.support_check import check_nesting
from sartor.frontends.onnx.messages import proto
from sartor.frontends.onnx.tensors import text
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import ModelError, UnsupportedError

_MOST_BYTES = 2**31


def _all_nodes(nodes: Iterable[proto.NodeProto]) -> Iterator[proto.NodeProto]:
    """Yields the nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _all_nodes(graph.node)


def _key(domain: str, name: str, overload: str) -> str:
    """Returns the identifier by which ONNX's inliner knows a function."""
    parts = ("" if domain == "ai.onnx" else domain, name, *filter(None, [overload]))
    return "::".join(map(text, parts))


def _callees(nodes: Iterable[proto.NodeProto]) -> list[str]:
    return [_key(node.domain, node.op_type, node.overload) for node in _all_nodes(nodes)]


def _check_size(model: proto.ModelProto) -> None:
    """Checks that inlining will end, and that its result will be within the limits.

    ONNX's inliner would crash on recursion or deep nesting, and nested calls can grow
    exponentially.
    """
    functions = {_key(f.domain, f.name, f.overload): f for f in model.functions}
    require(len(functions) == len(model.functions), "two of its functions have the same name")
    owners = {"": model.graph, **functions}
    calls = {key: _callees(owner.node) for key, owner in owners.items()}
    try:
        order = [key for key in graphlib.TopologicalSorter(calls).static_order() if key in owners]
    except graphlib.CycleError as error:
        raise ModelError(f"function {functions[error.args[1][0]].name!r} calls itself") from None
    depths, counts, sizes = (dict[str, int]() for _ in range(3))
    for key in order:
        called = [each for each in calls[key] if each in functions]
        depths[key] = max((1 + depths[each] for each in called), default=0)
        counts[key] = len(calls[key]) + sum(counts[each] for each in called)
        sizes[key] = sum(n.ByteSize() for n in owners[key].node) + sum(
            sizes[each] for each in called
        )
        check_nesting(depths[key])
        limits.check("layers", counts[key], "its functions come to {} or more operators")
        require(sizes[key] < _MOST_BYTES, "its functions come to more than a protobuf can hold")
        limits.check("arena_bytes", sizes[key], "its functions come to {} or more bytes")
    given = [each for function in model.functions for each in function.attribute_proto]
    for owner in owners.values():
        for node in _all_nodes(owner.node):
            if _key(node.domain, node.op_type, node.overload) in functions:
                given += node.attribute
    # A graph that is passed as an attribute could call the function that receives it, or double
    # in size with each call.
    for node in _all_nodes(
        n for each in given for graph in (each.g, *each.graphs) for n in graph.node
    ):
        is_call = _key(node.domain, node.op_type, node.overload) in functions
        if is_call or any(each.ref_attr_name for each in node.attribute):
            raise UnsupportedError(
                "the model has a function that takes a graph as an attribute, "
                "and that graph has a call or a reference in it"
            )
    largest = max((each.ByteSize() for each in given), default=0)
    references = counts[""] * max((_references(each) for each in model.functions), default=0)
    limits.check("arena_bytes", largest * references, "its functions may come to {} bytes")


def _references(function: proto.FunctionProto) -> int:
    """Returns the most attributes that any node of the function copies from the call."""
    nodes = _all_nodes(function.node)
    return max((sum(bool(a.ref_attr_name) for a in node.attribute) for node in nodes), default=0)


def inlined(model: proto.ModelProto) -> proto.ModelProto:
    """Returns the model with each call of a local function replaced by that function's body."""
    if not model.functions:
        return model
    from onnx import checker, inliner  # which are slow to import

    _check_size(model)
    # ONNX demands that an operator means the same in a function's operator set as in the model's.
    versions = {each.domain: each.version for each in model.opset_import}
    for function in model.functions:
        for each in function.opset_import:
            if each.domain not in versions:
                model.opset_import.append(each)
            each.version = versions.setdefault(each.domain, each.version)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for owner in (model.graph, *model.functions):
        for node in _all_nodes(owner.node):
            given = {each.name for each in node.attribute}
            stated = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(each for each in stated if each.name not in given)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise ModelError(f"its functions do not fit their calls: {error}") from None
