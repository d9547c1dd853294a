"""The random operators, which must draw the same numbers on every back end."""

import math

import numpy as np

from sartor.ops.core.randomness import Distribution, Multinomial, Random
from tests.graphs import F16, F32, exactly, given, open_dimension, opened
from tests.ops.harness import Storage, case

INF, NAN = math.inf, math.nan
I32, I64 = np.dtype(np.int32), np.dtype(np.int64)
LAYOUTS = Storage.INSET, Storage.TRANSPOSED, Storage.STEPPED
UNIFORM, NORMAL = Distribution.UNIFORM, Distribution.NORMAL
KEY = exactly([0xFEDCBA9876543210, 2**32 + 5, 2**63 + 1], np.uint64)
ODD_LOGITS = exactly([[NAN, 0, INF, -INF, 1, -200], [NAN, -INF, INF] * 2, [3e38, -3e38, 3e38] * 2])


CASES = [
    case("Random-uniform", Random(UNIFORM, (3, 701), F32), KEY, ulps=0),
    case("Random-normal", Random(NORMAL, (20_000,), F32), KEY, ulps=4),
    *case("Random-seeded", Random(UNIFORM, (2, 5, 7), F32, (3, 2**64 - 1)), KEY).stored(*LAYOUTS),
    case("Random-float16", Random(UNIFORM, (9000,), F16), KEY, ulps=0),
    case("Random-scalar", Random(NORMAL, (), F32), KEY),
    case("Random-empty", Random(NORMAL, (0, 3), F32), KEY),
    case("Random-open", Random(NORMAL, opened((2, 3, 19), 0, 2), F32), KEY),
    case("Multinomial", Multinomial(50, I64), KEY, given((3, 300), low=-5, high=5)),
    *case("Multinomial-seeded", Multinomial(5, I32, (7,)), KEY, given((2, 16))).stored(*LAYOUTS),
    case("Multinomial-not-finite", Multinomial(40, I32), KEY, ODD_LOGITS),
    case("Multinomial-one-class", Multinomial(3, I32), KEY, given((2, 1), F16)),
    case("Multinomial-no-draws", Multinomial(0, I32), KEY, given((2, 4))),
    case(
        "Multinomial-open",
        Multinomial(open_dimension(9, 2), I32),
        KEY,
        given(opened((2, 37), 0, 1)),
    ),
]
