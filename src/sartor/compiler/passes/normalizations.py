"""Finds normalizations for fusion: layers that reduce rows and apply the results to those rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from sartor.ir import Graph, Layer
from sartor.ir.symbolic import hint, is_one, known_equal
from sartor.ops.base import Pointwise
from sartor.ops.core.reductions import Reduce

MOST_LAYERS = 20


def normalization_from(
    graph: Graph, first: Layer, owners: Mapping[Layer, Hashable], order: Mapping[Layer, int]
) -> set[Layer]:
    """Returns the largest group that starts with the reduction `first` and is a normalization.

    Only one result may leave the group, and it must have the shape of the tensor that is reduced.
    The group is empty if that tensor is a single long row, since threads could not share its
    kernel.
    """
    assert isinstance(first.op, Reduce)
    whole, axes = first.inputs[0].shape, first.op.axes
    if is_one(first.output.type.size) and hint(first.inputs[0].type.size) > 2**16:
        return set()

    def joins(layer: Layer) -> bool:
        if owners.get(layer) != owners[first]:
            return False
        if isinstance(layer.op, Reduce):
            return layer.op.axes == axes and known_equal(layer.inputs[0].shape, whole)
        shapes = (whole, first.output.shape)
        return isinstance(layer.op, Pointwise) and any(
            known_equal(layer.output.shape, each) for each in shapes
        )

    def sibling(layer: Layer) -> set[Layer]:
        """Returns other reductions of these rows that `layer` reads, such as a mean of squares."""
        producers = (value.producer for value in layer.inputs)
        return {each for each in producers if each and isinstance(each.op, Reduce) and joins(each)}

    group, best = {first}, set[Layer]()
    while len(group) < MOST_LAYERS:
        readers = {user for layer in group for user in layer.output.uses} - group
        following = min(readers, key=lambda each: order.get(each, -1), default=None)
        if following is None or not joins(following):
            break
        group |= {following, *sibling(following)}
        leaving = [each for each in group if _escapes(graph, each, group)]
        if leaving == [following] and known_equal(following.output.shape, whole):
            best = set(group)
    return best | {each for layer in best for each in _prologue(graph, layer) if joins(each)}


def _escapes(graph: Graph, layer: Layer, group: set[Layer]) -> bool:
    return graph.is_output(layer.output) or not group.issuperset(layer.output.uses)


def _prologue(graph: Graph, layer: Layer) -> list[Layer]:
    """Returns the arithmetic that only this reduction reads, such as the squares of an RMS."""
    x = layer.inputs[0]
    if isinstance(layer.op, Reduce) and x.producer and graph.sole_use(x) is layer:
        return [x.producer] if isinstance(x.producer.op, Pointwise) else []
    return []
