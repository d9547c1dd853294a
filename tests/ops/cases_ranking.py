"""Top-k, Unique, non-max suppression and detection, whose kernels take the best elements first."""

import math
from dataclasses import replace

import numpy as np

from sartor.ir import apply_all
from sartor.ops import DetectionPostProcess, TopK
from sartor.ops.core.selection import Unique
from sartor.ops.nn.suppression import NonMaxSuppression
from tests.graphs import F16, exactly, fixed, given, open_dimension, opened
from tests.ops.harness import Storage, case

INF, NAN = math.inf, math.nan
LAYOUTS = Storage.INSET, Storage.TRANSPOSED, Storage.STEPPED
ODD_FLOATS = [1, NAN, -0.0, -INF, 0, INF, -NAN, -1e-30, 1, -INF, -0.0, 3e38, -2]


def extremes(dtype):
    """A row in which the least and the greatest value of the type both repeat."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return exactly([low, high, 5, low, low + 1, high - 1, high, 0, low] * 2, dtype)


TOP_K = [
    case("TopK", TopK(1, 7), given((5, 1000))),
    *case("TopK-middle", TopK(1, 3, True, np.int32), given((2, 37, 3))).stored(*LAYOUTS),
    case("TopK-all", TopK(0, 70), given((70,), np.int8)),
    case("TopK-one-block", TopK(1, 16, True), given((3, 16), np.uint8, 0, 255)),
    case("TopK-of-one", TopK(1, 1), given((3, 1), F16)),
    case("TopK-none", TopK(1, 0), given((3, 9))),
    case("TopK-no-rows", TopK(1, 2), given((0, 9))),
    case("TopK-ascending", TopK(0, 40, dtype=np.int16), exactly(np.arange(600) // 7)),
    case("TopK-open", TopK(1, open_dimension(20, 2)), given(opened((3, 65), 0, 1), np.int16)),
    case("TopK-open-columns", TopK(0, 2), given(opened((21, 5), 0, 1))),
    *(case(f"TopK-nan-{x}", TopK(0, 13, x), exactly(ODD_FLOATS)) for x in (False, True)),
    *(
        case(f"TopK-{dtype}-{least}", TopK(0, 18, least), extremes(dtype))
        for dtype, least in [("int32", False), ("uint32", True), ("int64", True), ("uint64", False)]
    ),
]


def limits(*numbers):
    return [exactly(each) for each in numbers]


def crowd(images, classes, boxes):
    """Boxes with their corners in any order, and scores of which many are equal."""
    scores = np.random.default_rng(1).integers(-5, 50, (images, classes, boxes)) / 50
    return given((images, boxes, 4)), exactly(scores)


# The second box covers exactly half of the first. The others are degenerate.
HALVES = exactly([[
    [0, 0, 2, 2], [0, 0, 1, 2], [1, 1, 1, 1], [1, 1, 1, 1], [0, NAN, 2, 2], [0, 0, 2, NAN],
    [-INF, -INF, INF, INF], [2, 2, 0, 0], [0, 0, 2, 2],
]])  # fmt: skip
RANKS = exactly([[[9, 8, 7, 7, 6, INF, 4, 3, NAN], [-INF, 1, 1, 1, 0, 0, 0, -1, -2]]])
HARD, STRICT = NonMaxSuppression(40, drops_equal=False), NonMaxSuppression(40, drops_equal=True)

SUPPRESSION = [
    case("NMS", HARD, *crowd(2, 3, 150), *limits(0.3, 0.2)),
    *case("NMS-few", replace(HARD, most=3), *crowd(2, 2, 21), *limits(0.1, 0.9)).stored(*LAYOUTS),
    case("NMS-soft", STRICT, *crowd(1, 1, 70), *limits(0.7, 0.1, 0.25)),
    case("NMS-soft-negative", STRICT, *crowd(1, 1, 19), *limits(1, -INF, 0.1)),
    case("NMS-softness-0", STRICT, *crowd(1, 1, 70), *limits(0.3, 0.1, 0)),
    case("NMS-equal-stays", HARD, HALVES, RANKS, *limits(0.5, -INF)),
    case("NMS-equal-goes", STRICT, HALVES, RANKS, *limits(0.5, -INF)),
    case("NMS-no-overlap-allowed", STRICT, HALVES, RANKS, *limits(0, 0)),
    case("NMS-nothing-scores", HARD, *crowd(2, 3, 150), *limits(0.3, 1)),
    case("NMS-keeps-none", replace(HARD, most=0), *crowd(1, 2, 5), *limits(0.3, 0)),
    case("NMS-no-boxes", HARD, *crowd(1, 2, 0), *limits(0.3, 0)),
    case("NMS-no-classes", HARD, *crowd(1, 0, 5), *limits(0.3, 0)),
    case(
        "NMS-open",
        replace(HARD, most=open_dimension(6, 3)),
        given((open_dimension(2, 0), open_dimension(45, 2), 4)),
        given(opened((2, 3, 45), 0, 1, 2)),
        *limits(0.3, 0.5),
    ),
]

SSD = DetectionPostProcess(20, 25, 0.3, 0.4, (10, 10, 5, 5))


def detect(name, anchors=90, columns=21, scores=None, **changes):
    """Scores have few distinct values, as those of a quantized model do."""
    op, shape = replace(SSD, **changes), (1, anchors, columns)
    if scores is None and type(anchors) is int:
        scores = exactly(np.random.default_rng(2).integers(0, 40, shape) ** 3 / 40**3)
    places = (fixed if type(anchors) is int else given)((anchors, 4), low=0.1, high=0.9)
    operands = given((1, anchors, 5), low=-3, high=3), scores or given(shape), places
    return case(f"Detection-{name}", lambda *x: apply_all(op, *x)[:4], *operands)


ODD_SCORES = exactly([[[NAN, 1], [-INF, -INF], [0.5, INF], [0.5, 0.5]]])
DETECTION = [
    detect("fast"),
    *detect("three-classes", columns=20, classes_per_box=3).stored(*LAYOUTS),
    detect("too-many-classes", columns=2, classes=2, classes_per_box=3),
    detect("regular", most_per_class=100),
    *detect("two-of-each", most_per_class=2, most_detections=45).stored(*LAYOUTS),
    detect("nothing-scores", least_score=2),
    detect("keeps-none", most_detections=0),
    *(
        each
        for name, most in [("fast", None), ("regular", 3)]
        for each in (
            detect(f"{name}-open", open_dimension(37, 1), most_per_class=most),
            detect(f"{name}-no-anchors", 0, most_per_class=most),
            detect(
                f"{name}-nan", 4, 2, ODD_SCORES, classes=2, least_score=-INF, most_per_class=most
            ),
        )
    ),
]

UNIQUE = [
    case("Unique", Unique(0, sorts=True), given((200,), np.int64, -40, 40)),
    *case("Unique-unsorted", Unique(0, sorts=False), given((50,), np.int8)).stored(*LAYOUTS),
    case("Unique-nan", Unique(0, sorts=True), exactly(ODD_FLOATS)),
    case("Unique-extremes", Unique(0, sorts=False), extremes(np.int32)),
    case("Unique-bool", Unique(0, sorts=True), given((20,), bool)),
    case("Unique-one", Unique(0, sorts=True), given((1,), F16)),
    case("Unique-empty", Unique(0, sorts=True), given((0,))),
    case("Unique-open", Unique(0, sorts=False), given(opened((33,), 0), np.uint8)),
]

CASES = [*TOP_K, *UNIQUE, *SUPPRESSION, *DETECTION]
