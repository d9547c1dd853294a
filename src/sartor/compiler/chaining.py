"""Finds the large tensors that a back end can pass from layer to layer a band of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from sartor.compiler.assignment import Choice
from sartor.compiler.memory.aliasing import Place
from sartor.ir import Graph, Layer, Op, Value
from sartor.ops import Conv, Pool
from sartor.ops.fused import Fused

MOST_LINKS = 15  # in a chain, since all its bands and ends take memory at once
LEAST_PIECES = 4  # of a tensor. With fewer, a band would hold about all of it


def passed_in_bands(
    graph: Graph, choices: Mapping[Layer, Choice], places: Mapping[Value, Place]
) -> set[Value]:
    """Each goes from a convolution or pool to the next layer, which slides a window over it."""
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
            or value.type.nbytes < backend.least_banded_bytes
            or value.type.rank != 4
            or not isinstance(_anchor(before.op), Conv | Pool)
            or graph.sole_use(value) is not layer
            or places[value].owner is not value
            or not _only_slides_over(layer, value)
            or min(_most_pieces(each) for each in (before, layer)) < LEAST_PIECES
        ):
            links = 0
            continue
        found.add(value)
    return found


def _anchor(op: Op) -> Op:
    return op.steps[op.anchor].op if isinstance(op, Fused) else op


def _most_pieces(layer: Layer) -> int:
    """Rows of all images; or only images, where the loop over groups is outside that over rows."""
    op, (images, height, _, channels) = _anchor(layer.op), layer.output.shape
    if isinstance(op, Conv) and 1 < op.groups < channels:
        return images
    return images * height


def _only_slides_over(layer: Layer, value: Value) -> bool:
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
