"""Float sums whose error must not grow with their length, in every kind of fold.

Equal terms round the same way at each step, so a running sum of this many is off by about 2e-4.
"""

import numpy as np

from sartor import ops
from sartor.ir import apply_all
from tests.graphs import Operand, given, opened, sliding
from tests.ops.harness import Storage, case

LONG = 20_003
SIDE = 141  # of a square with about as many elements
SUM, MEAN = ops.Reduction.SUM, ops.Reduction.MEAN


def filled(shape, value=0.7, is_constant=False, first=None):
    """`first` takes the place of the first element."""
    values = np.full(tuple(map(int, shape)), value, np.float32)
    values.flat[0] = value if first is None else first
    return Operand(shape, values.dtype, is_constant=is_constant, values=values)


def ones(shape):
    return filled(shape, 1, is_constant=True)


def mean_pool(window):
    return ops.Pool(ops.Pooling.AVERAGE, window, sliding())


CASES = [
    case("long-sum-along", ops.Reduce(SUM, (1,)), filled((2, 16 * LONG))),
    case("long-sum-across", ops.Reduce(SUM, (0,)), filled((LONG, 19))),
    case("long-sum-open", ops.Reduce(MEAN, (1, 2)), filled(opened((1, SIDE, SIDE, 3), 1, 2))),
    *case("long-sum-short-rows", ops.Reduce(SUM, (0, 1)), filled(opened((LONG, 17), 1))).stored(
        Storage.INSET
    ),
    case("long-sum-infinite", ops.Reduce(SUM, (0,)), filled((LONG, 3), first=np.inf)),
    case("long-softmax", ops.Softmax(0), filled((LONG, 2), first=1)),
    case("long-running-sum", ops.Cumulative(0), filled((16 * LONG, 1))),
    case("long-running-sum-open", ops.Cumulative(0, reverse=True), filled(opened((LONG, 19), 0))),
    case(
        "long-scattered-sum",
        lambda *operands: apply_all(ops.ScatterND(SUM), *operands)[0],
        filled((2, 3)),
        given((LONG, 1), np.int64, 1, 1),
        filled((LONG, 3)),
    ),
    case("long-window", mean_pool((SIDE, SIDE)), filled((1, SIDE + 1, SIDE + 1, 5))),
    case("long-window-tall", mean_pool((LONG // 3, 3)), filled((1, LONG // 3, 5, 5))),
    case("long-window-planar", mean_pool((LONG // 3, 3)), filled((1, LONG // 3, 21, 1))),
    case("long-depthwise", ops.Conv(groups=3), filled((1, 1, LONG + 1, 3)), ones((1, LONG, 1, 3))),
    case("long-product", ops.MatMul(), filled((3, LONG)), ones((LONG, 5))),
    case("long-product-one-row", ops.MatMul(), filled((1, LONG), first=-np.inf), ones((LONG, 5))),
    case(
        "long-product-open",
        ops.MatMul(),
        filled(opened((3, LONG), 1)),
        filled(opened((1, LONG, 5), 1), 1),
    ),
    case("long-convolution", ops.Conv(), filled((1, 81, 82, 3)), ones((81, 81, 3, 2))),
    case("long-convolution-3x3", ops.Conv(), filled((1, 6, 6, 2200)), ones((3, 3, 2200, 16))),
]
