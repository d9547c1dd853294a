"""The scatters and NonZero, whose kernels write at places that follow from the data."""

import math

import numpy as np

from sartor.ir import apply, apply_all
from sartor.ops import Reduction, ScatterElements, ScatterND
from sartor.ops.core.selection import NonZero
from tests.graphs import F16, F32, exactly, fixed, given, opened, relu
from tests.ops.harness import Storage, case

I32, I64 = np.int32, np.int64
LAYOUTS = Storage.INSET, Storage.TRANSPOSED, Storage.STEPPED


def scatter(op):
    """Leaves out the outputs that are only working memory."""
    return lambda *operands: apply_all(op, *operands)[0]


def rows(name, reduction, dtype=F32, low=None, high=None):
    """Eleven rows go to five places, so some must meet."""
    x, updates = (given((count, 19), dtype, low, high) for count in (5, 11))
    op = scatter(ScatterND(reduction))
    return case(f"ScatterND-{name}", op, x, given((11, 1), I64, -5, 4), updates)


def whole_range(dtype):
    return dtype, np.iinfo(dtype).min, np.iinfo(dtype).max


CASES = [
    rows("last-wins", None),
    *rows("last-wins", None, np.int8).stored(*LAYOUTS),
    *(rows(each.value, each) for each in Reduction),
    *(rows(f"{each.value}-bool", each, bool) for each in Reduction),
    *(rows(f"{each.value}-int8", each, *whole_range(np.int8)) for each in Reduction),
    *(rows(f"{each.value}-float16", each, F16) for each in (Reduction.SUM, Reduction.PRODUCT)),
    rows("Mean-int64", Reduction.MEAN, *whole_range(I64)),
    rows("Mean-uint64", Reduction.MEAN, *whole_range(np.uint64)),
    case(
        "ScatterND-elements-open",
        ScatterND(),
        given(opened((4, 6), 0, 1)),
        given((*opened((7, 3), 0), 2), I32, -4, 3),
        given(opened((7, 3), 0)),
    ),
    case("ScatterND-one-row", ScatterND(), fixed((3, 4)), exactly([2, -1], I64), given(())),
    case("ScatterND-no-rows", ScatterND(), given((3, 4)), given((0, 1), I64), given((0, 4))),
    case(
        "ScatterND-between-layers",
        lambda x, places, updates: relu(apply(ScatterND(Reduction.MIN), relu(x), places, updates)),
        given((3, 5000)),
        fixed((4, 1), np.uint8, 0, 2),
        given((4, 5000)),
    ),
    *(
        case(
            f"ScatterND-{each.value}-not-finite",
            scatter(ScatterND(each)),
            exactly([1, math.nan, 2, 3]),
            exactly([[0], [0], [1], [2], [2], [3], [3]], I64),
            exactly([math.nan, 5, 1, math.inf, 1, math.inf, -math.inf]),
        )
        for each in (Reduction.SUM, Reduction.MAX, Reduction.MIN)
    ),
    *(
        case(
            f"ScatterElements-{axis}-{reduction and reduction.value}",
            scatter(ScatterElements(reduction, axis)),
            given(opened((4, 5, 21), 1)),
            given((3, 4, 18), I64, -4, 3),
            given((3, 4, 18)),
        )
        for axis, reduction in enumerate([None, Reduction.MEAN, None])
    ),
    case("NonZero", NonZero(), given((3, 1, 37), bool)),
    *case("NonZero", NonZero(), given((5, 7), I64, -1, 1)).stored(*LAYOUTS),
    case("NonZero-open", NonZero(), given(opened((4, 9), 0, 1), np.uint8, 0, 1)),
    case("NonZero-floats", NonZero(), exactly([0, -0.0, math.nan, 0.5, -math.inf])),
    case("NonZero-none", NonZero(), exactly([[0, 0]])),
    case("NonZero-scalar", NonZero(), exactly(2)),
    case("NonZero-empty", NonZero(), given((0, 3))),
]
