"""Local response normalization."""

from __future__ import annotations

from collections.abc import Iterable

from sartor.frontends.importer.compose.arithmetic import binary, fold, scaled, unary, with_number
from sartor.frontends.importer.compose.operands import resolve_axes
from sartor.frontends.importer.compose.shapes import pad, sliced
from sartor.ir import Value
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require, require_kind


def local_response_norm(
    x: Value, axes: Iterable[int], reach: tuple[int, int], bias: float, alpha: float, beta: float
) -> Value:
    """Computes x / (bias + alpha * sum of squares) ** beta.

    The sum is over a window on `axes`. `reach` says how far it extends before and after each
    element.
    """
    require_kind("f", x.type)
    require(min(reach) >= 0, "the window must not be empty")
    sums = unary(UnaryFunction.SQUARE, x)
    for axis in resolve_axes(axes, x.type.rank):
        size = x.shape[axis]
        before, after = (int(min(each, size)) for each in reach)
        sums = pad(sums, [(before, after) if a == axis else (0, 0) for a in range(x.type.rank)])
        views = [sliced(sums, {axis: slice(at, at + size)}) for at in range(before + after + 1)]
        sums = fold(BinaryFunction.ADD, *views)
    base = with_number(BinaryFunction.ADD, scaled(sums, alpha), bias)
    return binary(BinaryFunction.MUL, x, with_number(BinaryFunction.POW, base, -beta))
