"""The operators that ONNX defines as functions, and that Sartor has no shorter way to.

Some bodies depend on the inputs' types, so a body is fetched when its node is wired.
"""

import functools
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, inliner, numpy_helper

from sartor.frontends.importer.nodes import Inline, Node, Subgraph, Weights
from sartor.frontends.importer.support_check import SupportCheck, needed_nodes
from sartor.frontends.onnx.reader import parse_onnx
from sartor.frontends.onnx.table import operator, schema_of
from sartor.frontends.onnx.tensors import TYPE_CODES
from sartor.ir import Value
from sartor.ops.base import require
from sartor.support.errors import ModelError, UnsupportedError

_DOMAINS = ("", "ai.onnx.preview")
_OWN_DOMAIN = "sartor"
_ON_SEQUENCES = {"SequenceMap"}
THROUGH_BODIES: set[str] = set()


def _attribute(name: str, value: Any, schema: onnx.defs.OpSchema) -> onnx.AttributeProto:
    """As the file had it."""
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
    """With every default spelt out, and with names that the calls in other layers have too."""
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
    """The newest body that this version of the operator set can express."""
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
def _expanded(call: bytes, definition: bytes) -> Subgraph:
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
    body = parse_onnx(inliner.inline_local_functions(model).SerializeToString(), None).body
    unreadable = {name: each for name, each in body.unreadable.items() if name not in inputs}
    body = replace(body, nodes=[replace(n, name="") for n in body.nodes], unreadable=unreadable)
    survey = SupportCheck(operator)
    for each in needed_nodes(body.nodes, list(node.output)):
        for what, _ in survey.refusals(each, body):
            raise UnsupportedError(f"its body needs {what}")
    return Subgraph(body, inputs, list(node.output))


def _through_body(*inputs: Value | None, node: Node) -> Inline:
    schema = schema_of(node)
    assert schema is not None
    fits = schema.min_input <= len(inputs) <= schema.max_input and all(inputs[: schema.min_input])
    require(fits, f"it takes {schema.min_input} to {schema.max_input} input(s)")
    require(len(node.outputs) <= schema.max_output, f"it has {schema.max_output} output(s) at most")
    types = [
        helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(each.type.dtype), [*map(int, each.shape)]
        )
        if each
        else onnx.TypeProto()
        for each in (*inputs, *[None] * (len(node.inputs) - len(inputs)))
    ]
    call = _call(node, schema).SerializeToString()
    serialized = tuple(each.SerializeToString() for each in types)
    if not (definition := _definition(schema, node.version, call, serialized)):
        raise UnsupportedError("ONNX gives it no body for these inputs")
    return Inline(_expanded(call, definition), [each for each in inputs if each])


def _register_the_rest() -> None:
    """For when every other operator is in the table."""
    taken = {*operator, *_ON_SEQUENCES}
    for schema in onnx.defs.get_all_schemas_with_history():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if is_function and schema.domain in _DOMAINS and name not in taken:
            THROUGH_BODIES.add(name)
            operator(name, schema.since_version, list(schema.attributes))(_through_body)


_register_the_rest()
