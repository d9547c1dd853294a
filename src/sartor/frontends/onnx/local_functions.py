"""A model's own functions, which are put in the places of their calls before it is read."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx
from onnx import inliner

from sartor.ops.base import require
from sartor.support.errors import ModelError

_MOST_NODES = 2**22


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _nested(graph.node)


def _callees(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, str, str]]:
    return [(node.domain, node.op_type, node.overload) for node in _nested(nodes)]


def _check_size(model: onnx.ModelProto) -> None:
    """The inliner would crash on recursion, and calls within calls multiply."""
    calls = {(f.domain, f.name, f.overload): _callees(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for each in graphlib.TopologicalSorter(calls).static_order():
            sizes[each] = 1 + sum(sizes[callee] for callee in calls.get(each, ()))
    except graphlib.CycleError as error:
        raise ModelError(f"function {error.args[1][0][1]!r} calls itself") from None
    total = sum(sizes.get(each, 1) for each in _callees(model.graph.node))
    require(total <= _MOST_NODES, f"its functions come to more than {_MOST_NODES} nodes")


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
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
        for node in _nested(owner.node):
            given = {each.name for each in node.attribute}
            stated = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(each for each in stated if each.name not in given)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its functions do not fit their calls: {error}") from None
