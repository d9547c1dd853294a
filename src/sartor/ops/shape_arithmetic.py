"""Works out small integer tensors, such as shapes, as symbolic sizes and not by kernels.

The importers use it to read the operands that decide shapes. A pass folds whatever they leave.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sartor import ops
from sartor.ir import Layer, Value
from sartor.ir.constant import SMALL
from sartor.ir.substitution import symbols_in
from sartor.ir.symbolic import (
    is_moderate,
    is_symbolic,
    one_if_less,
    size_max,
    size_min,
    size_select,
)
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.core.reductions import value_range
from sartor.ops.core.sizes import Range, Sizes, sizes_tensor
from sartor.ops.core.views import Movement
from sartor.support.errors import InputError

Elements = tuple[int, ...]  # in row-major order. A bool is 0 or 1


def holds_sizes(value: Value) -> bool:
    """Returns whether a tensor is few enough plain integers to be followed one by one."""
    type = value.type
    is_plain = type.dtype.kind in "biu" and type.quantization is None
    return is_plain and not is_symbolic(*type.shape) and type.size <= SMALL


def _unequal(a: int, b: int) -> int:
    return one_if_less(a, b) + one_if_less(b, a)


def _toward_zero(a: int, b: int) -> int:
    """Divides as kernels do. Sizes are seldom negative, so their signs become guards."""
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_BINARY: dict[BinaryFunction, Callable[[int, int], int]] = {
    BinaryFunction.ADD: operator.add,
    BinaryFunction.SUB: operator.sub,
    BinaryFunction.MUL: operator.mul,
    BinaryFunction.DIV: _toward_zero,
    BinaryFunction.REMAINDER: lambda a, b: a - _toward_zero(a, b) * b if b else 0,
    BinaryFunction.FLOOR_DIV: lambda a, b: a // b if b else 0,
    BinaryFunction.FLOOR_MOD: lambda a, b: a % b if b else 0,
    BinaryFunction.MIN: size_min,
    BinaryFunction.MAX: size_max,
    BinaryFunction.LESS: one_if_less,
    BinaryFunction.GREATER: lambda a, b: one_if_less(b, a),
    BinaryFunction.LESS_EQUAL: lambda a, b: 1 - one_if_less(b, a),
    BinaryFunction.GREATER_EQUAL: lambda a, b: 1 - one_if_less(a, b),
    BinaryFunction.EQUAL: lambda a, b: size_max(1 - _unequal(a, b), 0),
    BinaryFunction.NOT_EQUAL: lambda a, b: size_min(_unequal(a, b), 1),
}
_LOGICAL: dict[object, Callable[..., int]] = {
    BinaryFunction.AND: size_min,
    BinaryFunction.OR: size_max,
    UnaryFunction.NOT: lambda a: 1 - a,
}
_UNARY: dict[UnaryFunction, Callable[[int], int]] = {
    UnaryFunction.NEG: operator.neg,
    UnaryFunction.ABS: abs,
}
_REDUCTIONS: dict[Reduction, Callable[[int, int], int]] = {
    Reduction.SUM: operator.add,
    Reduction.PRODUCT: operator.mul,
    Reduction.MAX: size_max,
    Reduction.MIN: size_min,
}


def _function_of(layer: Layer) -> Callable[..., int] | None:
    """Returns what an element-wise layer does to one element of each input."""
    op, is_bool = layer.op, layer.outputs[0].type.dtype.kind == "b"
    if isinstance(op, ops.Binary | ops.Unary):
        tables: Any = _BINARY | _UNARY | (_LOGICAL if is_bool else {})
        return tables.get(op.function)  # type: ignore[no-any-return]
    if isinstance(op, ops.Cast):
        return (lambda a: size_min(abs(a), 1)) if is_bool else lambda a: a
    return size_select if isinstance(op, ops.Select) else None


def is_followed(layer: Layer) -> bool:
    """Returns whether `evaluate` knows the layer."""
    op = layer.op
    if not layer.outputs or not all(map(holds_sizes, (*layer.inputs, *layer.outputs))):
        return False
    if isinstance(op, Sizes | Range):
        return True
    if isinstance(op, ops.Gather):
        return layer.inputs[1].constant is not None
    if isinstance(op, ops.Reduce):
        return op.reduction in _REDUCTIONS and layer.output.type.size == 1
    return not symbols_in(op) if isinstance(op, Movement) else _function_of(layer) is not None


def evaluate(layer: Layer, inputs: Sequence[Elements]) -> list[Elements] | None:
    """Returns the elements of each output, or None if only a kernel can compute them.

    That is so if they would not fit their type, or are too large for a run's arithmetic on sizes.
    """
    op = layer.op
    if isinstance(op, Movement | ops.Gather):
        return _moved(layer, inputs)
    result: Elements
    if isinstance(op, Sizes):
        result = op.elements
    elif isinstance(op, Range):
        result = tuple(op.start + op.step * place for place in range(op.count))
    elif isinstance(op, ops.Reduce):
        if not inputs[0]:
            return None
        result = (functools.reduce(_REDUCTIONS[op.reduction], inputs[0]),)
    else:
        function, shape = _function_of(layer), layer.output.shape
        assert function is not None
        columns = (
            [elements[place] for place in np.broadcast_to(_places(value), shape).flat]
            for value, elements in zip(layer.inputs, inputs, strict=True)
        )
        result = tuple(map(function, *columns))
    if not all(map(is_moderate, result)):
        return None
    lowest, highest = map(int, value_range(layer.output.type.dtype))
    return [result] if all(lowest <= each <= highest for each in result) else None


def _places(value: Value, first: int = 0) -> Any:
    return np.arange(first, first + math.prod(value.shape)).reshape(value.shape)


def _moved(layer: Layer, inputs: Sequence[Elements]) -> list[Elements]:
    """Runs the operator's reference on the places of the elements, to see where each goes."""
    pool: list[int] = []
    arrays = []
    for value, elements in zip(layer.inputs, inputs, strict=True):
        arrays.append(_places(value, len(pool)))
        pool += elements
    if isinstance(layer.op, ops.Gather):
        arrays[1] = np.array(inputs[1], np.int64).reshape(layer.inputs[1].shape)
    results = layer.op.reference(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    return [tuple(pool[place] for place in np.ravel(each)) for each in results]


def _elements_of(value: Value) -> Elements | None:
    """Returns the elements of a constant, or of a tensor that is made from sizes alone."""
    if value.constant is not None:
        return tuple(map(int, value.constant.array().ravel().tolist()))
    layer = value.producer
    found = evaluate(layer, []) if layer and isinstance(layer.op, Sizes | Range) else None
    return found[0] if found else None


def as_sizes(layer: Layer) -> list[Value] | None:
    """Returns each output as a `Sizes` or a constant, if the layer reads nothing but those."""
    if all(each.constant is not None for each in layer.inputs) or not is_followed(layer):
        return None
    inputs = [found for each in layer.inputs if (found := _elements_of(each)) is not None]
    try:
        results = evaluate(layer, inputs) if len(inputs) == len(layer.inputs) else None
    except InputError:  # an index that is out of range is left to fail the run
        return None
    if results is None:
        return None
    pairs = zip(results, layer.outputs, strict=True)
    return [sizes_tensor(elements, each.shape, each.type.dtype) for elements, each in pairs]
