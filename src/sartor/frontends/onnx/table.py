"""ONNX's operators. One of another domain has that before its name, as in `com.microsoft.Gelu`.

Strings in attributes are `str`, lists are tuples, tensors are `Weights`, and element types are
names. A function is registered `since` a version only where an older one has another meaning.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from sartor.frontends.converters import Converter, Converters, Results
from sartor.frontends.flow import internal
from sartor.frontends.nodes import Node
from sartor.frontends.onnx.narrow import convert, widen, wider
from sartor.ir import Value

if TYPE_CHECKING:
    import onnx

_TAKE_NARROW_TYPES = {"BitCast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    import onnx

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


class _Table(Converters):
    """Only the operators that run through ONNX's own bodies need `onnx`, which is slow to import.

    They join the table when one that it lacks is asked for.
    """

    def __iter__(self) -> Iterator[str]:
        importlib.import_module("sartor.frontends.onnx.functions")
        return super().__iter__()

    def find(self, node: Node) -> Converter | None:
        if (found := super().find(node)) or internal.find(node):
            return found
        importlib.import_module("sartor.frontends.onnx.functions")
        return super().find(node)


operator = _Table(_WideningConverter)
