"""RoiAlign and RoiPool."""

import numpy as np

from sartor.ops import RegionPool, RegionPooling
from tests.graphs import F16, exactly, given, open_dimension, opened
from tests.ops.harness import Storage, case

AVERAGE = RegionPooling.AVERAGE
LAYOUTS = Storage.INSET, Storage.TRANSPOSED, Storage.STEPPED
# They are ordinary, the whole image, partly and wholly outside it, a point, and inside out.
BOXES = exactly([
    [1.3, 2.2, 8.6, 6.5], [0, 0, 11, 9], [-4.5, -2.5, 5.5, 15], [30, 30, 40, 33], [3, 3, 3, 3],
    [9, 7, 2, 1],
])  # fmt: skip
REGIONS = BOXES, exactly([0, 1, 1, 0, 1, 0], np.int64)
IMAGES = given((2, 9, 11, 19))
COUNT = open_dimension(5, 9)

CASES = [
    *(
        case(f"RegionPool-{x.value}", RegionPool(x, (3, 2)), IMAGES, *REGIONS)
        for x in RegionPooling
    ),
    *case(
        "RegionPool-shifted", RegionPool(AVERAGE, (2, 4), 0.7, 2, False), IMAGES, *REGIONS
    ).stored(*LAYOUTS),
    case("RegionPool-one-pixel", RegionPool(AVERAGE, (1, 1)), given((2, 1, 1, 1), F16), *REGIONS),
    case("RegionPool-long-sums", RegionPool(AVERAGE, (1, 1), samples=150), IMAGES, *REGIONS),
    case(
        "RegionPool-no-boxes", RegionPool(AVERAGE, (2, 2)), IMAGES, given((0, 4)), given((0,), int)
    ),
    *(
        case(
            f"RegionPool-open-{pooling.value}",
            RegionPool(pooling, (2, 3), 0.5),
            given(opened((2, 7, 6, 21), 0, 1, 2, 3)),
            given((COUNT, 4), low=-2, high=15),
            given((COUNT,), np.int32, 0, 1),
        )
        for pooling in (AVERAGE, RegionPooling.MAX)
    ),
]
