"""Rules that shorten chains of reshapes and transposes, and move arithmetic above them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sartor.compiler.passes.arrangement import Arrangement, ShapeOp
from sartor.compiler.passes.matching import sole_variable
from sartor.ir import Graph, Layer, Layout, Shape, Value, apply, apply_all
from sartor.ir.symbolic import is_empty, is_symbolic, known_equal, same_size
from sartor.ops import Reshape, Transpose
from sartor.ops.base import IndexPreserving, Lowerable, Permutable, Pointwise
from sartor.ops.core.views import Movement

LONGEST_CHAIN = 6  # two shortest chains in a row, each a transpose between two reshapes


def shape_op_of(layer: Layer | None) -> ShapeOp | None:
    """Returns the operator of a reshape or a transpose, unless it is quantized per axis."""
    if layer is None or not isinstance(layer.op, ShapeOp):
        return None
    quantization = layer.output.type.quantization
    return layer.op if quantization is None or quantization.axis is None else None


def chain_above(value: Value) -> tuple[list[Value], list[ShapeOp]]:
    """Returns the inputs and operators of the reshapes and transposes that lead to `value`."""
    sources: list[Value] = []
    steps: list[ShapeOp] = []
    while value.producer and (step := shape_op_of(value.producer)) and len(steps) < LONGEST_CHAIN:
        value = value.producer.inputs[0]
        sources.insert(0, value)
        steps.insert(0, step)
    return sources, steps


def _length(steps: Sequence[ShapeOp]) -> tuple[int, int]:
    return sum(isinstance(step, Transpose) for step in steps), len(steps)


def shorten_chain(graph: Graph, layer: Layer) -> Value | None:
    """Merges or cancels reshapes and transposes. A transpose that moves nothing is a reshape."""
    if shape_op_of(layer) is None:
        return None
    sources, steps = chain_above(layer.output)
    # The steps before a value that something else reads must stay, so they count as no saving.
    shared = max(n for n, value in enumerate(sources) if n == 0 or not graph.sole_use(value))
    options = []
    for first, value in enumerate(sources):
        if (arrangement := Arrangement.of(value.shape, steps[first:])) is None:
            continue
        shorter = arrangement.steps()
        if _length(shorter) < _length(steps[first:]):
            options.append((_length([*steps[shared:first], *shorter]), first, shorter))
    if not options or min(options)[0] > _length(steps[shared:]):
        return None
    _, first, shorter = min(options)
    return functools.reduce(lambda value, step: apply(step, value), shorter, sources[first])


def follows_axes(layer: Layer, value: Value) -> bool:
    """Whether this input of a `Permutable` layer has the output's axes, or broadcasts to them."""
    return isinstance(layer.op, Pointwise) or value.type.rank == layer.outputs[0].type.rank


def with_rank(shape: Shape, rank: int) -> Shape:
    """Pads a shape with leading 1s to this rank."""
    return (1,) * (rank - len(shape)) + shape


def permute_layer(layer: Layer, permutation: tuple[int, ...]) -> list[Value]:
    """Rebuilds a `Permutable` layer on transposed inputs, and returns its outputs turned back."""
    assert isinstance(layer.op, Permutable)
    transpose = Transpose(permutation)

    def transposed(value: Value) -> Value:
        if not follows_axes(layer, value) or value.type.rank == 0:
            return value
        if value.producer is not None and value.producer.op == transpose.inverse:
            return value.producer.inputs[0]
        if value.type.rank < len(permutation):
            value = apply(Reshape(with_rank(value.shape, len(permutation))), value)
        return apply(transpose, value)

    inputs = {value: transposed(value) for value in layer.inputs}
    op = layer.op.permuted(transpose.inverse.permutation)
    outputs = apply_all(op, *(inputs[value] for value in layer.inputs), name=layer.name)
    return [apply(transpose.inverse, value) for value in outputs]


def hoist_epilogue(graph: Graph, layer: Layer) -> list[Value] | Value | None:
    """Moves arithmetic above a reshape or a transpose, to the layer that can fold or fuse it."""
    if not isinstance(layer.op, IndexPreserving) or not isinstance(layer.op, Permutable):
        return None
    x = sole_variable(layer)
    if x is None or x.producer is None or (step := shape_op_of(x.producer)) is None:
        return None
    (source,) = x.producer.inputs
    anchor = source.producer.op if source.producer else None
    if not isinstance(anchor, Lowerable) or isinstance(anchor, Movement):
        return None
    private = graph.sole_use(x) is layer and graph.sole_use(source) is x.producer
    if not private or not known_equal(x.shape, layer.output.shape) or is_empty(x.shape):
        return None
    if isinstance(step, Transpose):
        return permute_layer(layer, step.inverse.permutation)
    quantization = layer.output.type.quantization
    if not isinstance(layer.op, Pointwise) or (quantization and quantization.axis is not None):
        return None
    inputs = []
    for value in layer.inputs:
        moved = source if value is x else _reshaped_operand(value, x.shape, source.shape)
        if moved is None:
            return None
        inputs.append(moved)
    return apply(step, apply(layer.op, *inputs))


def _reshaped_operand(constant: Value, shape: Shape, reshaped: Shape) -> Value | None:
    """Reshapes a constant to broadcast to `reshaped` as it did to `shape`, or returns None."""
    layout = Layout.dense(constant.shape).broadcast(shape).reshaped(reshaped)
    if layout is None:
        return None
    axes = zip(layout.shape, layout.strides, strict=True)
    sizes = tuple(1 if same_size(stride, 0) else size for size, stride in axes)
    return None if is_symbolic(*sizes) else apply(Reshape(sizes), constant)


RULES = (shorten_chain, hoist_epilogue)
