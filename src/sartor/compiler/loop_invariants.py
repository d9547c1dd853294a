"""Loop-invariant code motion: what is the same on every trip of a loop is done once, before it.

Some exporters pass every tensor that a body reads from trip to trip, weights included. So this
first finds the carried tensors that never change, and lets all trips share them. A weight among
them is then a constant again, which a back end can pack.
"""

from __future__ import annotations

from dataclasses import replace

from sartor.ir import Graph, Layer, SymDim, Value, apply_all
from sartor.ir.constant import SMALL
from sartor.ir.graph import copy_constant
from sartor.ir.substitution import symbols_in
from sartor.ir.symbolic import always_equal, example, known_equal
from sartor.ops import (
    Binary,
    BinaryFunction,
    Broadcast,
    Concat,
    Dequantize,
    MatMul,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Resize,
    Softmax,
    Split,
    Transpose,
)
from sartor.ops.base import Pointwise
from sartor.ops.core.control_flow import Loop
from sartor.ops.core.sizes import Sizes
from sartor.ops.nn.linear import Convolution

# These are usually views, or merge into their readers, so they move only along with a reader.
_FREE = Broadcast | Dequantize | Pad | Reshape | Sizes | Split | Transpose
# A loop may make no trip, so only operators that cannot fail on any data may run ahead of it.
_MOVABLE = _FREE | Concat | Convolution | MatMul | Pointwise | Pool | Reduce | Resize | Softmax


def hoist_loop_invariants(graph: Graph) -> None:
    """Rewrites each of the graph's own loops. Nested ones follow when their graph is optimised."""
    for layer in [*graph.control]:
        if isinstance(op := layer.op, Loop) and op.body.is_complete:
            _rewrite(graph, layer, op)


def _rewrite(graph: Graph, loop: Layer, op: Loop) -> None:
    body = op.body
    outer = dict(zip(body.inputs, loop.inputs, strict=True))
    unchanged = [n for n in range(op.carried) if _is_unchanged(graph, loop, body, n)]
    carried = [body.inputs[n] for n in range(op.carried) if n not in unchanged]
    shared = {own: value for own, value in outer.items() if own not in carried}
    for name in [[*body.outputs][n] for n in unchanged]:
        body.remove_output(name)
    _fold_constants(body, shared)
    # If the examples make no trip, a body that is too large for them must not become an error.
    if example(op.starts) > 0 and (op.count is None or example(op.count) > 0):
        shared |= _hoist(body, shared)

    shared = {own: value for own, value in shared.items() if own.uses or body.is_output(own)}
    body.inputs = [*carried, *shared]
    types = tuple(each for n, each in enumerate(op.results) if n not in unchanged)
    inputs = [*(outer[each] for each in carried), *shared.values()]
    new = Layer(replace(op, carried=len(carried), results=types), inputs, loop.name)
    results = list(new.outputs)
    for n in unchanged:
        results.insert(n, loop.inputs[n])
    graph.replace_control(loop, new, results)


def _is_unchanged(graph: Graph, loop: Layer, body: Graph, number: int) -> bool:
    """Whether every trip may read the first value of this carried tensor."""
    before, after = body.inputs[number], [*body.outputs.values()][number]
    result, adds_zero = loop.outputs[number], False
    if not all(
        known_equal(each.type, before.type) for each in (loop.inputs[number], after, result)
    ):
        return False
    while (layer := after.producer) and (isinstance(layer.op, Reshape) or _adds_zero(layer)):
        adds_zero |= isinstance(layer.op, Binary)
        after = next((each for each in layer.inputs if each.constant is None), layer.inputs[0])
    if after is not before or not adds_zero or before.type.dtype.kind != "f":
        return after is before
    # Exporters write a copy as `x + 0`, but that turns -0.0 into 0.0. Nothing may be able to tell.
    return not result.uses and not graph.is_output(result) and _ignores_zero_sign(body, before)


def _adds_zero(layer: Layer) -> bool:
    if layer.op != Binary(BinaryFunction.ADD):
        return False
    return any(
        zero.constant is not None
        and zero.type.size <= SMALL
        and always_equal(other.shape, layer.output.shape)
        and zero.constant.array().tobytes() == bytes(zero.type.nbytes)
        for zero, other in (layer.inputs, layer.inputs[::-1])
    )


def _ignores_zero_sign(body: Graph, value: Value) -> bool:
    """Whether only sums that start from zero read this tensor, so that -0.0 is as good as 0.0."""
    return not body.is_output(value) and all(
        _ignores_zero_sign(body, layer.output)
        if isinstance(layer.op, Reshape | Transpose)
        else isinstance(layer.op, MatMul | Convolution) or _adds_zero(layer)
        for layer in value.uses
    )


def _fold_constants(body: Graph, shared: dict[Value, Value]) -> None:
    """Puts the shared constants into the body, and folds the layers that read nothing else."""
    for own, value in shared.items():
        if value.constant is not None:
            body.replace(own, copy_constant(value, {}))
    for layer in body.layers():
        is_constant = all(each.constant is not None for each in layer.inputs)
        if is_constant and isinstance(layer.op, _MOVABLE) and not _symbols(layer):
            folded = apply_all(layer.op, *layer.inputs, name=layer.name)
            for old, new in zip(layer.outputs, folded, strict=True):
                body.replace(old, new)


def _hoist(body: Graph, shared: dict[Value, Value]) -> dict[Value, Value]:
    """Moves the invariant layers out. Returns the body's new inputs, each with its outer tensor.

    A layer's shape rule runs again as it is moved, which gives the outer graph the guards it needs.
    """
    outer, moved = dict(shared), _layers_to_move(body, set(shared))
    for layer in moved:
        inputs = [outer.get(each) or copy_constant(each, outer) for each in layer.inputs]
        outer.update(zip(layer.outputs, Layer(layer.op, inputs, layer.name).outputs, strict=True))
    added = {}
    for value in (each for layer in moved if not _stays(layer) for each in layer.outputs):
        body.replace(value, own := Value(value.type, value.name))
        added[own] = outer[value]
    return added


def _layers_to_move(body: Graph, invariant: set[Value]) -> list[Layer]:
    """Returns the layers that are worth running before the loop, in their running order."""
    changing = {symbol for symbols in body.sites.values() for symbol in symbols}
    candidates = []
    for layer in body.layers():
        has_inputs = all(each in invariant or each.constant is not None for each in layer.inputs)
        if has_inputs and isinstance(layer.op, _MOVABLE) and changing.isdisjoint(_symbols(layer)):
            invariant.update(layer.outputs)
            candidates.append(layer)
    moved: set[Layer] = set()
    for layer in reversed(candidates):
        if not _stays(layer) or any(use in moved for each in layer.outputs for use in each.uses):
            moved.add(layer)
    return [layer for layer in candidates if layer in moved]


def _stays(layer: Layer) -> bool:
    """Whether the body computes this layer's result itself, wherever it still reads that.

    A float16 result is kept as float32 within a graph, and would be rounded on its way into one.
    """
    return isinstance(layer.op, _FREE) or any(x.type.dtype == "float16" for x in layer.outputs)


def _symbols(layer: Layer) -> set[SymDim]:
    return symbols_in(layer.op, [each.type for each in layer.outputs])
