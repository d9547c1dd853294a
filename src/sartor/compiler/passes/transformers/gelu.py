"""Recognises a GELU that a file spells out in simpler operators.

Spelt out, it divides twice for each element. `Gelu` divides once, and takes fewer other steps.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from sartor.compiler.passes.matching import contents, is_fixed
from sartor.ir import Graph, Layer, Value, apply
from sartor.ir.symbolic import always_equal
from sartor.ops import Binary, BinaryFunction, Unary, UnaryFunction

_ADD, _MUL, _DIV = (Binary(BinaryFunction[name]) for name in ("ADD", "MUL", "DIV"))


def recognise_gelu(graph: Graph, layer: Layer) -> Value | None:
    """Replaces x * (1 + erf(x / sqrt(2))) * 0.5 by `Gelu`, with the factors in any order."""
    if layer.op != _MUL or layer.output.type.dtype.kind != "f":
        return None
    for outer, inner in itertools.permutations(layer.inputs):
        if inner.producer is None or inner.producer.op != _MUL or not graph.sole_use(inner):
            continue
        for x, gate, half in itertools.permutations((outer, *inner.producer.inputs)):
            fits = _is_number(half, 0.5) and always_equal(x.shape, layer.output.shape)
            if fits and graph.sole_use(gate) and _is_gate_of(x, gate):
                return apply(Unary(UnaryFunction.GELU), x)
    return None


def _is_gate_of(x: Value, gate: Value) -> bool:
    """Whether `gate` is 1 + erf(x / sqrt(2))."""
    erf = _operand(gate, _ADD, 1)
    if erf is None or erf.producer is None or erf.producer.op != Unary(UnaryFunction.ERF):
        return False
    (scaled,) = erf.producer.inputs
    return x in (_operand(scaled, _DIV, math.sqrt(2)), _operand(scaled, _MUL, math.sqrt(0.5)))


def _operand(value: Value, op: Binary, number: float) -> Value | None:
    """Returns the `a` for which `value` is `op(a, number)`, if there is one."""
    if value.producer is None or value.producer.op != op:
        return None
    a, b = value.producer.inputs
    return a if _is_number(b, number) else b if op != _DIV and _is_number(a, number) else None


def _is_number(value: Value, number: float) -> bool:
    """Whether it is a constant that holds this number alone, to float32's precision or its own."""
    is_scalar = is_fixed(value) and value.type.size == 1
    tolerance = 2**-52 if value.type.dtype == np.float64 else 2**-23
    return is_scalar and math.isclose(contents(value).item(), number, rel_tol=tolerance)


RULES = (recognise_gelu,)
