"""Recognises layers that differ only in their weights, so that they share one lowering."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence

from sartor.ir import Constant, Layer, Layout, Value
from sartor.ops.lowering import is_literal


def lowering_key(layer: Layer, layouts: Sequence[Layout] = ()) -> Hashable:
    """Returns a key that is equal for layers whose lowerings are equal but for the weights.

    It covers the operator, the types, the sizes and strides, and the one-element constants that a
    lowering may write into a kernel. `layouts` lists those of the inputs and then the outputs.
    """
    sizes = [size for value in (*layer.inputs, *layer.outputs) for size in (*value.shape, -1)]
    sizes += [stride for layout in layouts for stride in layout.strides]
    inputs = [
        (each.type.dtype, each.constant if is_literal(each) else each.constant is None)
        for each in layer.inputs
    ]
    # A back end may have narrowed an output's type, so it does not follow from the inputs.
    outputs = [each.type.dtype for each in layer.outputs]
    return layer.op, *inputs, *outputs, *sizes


def without_weights(layer: Layer) -> Layer:
    """Returns a copy of the layer whose weights are placeholders, numbered by input position."""
    bare = copy.copy(layer)
    bare.inputs = [
        each
        if each.constant is None or is_literal(each)
        else Value(each.type, constant=Constant.placeholder(slot))
        for slot, each in enumerate(layer.inputs)
    ]
    return bare
