"""Sizes that kernels write out keep all 64 bits, even where kernels count indices in 32."""

import pytest

from sartor.ops.core.sizes import Range, Sizes
from tests.graphs import F32, open_dimension
from tests.ops.harness import case, check
from tests.targets import EMULATED, start_or_skip

SIZE, COUNT = open_dimension(7, 10), open_dimension(37, 11)


@pytest.fixture(scope="module", params=["cpu", *EMULATED])
def backend(request):
    return start_or_skip(request.param)


@pytest.mark.parametrize(
    "op",
    [
        Sizes((SIZE * 2**33 + 1, -SIZE * COUNT * 2**30, SIZE * 2**50 // COUNT), (3,)),
        Sizes((SIZE * 2**33, 2**40), (2,), F32),
        Range(SIZE * 2**40, -SIZE * 2**31, COUNT),
    ],
    ids=["integers", "floats", "range"],
)
def test_sizes_beyond_32_bits_are_written_whole(backend, op):
    check(backend, case("wide", op))
