"""ONNX's operators. One of another domain has that before its name, as in `com.microsoft.Gelu`.

Strings in attributes are `str`, lists are tuples, tensors are `Weights`, and element types are
names. A function is registered `since` a version only where an older one has another meaning.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from sartor.frontends.importer.control_flow import internal_operators
from sartor.frontends.importer.converters import Converter, ConverterRegistry, Results
from sartor.frontends.importer.nodes import Node
from sartor.frontends.onnx.narrow import as_bits, from_bits, narrowed, widen, wider
from sartor.ir import Value

if TYPE_CHECKING:
    import onnx

_TAKE_NARROW_TYPES = {"BitCast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}
# fmt: off
_MOVE_ELEMENTS = {
    "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "OneHot", "Pad", "Reshape", "ReverseSequence", "Scatter",
    "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Squeeze", "TensorScatter",
    "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}
# fmt: on


def _only_moves(node: Node) -> bool:
    """Whether each element of its result is a copy of an input's, or else zero."""
    given = node.attributes
    if node.operator == "Resize":
        fills = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return given.get("mode", "nearest") == "nearest" and not fills
    computes = given.get("reduction", "none") != "none" or "value" in given
    return node.operator in _MOVE_ELEMENTS and not computes


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    import onnx

    domain, _, kind = node.operator.rpartition(".")
    try:
        return onnx.defs.get_schema(kind, node.version, domain)
    except onnx.defs.SchemaError:
        return None


class _WideningConverter(Converter):
    """Widens inputs of narrow types, and narrows the results that ONNX gives those types.

    An operator that only moves elements gets their bits instead, so that it changes none.
    """

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        dtypes = {n: x.type.dtype for n, x in enumerate(inputs) if x}
        narrow = {n: dtype for n, dtype in dtypes.items() if wider(dtype) != dtype}
        if narrow and node.operator not in _TAKE_NARROW_TYPES and (schema := schema_of(node)):
            moved = _variable(schema.outputs, 0) if _only_moves(node) else None
            given = [
                (as_bits if _variable(schema.inputs, n) == moved else widen)(x)
                if x and n in narrow
                else x
                for n, x in enumerate(inputs)
            ]
            results = super().convert(node, given, new_key)
            if isinstance(results, Sequence):  # in a subgraph, each node sees to itself
                bound = {_variable(schema.inputs, n): dtype for n, dtype in narrow.items()}
                variables = [_variable(schema.outputs, n) for n in range(len(results))]
                return [
                    (from_bits if each == moved else narrowed)(y, bound.get(each, y.type.dtype))
                    for y, each in zip(results, variables, strict=True)
                ]
        return super().convert(node, inputs, new_key)


def _variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    """The name of the type of an input or output. The last may stand for many."""
    return parameters[min(place, len(parameters) - 1)].type_str


class _Refusal(Converter):
    """Stands for a node that needs what a graph cannot hold, and says how to do without it."""

    def objections(self, node: Node) -> Iterator[str]:
        yield self.function(node)


def _advice(node: Node) -> str | None:
    """For what scikit-learn's exporter writes by default, in words that follow "with"."""
    if node.operator == "ai.onnx.ml.ZipMap":
        return "maps as its result; export with `options={'zipmap': False}` to get a tensor"
    if not node.operator.startswith("ai.onnx.ml."):
        return None
    if "classlabels_strings" in node.attributes:
        return "string labels; fit the model on integer labels, and export it again"
    if any(name.endswith("_strings") for name in node.attributes):
        return "strings; encode them as integers outside the model, and export it again"
    return None


class _Table(ConverterRegistry):
    """Only the operators that run through ONNX's own bodies need `onnx`, which is slow to import.

    They join the table when one that it lacks is asked for.
    """

    def __iter__(self) -> Iterator[str]:
        importlib.import_module("sartor.frontends.onnx.functions")
        return super().__iter__()

    def find(self, node: Node) -> Converter | None:
        if _advice(node):
            return _Refusal(_advice, 0, ())
        if (found := super().find(node)) or internal_operators.find(node):
            return found
        importlib.import_module("sartor.frontends.onnx.functions")
        return super().find(node)


operator = _Table(_WideningConverter)
