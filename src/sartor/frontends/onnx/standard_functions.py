"""Converts the operators that ONNX defines as functions, by expanding them into their bodies.

This covers every such operator that has no converter of its own in `operators`. The bodies come
from the installed `onnx` package. Some depend on the inputs' types, so a body is fetched only when
its node is converted.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, inliner, numpy_helper

from sartor.frontends.importer.converters import ConverterRegistry
from sartor.frontends.importer.nodes import Inline, Node, Subgraph, Weights
from sartor.frontends.importer.support_check import SupportCheck, check_extent, needed_nodes
from sartor.frontends.onnx.graph_reader import read_graph
from sartor.frontends.onnx.registry import WideningConverter, schema_of
from sartor.frontends.onnx.tensors import TYPE_CODES, TensorFiles
from sartor.ir import SymDim, Value
from sartor.ops.base import require
from sartor.support.errors import ModelError, UnsupportedError

_DOMAINS = ("", "ai.onnx.preview")
_OWN_DOMAIN = "sartor"
_ON_SEQUENCES = {"SequenceMap"}


def _attribute(name: str, value: Any, schema: onnx.defs.OpSchema) -> onnx.AttributeProto:
    """Turns an attribute back into the protobuf message that the file had."""
    require(name in schema.attributes, f"it has no attribute {name!r} in this opset")
    kind: Any = schema.attributes[name].type
    if isinstance(value, Weights):
        value = numpy_helper.from_array(value.constant.array())
    elif not isinstance(value, int | float | str | tuple):
        raise UnsupportedError(f"it has attribute {name!r}")
    elif kind == onnx.defs.OpSchema.AttrType.INT:
        value = TYPE_CODES.get(str(value), value)
    require(
        isinstance(value, tuple) == kind.name.endswith("S"),
        f"attribute {name!r} has the wrong type",
    )
    try:
        return helper.make_attribute(name, value, attr_type=kind.value)
    except (TypeError, ValueError):
        raise ModelError(f"attribute {name!r} has the wrong type") from None


def _call(node: Node, schema: onnx.defs.OpSchema) -> onnx.NodeProto:
    """Rebuilds the node as a protobuf message, with all default attributes filled in.

    Its tensors get generic names, so that equal nodes in different layers share one cached body.
    """
    call = helper.make_node(
        schema.name,
        [name and f"input {number}" for number, name in enumerate(node.inputs)],
        [name and f"output {number}" for number, name in enumerate(node.outputs)],
        domain=schema.domain,
    )
    call.attribute.extend(_attribute(*each, schema) for each in node.attributes.items())
    for name, each in schema.attributes.items():
        if name not in node.attributes:
            require(not each.required, f"attribute {name!r} is missing")
            call.attribute.extend([each.default_value] if each.default_value.type else [])
    return call


def _definition(schema: Any, version: int, call: bytes, types: tuple[bytes, ...]) -> bytes:
    """Returns the newest body of the function that this opset can express, as serialized bytes."""
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    if not versions:
        raise UnsupportedError(f"ONNX gives it no body in opset {version}")
    chosen = max((each for each in versions if each <= version), default=min(versions))
    if not dependent:
        return bytes(schema.get_function_with_opset_version(chosen))
    try:
        return bytes(schema.get_context_dependent_function_with_opset_version(chosen, call, types))
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"ONNX gives it no body for these inputs: {error}") from None


@functools.lru_cache(256)
def _body_as_subgraph(call: bytes, definition: bytes, converters: ConverterRegistry) -> Subgraph:
    """Has ONNX's inliner bind the body to the call, and reads the result as a subgraph."""
    node, function = onnx.NodeProto.FromString(call), onnx.FunctionProto.FromString(definition)
    node.domain = function.domain = _OWN_DOMAIN
    inputs = [name for name in node.input if name]
    graph = helper.make_graph(
        [node],
        function.name,
        [helper.make_empty_tensor_value_info(name) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    if not any(each.domain == "" for each in function.opset_import):
        function.opset_import.add(version=onnx.defs.onnx_opset_version())
    imports = [*function.opset_import, helper.make_opsetid(_OWN_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=imports, functions=[function])
    _, body = read_graph(inliner.inline_local_functions(model), TensorFiles())
    check_extent(body)
    unreadable = {name: each for name, each in body.unreadable.items() if name not in inputs}
    body = replace(body, nodes=[replace(n, name="") for n in body.nodes], unreadable=unreadable)
    support = SupportCheck(converters)
    for each in needed_nodes(body.nodes, list(node.output)):
        for what, _ in support.refusals(each, body):
            raise UnsupportedError(f"its body needs {what}")
    return Subgraph(body, inputs, list(node.output))


def _type_message(value: Value | None, shown: Callable[[int], int | None]) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(value.type.dtype)
    return helper.make_tensor_type_proto(code, [*map(shown, value.shape)])


def _expand(converters: ConverterRegistry, *inputs: Value | None, node: Node) -> Inline:
    """The converter for every standard function, which replaces the node with the body."""
    schema = schema_of(node)
    assert schema is not None
    fits = schema.min_input <= len(inputs) <= schema.max_input and all(inputs[: schema.min_input])
    require(fits, f"it takes {schema.min_input} to {schema.max_input} input(s)")
    require(len(node.outputs) <= schema.max_output, f"it has {schema.max_output} output(s) at most")
    call = _call(node, schema).SerializeToString()
    given = (*inputs, *[None] * (len(node.inputs) - len(inputs)))

    def definition_for(shown: Callable[[int], int | None]) -> bytes:
        types = tuple(_type_message(each, shown).SerializeToString() for each in given)
        return _definition(schema, node.version, call, types)

    # Most bodies serve any sizes. The others pin those that are symbolic.
    definition = definition_for(lambda size: None if isinstance(size, SymDim) else size)
    if not (definition := definition or definition_for(int)):
        raise UnsupportedError("ONNX gives it no body for these inputs")
    return Inline(
        _body_as_subgraph(call, definition, converters), [each for each in inputs if each]
    )


def expanding_converters(
    taken: Collection[str], converters: ConverterRegistry
) -> ConverterRegistry:
    """Returns a converter for each of ONNX's functions whose name is not in `taken`.

    `converters` are those for the nodes in the bodies, which may themselves be functions.
    """
    registry = ConverterRegistry(WideningConverter)
    expand = functools.partial(_expand, converters)
    skipped = {*taken, *_ON_SEQUENCES}
    for schema in onnx.defs.get_all_schemas_with_history():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if is_function and schema.domain in _DOMAINS and name not in skipped:
            registry(name, schema.since_version, list(schema.attributes))(expand)
    return registry
