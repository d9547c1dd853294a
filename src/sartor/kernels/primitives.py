"""The four primitives that every operator lowers to.

A primitive says what to compute, never in what order. Its `store` is an expression of the axes
`axis(0)`, `axis(1)`..., which run over `shape`, so it holds the whole epilogue. No primitive reads
what it writes. Sizes are ints, some of them open, until `generalise` makes those parameters.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import Enum
from typing import Any

from sartor.ir import is_one
from sartor.kernels import expr, maths
from sartor.kernels.expr import Expr, index, literal, symbol
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store, Tensor

Sizes = tuple[Any, ...]


@functools.cache
def axis(number: int) -> Expr:
    return symbol(f"axis{number}")


def axes(shape: Sizes) -> tuple[Expr, ...]:
    """An index that runs over `shape`."""
    return tuple(index(0) if is_one(size) else axis(number) for number, size in enumerate(shape))


def folded(scalar: Scalar, number: int = 0) -> Expr:
    """Stands for the result of a primitive's `number`-th fold."""
    return symbol(f"folded{number}", scalar)


class Combine(Enum):
    """How a fold takes in one more term."""

    SUM = "sum"
    PRODUCT = "product"
    MAX = "max"  # passes over NaN
    MIN = "min"
    MAX_OR_NAN = "max_or_nan"
    MIN_OR_NAN = "min_or_nan"

    def identity(self, scalar: Scalar) -> Expr:
        match self:
            case Combine.SUM | Combine.PRODUCT:
                return literal(int(self is Combine.PRODUCT), scalar)
            case Combine.MAX | Combine.MAX_OR_NAN:
                return literal(scalar.lowest, scalar)
        return literal(scalar.highest, scalar)

    def __call__(self, total: Expr, term: Expr) -> Expr:
        match self:
            case Combine.SUM:
                return total + term
            case Combine.PRODUCT:
                return total * term
            case Combine.MAX:
                return expr.maximum(total, term)
            case Combine.MIN:
                return expr.minimum(total, term)
            case Combine.MAX_OR_NAN:
                return maths.maximum_or_nan(total, term)
        return maths.minimum_or_nan(total, term)


@dataclass(frozen=True)
class Map:
    """One store for each index of `shape`."""

    shape: Sizes
    store: Store


@dataclass(frozen=True)
class Fold:
    combine: Combine
    term: Expr


@dataclass(frozen=True)
class Reduce:
    """Folds over the `reduced` axes, one after the other, and then stores.

    Fold `n` is known to later folds and to the store as `folded(type, n)`. If the store's address
    depends on a reduced axis, as softmax's does, it is made for every index of `shape`.
    """

    shape: Sizes
    reduced: tuple[bool, ...]
    folds: tuple[Fold, ...]
    store: Store


@dataclass(frozen=True)
class WindowAxis:
    """A window along one axis: tap `t` of output `i` is input `i*stride + t*dilation - padding`."""

    taps: Any = 1
    stride: Any = 1
    dilation: Any = 1
    padding: Any = 0

    def start(self, output: Any) -> Any:
        return output * self.stride - self.padding

    @property
    def span(self) -> Any:
        return (self.taps - 1) * self.dilation + 1

    def taps_within(self, output: expr.Size, size: expr.Size) -> tuple[Expr, Expr]:
        """The range of the taps of `output` that lie inside an input of this size."""
        start = index(self.start(output))
        first = (expr.maximum(-start, 0) + self.dilation - 1) // self.dilation
        stop = (expr.maximum(size - start, 0) + self.dilation - 1) // self.dilation
        return first, expr.minimum(stop, self.taps)


@dataclass(frozen=True)
class Window:
    """A fold over a sliding window, channel by channel. Taps outside the source are left out.

    Each tap contributes `term`, an expression of `tapped(type)`, times its weight if there are any.
    Integer weights are int8 or int16, and their term is an int32 that fits 16 bits.
    """

    shape: Sizes  # batch, height, width, channels
    source: Tensor  # batch, height, width, channels
    rows: WindowAxis
    columns: WindowAxis
    combine: Combine
    term: Expr
    weights: Tensor | None  # rows, columns, channels
    initial: Expr  # may depend on the channel
    store: Store  # of `folded(initial.type)`


def tapped(scalar: Scalar) -> Expr:
    """Stands for one element of a window."""
    return symbol("tapped", scalar)


@dataclass(frozen=True)
class Contract:
    """Sums of products over taps and depth. Taps outside the source are left out.

    A matrix product is a row of pixels with one tap. Batch and group each pick their own source
    and weights; weights that all of the batch shares have size 1 on that axis.

    Integers are summed in int32. The source is int8, uint8 or int16, and less its zero point it
    fits 16 bits. The weights are int8 or int16.
    """

    shape: Sizes  # batch, height, width, groups, channels of a group
    source: Tensor  # batch, height, width, groups, depth
    rows: WindowAxis
    columns: WindowAxis
    weights: Tensor  # batch, groups, rows, columns, depth, channels of a group
    initial: Expr  # may depend on the group and the channel
    store: Store  # of `folded(initial.type)`
    zero_point: int = 0  # taken from each element of the source


Primitive = Map | Reduce | Window | Contract
