"""Recognises a log-softmax that a file spells out in simpler operators.

Spelt out, its sum would round the smallest terms away. `Softmax` keeps them.
"""

from __future__ import annotations

from sartor.ir import Graph, Layer, Op, Value, apply
from sartor.ops import Binary, BinaryFunction, Reduce, Reduction, Softmax, Unary, UnaryFunction


def _input_of(value: Value | None, op: Op, slot: int = 0) -> Value | None:
    """Returns an input of the layer that produces `value`, if that layer's operator is `op`."""
    return (
        value.producer.inputs[slot]
        if value and value.producer and value.producer.op == op
        else None
    )


def recognise_log_softmax(graph: Graph, layer: Layer) -> Value | None:
    """Replaces (x - max(x)) - log(sum(exp(x - max(x)))) by one `Softmax`."""
    subtract = Binary(BinaryFunction.SUB)
    if layer.op != subtract:
        return None
    shifted, total = layer.inputs[0], _input_of(layer.inputs[1], Unary(UnaryFunction.LOG))
    match total and total.producer and total.producer.op:
        case Reduce(Reduction.SUM, (axis,)) as summing:
            exponent = _input_of(_input_of(total, summing), Unary(UnaryFunction.EXP))
            x, peak = (_input_of(shifted, subtract, slot) for slot in (0, 1))
            if x and exponent is shifted and _input_of(peak, Reduce(Reduction.MAX, (axis,))) is x:
                return apply(Softmax(axis, log=True), x)
    return None


RULES = (recognise_log_softmax,)
