"""Finds chains of layers that can pass a large tensor along one band of rows at a time.

This is also known as depth-first execution. The tensor never exists whole, so it stays in the
processor's cache and needs no room in the arena.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from sartor.compiler.assignment import BackendChoice
from sartor.compiler.memory.aliasing import Place
from sartor.ir import Graph, Layer, Op, Shape, Value
from sartor.ir.symbolic import hint, is_empty, is_one, is_symbolic, same_size
from sartor.ops import Conv, Pool
from sartor.ops.fused import Fused

# The most banded tensors in one chain. A chain's bands, inputs and outputs all take memory at once.
MOST_LINKS = 15
# A tensor must split into this many bands, or else one band would hold nearly all of it.
LEAST_BANDS = 4


def banded_tensors(
    graph: Graph, choices: Mapping[Layer, BackendChoice], places: Mapping[Value, Place]
) -> set[Value]:
    """Returns the tensors to pass in bands.

    Each is written by a convolution or pool, and read only by the next layer, which is also one.
    """
    found, links = set(), 0
    for before, layer in itertools.pairwise(graph.layers()):
        backend = choices[layer].backend if layer in choices else None
        value = before.outputs[0] if before in choices else None
        links += 1
        if (
            backend is None
            or value is None
            or links > MOST_LINKS
            or choices[before].backend is not backend
            or value.type.rank != 4
            or math.prod(_usual(value)) * value.type.dtype.itemsize < backend.least_banded_bytes
            or not isinstance(_anchor(before.op), Conv | Pool)
            or graph.sole_use(value) is not layer
            or places[value].owner is not value
            or not _is_only_window_input(layer, value)
            or min(_most_bands(each, places) for each in (before, layer)) < LEAST_BANDS
        ):
            links = 0
            continue
        found.add(value)
    return found


def _anchor(op: Op) -> Op:
    """Returns the main operator of a fused layer, or `op` itself if it is not fused."""
    return op.steps[op.anchor].op if isinstance(op, Fused) else op


def _usual(value: Value) -> Shape:
    """Returns the shape that a tensor is judged by: an open batch is 1, and open images are large.

    A run in which the images turn out small goes through the chain in a single turn.
    """
    images, *rest = value.shape
    return 1 if is_symbolic(images) else images, *map(hint, rest)


def _most_bands(layer: Layer, places: Mapping[Value, Place]) -> int:
    """Returns into how many bands a layer's output can be split.

    That is one for each row of each image. But a grouped convolution loops over its groups outside
    its rows, and a window on planar data over its channels, so they split only between images.
    """
    op, (images, height, *_) = _anchor(layer.op), _usual(layer.output)
    source = _window_source(layer)
    if isinstance(op, Conv) and not all(
        same_size(op.groups, each.shape[-1]) for each in (source, layer.output)
    ):
        return images * height if is_one(op.groups) else images  # it is not depthwise
    is_planar = source in places and is_one(places[source].layout.strides[2])
    return images if is_planar else images * height


def _window_source(layer: Layer) -> Value:
    """Returns the input that a layer's window slides over, or that its terms are computed from."""
    op, slot = layer.op, 0
    if isinstance(op, Fused):
        slot = len(layer.inputs) + op.anchor
        while slot >= len(layer.inputs):
            slot = op.steps[slot - len(layer.inputs)].operands[0]
    return layer.inputs[slot]


def _is_only_window_input(layer: Layer, value: Value) -> bool:
    """Whether the layer slides its window over `value`, and reads it in no other way."""
    op, slots = layer.op, [slot for slot, each in enumerate(layer.inputs) if each is value]
    if not isinstance(_anchor(op), Conv | Pool) or is_empty(layer.output.shape):
        return False
    if not isinstance(op, Fused):
        return slots == [0]
    uses = [
        (number, position)
        for number, step in enumerate(op.steps)
        for position, operand in enumerate(step.operands)
        if operand in slots
    ]
    return uses == [(op.anchor, 0)]
