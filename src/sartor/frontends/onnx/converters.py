"""`CONVERTERS`, which finds the converter for any ONNX node.

It looks among the converters in `operators` first. If there is none, and ONNX defines the operator
as a function of other operators, the node is expanded into that function's body.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from sartor.frontends.importer.control_flow import internal_operators
from sartor.frontends.importer.converters import Converter, ConverterRegistry
from sartor.frontends.importer.nodes import Node

# Importing a family of operators registers its converters.
from sartor.frontends.onnx.operators import (  # noqa: F401
    constants,
    control_flow,
    conv_transpose,
    deprecated,
    einsum,
    elementwise,
    indexing,
    layers,
    microsoft_attention,
    microsoft_blocked,
    microsoft_decoders,
    microsoft_fused,
    microsoft_quantized,
    ml,
    normalization,
    quantized,
    randomness,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    window_indices,
)
from sartor.frontends.onnx.registry import operator


class _RefusingConverter(Converter):
    """Refuses its node. Its function returns the reason, with advice for the user."""

    def objections(self, node: Node) -> Iterator[str]:
        yield self.function(node)


def _advice(node: Node) -> str | None:
    """Explains how to avoid the maps and strings that scikit-learn's exporter writes by default.

    The words can follow "with". Returns None for a node that has neither.
    """
    if node.operator == "ai.onnx.ml.ZipMap":
        return "maps as its result; export with `options={'zipmap': False}` to get a tensor"
    if not node.operator.startswith("ai.onnx.ml."):
        return None
    if "classlabels_strings" in node.attributes:
        return "string labels; fit the model on integer labels, and export it again"
    if any(name.endswith("_strings") for name in node.attributes):
        return "strings; encode them as integers outside the model, and export it again"
    return None


class _OnnxConverters(ConverterRegistry):
    """The handwritten converters, followed by those that expand ONNX's standard functions."""

    def __init__(self, handwritten: ConverterRegistry) -> None:
        super().__init__()
        self._handwritten = handwritten

    def __iter__(self) -> Iterator[str]:
        yield from self._handwritten
        yield from _standard_functions()

    def find(self, node: Node) -> Converter | None:
        if _advice(node):
            return _RefusingConverter(_advice, 0, ())
        if (found := self._handwritten.find(node)) or internal_operators.find(node):
            return found
        return _standard_functions().find(node)


@functools.cache
def _standard_functions() -> ConverterRegistry:
    """Makes these converters on first use, because they need `onnx`, which is slow to import."""
    from sartor.frontends.onnx.standard_functions import expanding_converters

    return expanding_converters(set(operator), CONVERTERS)


CONVERTERS = _OnnxConverters(operator)
