"""ONNX's operators. One of another domain has that before its name, as in `com.microsoft.Gelu`.

Strings in attributes are `str`, lists are tuples, tensors are `Weights`, and element types are
names. A function is registered `since` a version only where an older one has another meaning.
"""

from collections.abc import Callable, Sequence

import onnx

from sartor.frontends.converters import Converter, Converters, Results
from sartor.frontends.nodes import Node
from sartor.frontends.onnx.narrow import convert, widen, wider
from sartor.ir import Value

_TAKE_NARROW_TYPES = {"BitCast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    domain, _, kind = node.operator.rpartition(".")
    try:
        return onnx.defs.get_schema(kind, node.version, domain)
    except onnx.defs.SchemaError:
        return None


class _WideningConverter(Converter):
    """Widens inputs of narrow types, and narrows the results that ONNX gives those types."""

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        dtypes = {n: x.type.dtype for n, x in enumerate(inputs) if x}
        narrow = {n: dtype for n, dtype in dtypes.items() if wider(dtype) != dtype}
        if narrow and node.operator not in _TAKE_NARROW_TYPES and (schema := schema_of(node)):
            results = super().convert(node, [x and widen(x) for x in inputs], new_key)
            if isinstance(results, Sequence):  # in a subgraph, each node sees to itself
                bound = {_variable(schema.inputs, n): dtype for n, dtype in narrow.items()}
                return [
                    convert(y, bound.get(_variable(schema.outputs, n), y.type.dtype))
                    for n, y in enumerate(results)
                ]
        return super().convert(node, inputs, new_key)


def _variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    """The name of the type of an input or output. The last may stand for many."""
    return parameters[min(place, len(parameters) - 1)].type_str


operator = Converters(_WideningConverter)
