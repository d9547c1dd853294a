"""Which of a graph's float32 tensors are stored as float16."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from sartor.ir import Graph, Layer, Value
from sartor.ops import Cast, Conv, ConvTranspose, MatMul, Pool, Reinterpret
from sartor.ops.core.views import Movement
from sartor.ops.fused import steps_of
from sartor.ops.nn.recurrence import Recurrence

_HEAVY = (Conv, ConvTranspose, MatMul, Pool)
_BY_THEIR_BITS = (Recurrence, Reinterpret)  # their kernels count on the stored type


def keep_float16_weights(graph: Graph, own: Collection[Layer]) -> None:
    """Lets products read weights that were widened from float16 as the model stores them.

    Kernels widen what they load, so this halves the weights' bytes and changes no result.
    """
    for layer in own:
        products = (x for x in steps_of(layer) if isinstance(x.op, Conv | ConvTranspose | MatMul))
        for slot in (step.operands[1] for step in products):
            made = layer.inputs[slot].folded_from
            if made and isinstance(made.op, Cast) and made.inputs[0].type.dtype == np.float16:
                graph.set_input(layer, slot, made.inputs[0])


def store_as_halves(graph: Graph, own: Collection[Layer]) -> None:
    """Retypes what a convolution, product or pooling reads or writes, within the `own` layers.

    This is for half precision only. Kernels compute in float32 whatever they load, so no layer
    changes. Other tensors may well be masks, sums of squares or coordinates, which need the range
    or the digits.
    """
    seen: set[Value] = set()
    for layer in graph.layers():
        for value in _activations(layer) if layer in own else ():
            if value not in seen:
                seen.update(alike := _rearrangements(value))
                if all(_may_narrow(graph, each, own) for each in alike):
                    for each in alike:
                        each.type = replace(each.type, dtype=np.dtype(np.float16))


def _activations(layer: Layer) -> Iterator[Value]:
    for step in steps_of(layer):
        if isinstance(step.op, _HEAVY):
            yield from (*layer.inputs[step.operands[0] :][:1], layer.output)


def _rearrangements(value: Value) -> set[Value]:
    """The tensors that may share its storage, and so must share its type."""
    found, pending = {value}, [value]
    while pending:
        each = pending.pop()
        for layer in (each.producer, *each.uses):
            if layer is not None and isinstance(layer.op, Movement):
                pending += (new := {*layer.inputs, *layer.outputs} - found)
                found |= new
    return found


def _may_narrow(graph: Graph, value: Value, own: Collection[Layer]) -> bool:
    if value.type.dtype != np.float32 or value.producer is None or graph.is_output(value):
        return False
    return all(
        layer in own and not any(isinstance(x.op, _BY_THEIR_BITS) for x in steps_of(layer))
        for layer in (value.producer, *value.uses)
    )
