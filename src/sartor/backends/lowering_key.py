"""Tells which layers differ only in their weights, so that they are lowered and planned once."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence

from sartor.ir import Constant, Layer, Layout, Value
from sartor.ir.extents import probe
from sartor.ops.lowering import is_literal


def lowering_key(layer: Layer, layouts: Sequence[Layout] = ()) -> Hashable:
    """All that lowering depends on. The layouts are those of the inputs and then the outputs."""
    sizes = [size for value in (*layer.inputs, *layer.outputs) for size in (*value.shape, -1)]
    sizes += [stride for layout in layouts for stride in layout.strides]
    inputs = [
        (each.type.dtype, each.constant if is_literal(each) else each.constant is None)
        for each in layer.inputs
    ]
    outputs = [each.type.dtype for each in layer.outputs]  # a back end may store them narrower
    return layer.op, *inputs, *outputs, *sizes, *map(probe, sizes)


def without_weights(layer: Layer) -> Layer:
    """A copy whose constants are placeholders, numbered by their slots."""
    bare = copy.copy(layer)
    bare.inputs = [
        each
        if each.constant is None or is_literal(each)
        else Value(each.type, constant=Constant.placeholder(slot), probe=each.probe)
        for slot, each in enumerate(layer.inputs)
    ]
    return bare
