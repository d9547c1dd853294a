"""The `operator` decorator, with which the modules in `operators` register their converters.

An operator outside ONNX's default domain is named with its domain, as in `com.microsoft.Gelu`. A
converter receives string attributes as `str`, lists as tuples, tensors as `Weights`, and element
types by name. It is registered `since` an opset only where the older opsets mean something else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sartor.frontends.importer.converters import Converter, ConverterRegistry, Results
from sartor.frontends.importer.nodes import Node
from sartor.frontends.onnx.narrow_types import as_bits, from_bits, narrowed, widen, wider
from sartor.ir import Value

if TYPE_CHECKING:
    import onnx

# The converters of these operators handle narrow types themselves.
_TAKE_NARROW_TYPES = {"BitCast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}
# fmt: off
_MOVE_ELEMENTS = {
    "Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather",
    "GatherElements", "GatherND", "Identity", "OneHot", "Pad", "Reshape", "ReverseSequence",
    "Scatter", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Squeeze",
    "TensorScatter", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}
# fmt: on


def _only_moves(node: Node) -> bool:
    """Whether each element of the node's result is a copy of an input element, or else zero."""
    given = node.attributes
    if node.operator == "Resize":
        fills = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return given.get("mode", "nearest") == "nearest" and not fills
    computes = given.get("reduction", "none") != "none" or "value" in given
    return node.operator in _MOVE_ELEMENTS and not computes


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    """Returns ONNX's schema for the node's operator and opset, if any. It imports `onnx`."""
    import onnx

    domain, _, kind = node.operator.rpartition(".")
    try:
        return onnx.defs.get_schema(kind, node.version, domain)
    except onnx.defs.SchemaError:
        return None


class WideningConverter(Converter):
    """Lets a converter that knows only NumPy's types take narrow ones, such as bfloat16.

    It widens such inputs, and narrows each result to which ONNX's schema gives the same type. An
    operator that only moves elements gets their bits as integers instead, so that it changes none.
    """

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        dtypes = {n: x.type.dtype for n, x in enumerate(inputs) if x}
        narrow = {n: dtype for n, dtype in dtypes.items() if wider(dtype) != dtype}
        if narrow and node.operator not in _TAKE_NARROW_TYPES and (schema := schema_of(node)):
            moved_parameter = _type_parameter(schema.outputs, 0) if _only_moves(node) else None
            given = [
                (as_bits if _type_parameter(schema.inputs, n) == moved_parameter else widen)(x)
                if x and n in narrow
                else x
                for n, x in enumerate(inputs)
            ]
            results = super().convert(node, given, new_key)
            if isinstance(results, Sequence):  # the nodes of a subgraph widen for themselves
                bound = {_type_parameter(schema.inputs, n): dtype for n, dtype in narrow.items()}
                parameters = [_type_parameter(schema.outputs, n) for n in range(len(results))]
                return [
                    (from_bits if each == moved_parameter else narrowed)(
                        y, bound.get(each, y.type.dtype)
                    )
                    for y, each in zip(results, parameters, strict=True)
                ]
        return super().convert(node, inputs, new_key)


def _type_parameter(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    """Returns the schema's name, such as "T", for the type of the input or output at `place`.

    The last formal parameter may be variadic, so it also stands for all later places.
    """
    return parameters[min(place, len(parameters) - 1)].type_str


operator = ConverterRegistry(WideningConverter)
