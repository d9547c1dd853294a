"""Finds chains of layers that can pass a large tensor along one band of rows at a time.

This is also known as depth-first execution. The tensor never exists whole, so it stays in the
processor's cache and needs no room in the arena.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from sartor.compiler.assignment import BackendChoice
from sartor.compiler.memory.aliasing import Place
from sartor.ir import Graph, Layer, Op, Value
from sartor.ir.symbolic import is_symbolic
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
            or is_symbolic(*value.shape, *layer.outputs[0].shape)
            or value.type.nbytes < backend.least_banded_bytes
            or value.type.rank != 4
            or not isinstance(_anchor(before.op), Conv | Pool)
            or graph.sole_use(value) is not layer
            or places[value].owner is not value
            or not _is_only_window_input(layer, value)
            or min(_most_bands(each) for each in (before, layer)) < LEAST_BANDS
        ):
            links = 0
            continue
        found.add(value)
    return found


def _anchor(op: Op) -> Op:
    """Returns the main operator of a fused layer, or `op` itself if it is not fused."""
    return op.steps[op.anchor].op if isinstance(op, Fused) else op


def _most_bands(layer: Layer) -> int:
    """Returns into how many bands a layer's output can be split.

    That is one for each row of each image. A grouped convolution loops over its groups outside its
    rows, so it can be split only between images.
    """
    op, (images, height, _, channels) = _anchor(layer.op), layer.output.shape
    if isinstance(op, Conv) and 1 < op.groups < channels:
        return images
    return images * height


def _is_only_window_input(layer: Layer, value: Value) -> bool:
    """Whether the layer slides its window over `value`, and reads it in no other way."""
    op, slots = layer.op, [slot for slot, each in enumerate(layer.inputs) if each is value]
    if not isinstance(_anchor(op), Conv | Pool) or not layer.output.type.size:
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
