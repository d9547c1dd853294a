"""Operators that make tensors from attributes and shapes."""

import numpy as np

from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.arithmetic import reduce
from sartor.frontends.importer.compose.operands import arange, integers, scalar
from sartor.frontends.importer.nodes import Integers, TypeName, Weights
from sartor.frontends.onnx.registry import operator
from sartor.ir import Constant, TensorType, Value
from sartor.ops import Reduction
from sartor.ops.base import require
from sartor.ops.core.sizes import shape_of

operator("Range", ignores=["stash_type"])(arange)


def _literal(contents: float | tuple[float, ...], kind: TypeName) -> Value:
    """Makes a constant from an attribute's numbers.

    It is derived from their bytes, so every build of the graph finds the same constant, even a long
    one.
    """
    shape = (len(contents),) if isinstance(contents, tuple) else ()
    flat = Constant.derived(np.frombuffer, np.array(contents, kind).tobytes(), kind)
    array = Constant.derived(np.reshape, flat, shape)
    return Value(TensorType(shape, np.dtype(kind)), constant=array)


@operator("Constant")
def constant(
    *,
    sparse_value: Weights | None = None,
    value: Weights | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: Integers | None = None,
) -> Value:
    given = [each.value() for each in (value, sparse_value) if each is not None]
    given += [_literal(x, "float32") for x in (value_float, value_floats) if x is not None]
    given += [_literal(x, "int64") for x in (value_int, value_ints) if x is not None]
    require(len(given) == 1, "it must have exactly one value")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Weights | None = None) -> Value:
    element = shapes.reshape(value.value(), ()) if value else scalar(0, np.dtype(np.float32))
    return shapes.broadcast(element, integers(shape, "the shape"))


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return shapes.sliced(shape_of(x), {0: slice(start, end)})


@operator("Size")
def size(x: Value) -> Value:
    return reduce(Reduction.PRODUCT, shape_of(x), [0], keep=False)
