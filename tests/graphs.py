"""Small graphs for tests: how to describe one, and what it must compute."""

import functools
from dataclasses import dataclass

import numpy as np

from sartor.ir import Graph, Op, TensorType, Value, apply, apply_all, constant
from sartor.ir.symbolic import new_symbol
from sartor.ops import Binary, BinaryFunction, Clamp, Sliding, Unary, UnaryFunction

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)


def operator(name):
    """The unary or binary operator with this name."""
    unary = {each.value for each in UnaryFunction}
    return Unary(UnaryFunction(name)) if name in unary else Binary(BinaryFunction(name))


add, sub, mul, div = (
    functools.partial(apply, operator(name)) for name in ("Add", "Sub", "Mul", "Div")
)
relu = functools.partial(apply, Clamp())
sigmoid = functools.partial(apply, operator("Sigmoid"))


def sliding(stride=1, dilation=1, pad=0, rank=2, ceiling=False):
    """A plain number stands for every axis."""

    def each(value):
        return (value,) * rank if isinstance(value, int) else value

    padding = ((pad, pad),) * rank if isinstance(pad, int) else pad
    return Sliding(each(stride), each(dilation), padding, ceiling)


@functools.cache
def open_dimension(size, number):
    """Equal arguments give the same symbol, so that operands can share a dimension."""
    return new_symbol(number, size)


def opened(shape, *axes):
    """`shape`, with an open dimension on each of these axes."""
    return tuple(open_dimension(n, axis) if axis in axes else n for axis, n in enumerate(shape))


@dataclass(frozen=True, eq=False)
class Operand:
    """An input or a constant. Without `values` it is noise between `low` and `high`."""

    shape: tuple[int, ...]
    dtype: np.dtype = F32
    low: float | None = None
    high: float | None = None
    is_constant: bool = False
    values: np.ndarray | None = None

    def array(self, random):
        if self.values is not None:
            return self.values
        shape, kind = tuple(map(int, self.shape)), self.dtype.kind
        usual = {"f": (-1, 1), "i": (-9, 9), "u": (0, 19), "b": (0, 1)}[kind]
        low, high = usual if self.low is None else (self.low, self.high)
        if kind == "f":
            return np.asarray(random.uniform(low, high, shape), self.dtype)
        return np.asarray(random.integers(low, high, shape, self.dtype, endpoint=True))


def given(shape, dtype=F32, low=None, high=None):
    """Noise that arrives at run time."""
    return Operand(tuple(shape), np.dtype(dtype), low, high)


def fixed(shape, dtype=F32, low=None, high=None):
    """Noise that is part of the graph."""
    return Operand(tuple(shape), np.dtype(dtype), low, high, is_constant=True)


def exactly(values, dtype=F32, is_constant=False):
    values = np.asarray(values, dtype)
    return Operand(values.shape, values.dtype, is_constant=is_constant, values=values)


def number(value, dtype=F32):
    return constant(np.asarray(value, dtype))


def build(wire, *operands, seed=0):
    """The graph that an operator, or a function of values, makes of operands; and its inputs."""
    random = np.random.default_rng(seed)
    values, inputs, arrays = [], [], []
    for operand in operands:
        array = operand.array(random)
        if operand.is_constant:
            values.append(constant(array))
        else:
            values.append(Value(TensorType(operand.shape, operand.dtype), f"x{len(inputs)}"))
            inputs.append(values[-1])
            arrays.append(array)
    results = apply_all(wire, *values) if isinstance(wire, Op) else wire(*values)
    results = [results] if isinstance(results, Value) else results
    return Graph(inputs, {f"y{n}": each for n, each in enumerate(results)}), arrays


def evaluate(graph, arrays):
    """The outputs, from each layer's reference in turn."""
    known = dict(zip(graph.inputs, arrays, strict=True))

    def array(value):
        return known[value] if value.constant is None else value.constant.array()

    for layer in graph.layers():
        types = [value.type for value in layer.outputs]
        results = layer.op.evaluate([array(value) for value in layer.inputs], types)
        known.update(zip(layer.outputs, results, strict=True))
    return [array(value) for value in graph.outputs.values()]


def assert_close(actual, expected):
    """Floats may differ by the rounding of sums as large as the largest element; others not."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, wide = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    tolerance = 2e-3 if expected.dtype == F16 else 1e-5
    np.testing.assert_allclose(actual, wide, rtol=0, atol=tolerance * scale)
