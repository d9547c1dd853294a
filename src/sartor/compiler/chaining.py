"""Finds chains of layers that can pass a large tensor along one band of rows at a time.

This is also known as depth-first execution. The tensor never exists whole, so it stays in the
processor's cache and needs no room in the arena.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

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
LARGE_BATCH = 64  # what an open batch counts as, for tensors that are too small in one image

Pair = tuple[Layer, Layer]  # a layer and the next one


def banded_tensors(
    graph: Graph, choices: Mapping[Layer, BackendChoice], places: Mapping[Value, Place]
) -> set[Value]:
    """Returns the tensors to pass in bands.

    Each is written by a convolution or pool, and read only by the next layer, which is also one.
    """

    def is_large(value: Value, images: int) -> bool:
        assert value.producer is not None
        nbytes = math.prod(_judged(value, images)) * value.type.dtype.itemsize
        return nbytes >= choices[value.producer].backend.least_banded_bytes

    def splits(pair: Pair, images: int) -> bool:
        return all(_most_bands(each, places, images) >= LEAST_BANDS for each in pair)

    pairs = [x for x in itertools.pairwise(graph.layers()) if _can_chain(x, graph, choices, places)]
    # An open batch is most often 1, so it first gets the chains that a single image would.
    first = _limited(x for x in pairs if is_large(x[0].output, 1) and splits(x, 1))
    # The layers that are left get chains that take turns only in a batch that is large enough.
    taken = {layer for pair in first for layer in pair}
    second = _limited(
        pair
        for pair in pairs
        if taken.isdisjoint(pair)
        and not is_large(pair[0].output, 1)
        and is_large(pair[0].output, LARGE_BATCH)
        # A layer with one pixel for each image is a matrix product, which has a choice of kernels.
        and all(math.prod(_judged(each.output, 1)[1:3]) > 1 for each in pair)
    )
    return {before.output for before, _ in first + second}


def _can_chain(
    pair: Pair, graph: Graph, choices: Mapping[Layer, BackendChoice], places: Mapping[Value, Place]
) -> bool:
    """Whether the first layer's output could be a band, whatever its size."""
    before, layer = pair
    if before not in choices or layer not in choices:
        return False
    value = before.outputs[0]
    return (
        choices[before].backend is choices[layer].backend
        and value.type.rank == 4
        and isinstance(_anchor(before.op), Conv | Pool)
        and graph.sole_use(value) is layer
        and places[value].owner is value
        and _is_only_window_input(layer, value)
    )


def _limited(pairs: Iterable[Pair]) -> list[Pair]:
    """Leaves out a pair wherever a chain would grow too long."""
    kept: list[Pair] = []
    links = 0
    for pair in pairs:
        links = links + 1 if kept and kept[-1][1] is pair[0] else 1
        if links <= MOST_LINKS:
            kept.append(pair)
    return kept


def _anchor(op: Op) -> Op:
    """Returns the main operator of a fused layer, or `op` itself if it is not fused."""
    return op.steps[op.anchor].op if isinstance(op, Fused) else op


def _judged(value: Value, images: int) -> Shape:
    """Returns a tensor's shape for heuristics, with `images` for an open batch.

    Other open sizes count as large. A run in which the tensors turn out small runs each layer of
    the chain whole.
    """
    batch, *rest = value.shape
    return images if is_symbolic(batch) else batch, *map(hint, rest)


def _most_bands(layer: Layer, places: Mapping[Value, Place], batch: int) -> int:
    """Returns into how many bands a layer's output can be split.

    That is one for each row of each image. But a grouped convolution loops over its groups outside
    its rows, and a window on planar data over its channels, so they split only between images.
    """
    op, (images, height, *_) = _anchor(layer.op), _judged(layer.output, batch)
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
