"""Winograd's minimal filters for three taps, as Lavin and Gray give them for convolutions.

Along one axis, `outputs` results take `outputs + 2` products: of the inputs turned `inward` with
the weights times `filters`. The products turned `outward` are the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sartor.backends.cpu.schedules.contract.packing import viewed
from sartor.ir import Array, Layout, ceil_div
from sartor.kernels.expr import Expr, fma

TAPS = 3
Along = Callable[..., Sequence[Expr]]


@dataclass(frozen=True)
class Transform:
    outputs: int
    filters: tuple[tuple[float, float, float], ...]
    inward: Along = field(repr=False)
    outward: Along = field(repr=False)
    shift: int = 0  # the results of both axes are 2**shift times too large

    @property
    def inputs(self) -> int:
        return self.outputs + TAPS - 1

    @property
    def points(self) -> int:
        return self.inputs**2


def both_ways(along: Along, square: Sequence[Sequence[Expr]]) -> list[Sequence[Expr]]:
    columns = [along(*column) for column in zip(*square, strict=True)]
    return [along(*row) for row in zip(*columns, strict=True)]


def _inward_2(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a - c, b + c, c - b, b - d


def _outward_2(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a + b + c, b - c - d


# Patches of 4 interpolate at 0, at plus and minus these two, and at infinity. With the usual 1 and
# 2, the largest rounding error is five times as large.
NEAR, FAR = 5 / 8, 3 / 2


def _inward_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> Sequence[Expr]:
    def end(low: Expr, middle: Expr, high: Expr) -> Expr:
        return fma(low, (NEAR * FAR) ** 2, fma(middle, -(NEAR**2 + FAR**2), high))

    def pair(point: float, other: float) -> Sequence[Expr]:
        even, odd = fma(c, -(other**2), e), fma(b, -(other**2), d)
        return fma(odd, point, even), fma(odd, -point, even)

    return end(a, c, e), *pair(NEAR, FAR), *pair(FAR, NEAR), end(b, d, f)


def _outward_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> Sequence[Expr]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return (
        a + even + far_even,
        fma(far_odd, FAR, odd * NEAR),
        fma(far_even, FAR**2, even * NEAR**2),
        fma(far_odd, FAR**3, fma(odd, NEAR**3, f)),
    )


def _filter_4(point: float, other: float) -> tuple[float, float, float]:
    scale = 1 / (2 * point**2 * (point**2 - other**2))
    return scale, scale * point, scale * point**2


BY_2 = Transform(
    2, ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)), _inward_2, _outward_2
)
BY_4 = Transform(
    4,
    (
        ((NEAR * FAR) ** -2, 0, 0),
        *(_filter_4(*each) for each in ((NEAR, FAR), (-NEAR, FAR), (FAR, NEAR), (-FAR, NEAR))),
        (0, 0, 1),
    ),
    _inward_4,
    _outward_4,
)
# Exact: bytes turned inward fit 11 bits, and their doubled filters 12.
WHOLE_BY_2 = Transform(2, ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), _inward_2, _outward_2, 2)
MOST_WHOLE_DEPTH = 2**31 // (4 * TAPS**2 * 255 * 128)  # so that four times a sum fits an int32


def transformed_weights(array: Array, layout: Layout, transform: Transform, width: int) -> Array:
    """By block of `width` channels, point, depth and channel. The last block is filled with 0."""
    *_, depth, channels = layout.shape
    blocks = ceil_div(channels, width)
    padded = np.zeros((TAPS**2, depth, blocks * width), np.float32)
    padded[..., :channels] = viewed(array, layout).reshape(TAPS**2, depth, channels)
    by_block = padded.reshape(TAPS**2, depth, blocks, width).transpose(2, 0, 1, 3)
    filters = np.kron(transform.filters, transform.filters).astype(np.float32)
    result = np.einsum("pt,btx->bpx", filters, by_block.reshape(blocks, TAPS**2, -1))
    return np.asarray(result, np.int16 if transform.shift else np.float32)
