"""Opens stored TFLite graphs whose declared types contradict each other.

Sartor refuses such a TFLite file. But the first release converted and ran it, and what users stored
then must keep opening. So in a `.sartor` file the inputs settle each contradiction, as they did in
that release: a result has the type that follows from the inputs, and sums have the bias's type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from sartor.frontends.importer.converters import Converter, ConverterRegistry, Results
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.quantized.layers import BiasType
from sartor.ir import Value

_BIAS_TYPE = "quantized_bias_type"


class LenientRegistry(ConverterRegistry):
    """Wraps TFLite's converters, so that they accept contradictory types."""

    def __init__(self, inner: ConverterRegistry) -> None:
        super().__init__()
        self._inner = inner
        self._made: dict[str, Converter | None] = {}  # kept, as each caches its signature

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def find(self, node: Node) -> Converter | None:
        if node.operator not in self._made:
            strict = self._inner.find(node)
            lenient = strict and _LenientConverter(strict.function, strict.since, strict.ignores)
            self._made[node.operator] = lenient
        return self._made[node.operator]


class _LenientConverter(Converter):
    """Unlike TFLite's own converter, this does not compare results with their declared types."""

    def objections(self, node: Node) -> Iterator[str]:
        return super().objections(_without_overruled_bias_type(node))

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        return super().convert(_without_overruled_bias_type(node), inputs, new_key)


def _without_overruled_bias_type(node: Node) -> Node:
    """Keeps `quantized_bias_type` only if there is no bias, and it is a type that sums can have."""
    if _BIAS_TYPE not in node.attributes:
        return node
    position = 3 if node.operator.endswith("TRANSPOSE_CONV") else 2
    has_bias = any(node.inputs[position:])
    if not has_bias and node.attributes[_BIAS_TYPE] in get_args(BiasType):
        return node
    return replace(node, attributes={k: x for k, x in node.attributes.items() if k != _BIAS_TYPE})
