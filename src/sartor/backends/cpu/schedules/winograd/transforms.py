"""Winograd's minimal filtering algorithms F(2, 3) and F(4, 3), as Lavin and Gray apply them.

Along one axis, m outputs of a filter with three taps take only m + 2 multiplications. The inputs
and the weights are each transformed, the two are multiplied point by point, and the output
transform turns the products into the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sartor.backends.cpu.schedules.contract.packing import strided_view
from sartor.ir import Array, Layout, ceil_div
from sartor.kernels.expr import Expr, fma

TAPS = 3
Transform1d = Callable[..., Sequence[Expr]]


@dataclass(frozen=True)
class Transform:
    """The three transforms of one algorithm, along one axis."""

    outputs: int  # the side of a patch
    filters: tuple[tuple[float, float, float], ...]  # the matrix that transforms the weights
    input_transform: Transform1d = field(repr=False)
    output_transform: Transform1d = field(repr=False)
    shift: int = 0  # after both axes, the results are 2**shift times too large

    @property
    def inputs(self) -> int:
        return self.outputs + TAPS - 1

    @property
    def points(self) -> int:
        return self.inputs**2


def transform_2d(transform: Transform1d, square: Sequence[Sequence[Expr]]) -> list[Sequence[Expr]]:
    """Applies a transform to each column of the square, and then to each row."""
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def _input_f2(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a - c, b + c, c - b, b - d


def _output_f2(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a + b + c, b - c - d


# F(4, 3) interpolates at 0, at plus and minus these two numbers, and at infinity. With the usual 1
# and 2, the largest rounding error would be five times as large.
NEAR, FAR = 5 / 8, 3 / 2


def _input_f4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> Sequence[Expr]:
    def end(low: Expr, middle: Expr, high: Expr) -> Expr:
        return fma(low, (NEAR * FAR) ** 2, fma(middle, -(NEAR**2 + FAR**2), high))

    def pair(point: float, other: float) -> Sequence[Expr]:
        even, odd = fma(c, -(other**2), e), fma(b, -(other**2), d)
        return fma(odd, point, even), fma(odd, -point, even)

    return end(a, c, e), *pair(NEAR, FAR), *pair(FAR, NEAR), end(b, d, f)


def _output_f4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> Sequence[Expr]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return (
        a + even + far_even,
        fma(far_odd, FAR, odd * NEAR),
        fma(far_even, FAR**2, even * NEAR**2),
        fma(far_odd, FAR**3, fma(odd, NEAR**3, f)),
    )


def _filter_row_f4(point: float, other: float) -> tuple[float, float, float]:
    scale = 1 / (2 * point**2 * (point**2 - other**2))
    return scale, scale * point, scale * point**2


F2 = Transform(2, ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)), _input_f2, _output_f2)
F4 = Transform(
    4,
    (
        ((NEAR * FAR) ** -2, 0, 0),
        *(_filter_row_f4(*each) for each in ((NEAR, FAR), (-NEAR, FAR), (FAR, NEAR), (-FAR, NEAR))),
        (0, 0, 1),
    ),
    _input_f4,
    _output_f4,
)
# The integer form doubles the filter matrix to avoid halves, so it is exact. Transformed bytes of
# the input fit in 11 bits, and those of the weights in 12.
F2_INTEGER = Transform(2, ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), _input_f2, _output_f2, 2)
# Its results are four times too large, and up to this depth they still fit an int32.
MOST_INTEGER_DEPTH = 2**31 // (4 * TAPS**2 * 255 * 128)


def transformed_weights(array: Array, layout: Layout, transform: Transform, width: int) -> Array:
    """Returns the transformed weights, by block of `width` channels, point, depth and channel.

    The last block is padded with zeros.
    """
    *_, depth, channels = layout.shape
    blocks = ceil_div(channels, width)
    padded = np.zeros((TAPS**2, depth, blocks * width), np.float32)
    padded[..., :channels] = strided_view(array, layout).reshape(TAPS**2, depth, channels)
    by_block = padded.reshape(TAPS**2, depth, blocks, width).transpose(2, 0, 1, 3)
    filters = np.kron(transform.filters, transform.filters).astype(np.float32)
    result = np.einsum("pt,btx->bpx", filters, by_block.reshape(blocks, TAPS**2, -1))
    return np.asarray(result, np.int16 if transform.shift else np.float32)
