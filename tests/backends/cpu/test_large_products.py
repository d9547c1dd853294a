"""Large float products, which x86 sums in long bands and, where they are deep, in slabs."""

import numpy as np
import pytest

from sartor.backends.cpu import schedules
from sartor.backends.cpu.schedules.contract.slabs import SlabSchedule, slab_steps
from sartor.ir import apply, guards
from sartor.ops import MatMul
from tests.graphs import F16, add, fixed, given, open_dimension, relu
from tests.ops.cases_long_sums import filled, ones
from tests.ops.cases_windows import matmul
from tests.ops.harness import Prepared, Storage, case, check
from tests.targets import start_or_skip

DEEP = 4608  # enough for slabs with the panels of any instruction set that has 8 lanes or more


@pytest.fixture(params=["cpu-avx512", "cpu-avx2"])
def target(request):
    return request.param


@pytest.fixture
def chosen(monkeypatch):
    """The schedules that were planned. Planning must record no guard."""
    made, plan = [], schedules.plan

    def noting(*arguments):
        with guards.recording(recorded := guards.Guards()):
            plans = plan(*arguments)
            made.extend(each.split()[0] for each in plans)
        assert not list(recorded)
        return plans

    monkeypatch.setattr(schedules, "plan", noting)
    return made


def with_residual(rows, depth, channels):
    def wire(x, weights, bias, residual):
        return relu(add(apply(MatMul(), x, weights, bias), residual))

    operands = given((rows, depth)), fixed((depth, channels)), fixed((channels,))
    return case("residual", wire, *operands, given((rows, channels)))


@pytest.mark.parametrize(
    ("depth", "channels", "threads"), [(DEEP, 275, 1), (DEEP, 67, 3), (256, 270, 3)]
)
def test_any_number_of_rows(target, chosen, depth, channels, threads):
    backend = start_or_skip(target, threads)
    cases = [with_residual(open_dimension(n, 0), depth, channels) for n in (2, 0, 1, 11, 295)]
    kept = Prepared(backend, cases[0])  # so that kernels compile once
    for each in cases:
        check(backend, each)
    del kept
    assert any(isinstance(each, SlabSchedule) for each in chosen) == (depth == DEEP)


@pytest.mark.parametrize(
    "product",
    [
        matmul("overlapping-last-tile", (53, DEEP), (DEEP, 64)),
        matmul("staged", (13, 2 * DEEP), (2 * DEEP, 64), dtype=F16),  # its panels are half as large
        matmul("batch-of-weights", (2, 12, DEEP), (2, DEEP, 64), bias=True),
        *matmul("source", (12, DEEP), (DEEP, 64)).stored(Storage.TRANSPOSED),
        case("no-drift", MatMul(), filled((6, 16384)), ones((16384, 64))),
        case("infinite", MatMul(), filled((6, DEEP), first=np.inf), ones((DEEP, 64))),
    ],
    ids=lambda each: each.name,
)
def test_slabs(target, chosen, product):
    check(start_or_skip(target), product)
    assert any(isinstance(each, SlabSchedule) for each in chosen)


@pytest.mark.parametrize(
    ("depth", "slab"), [(1024, None), (3072, 512), (1280, 320), (1031, None), (2**15, None)]
)
def test_slabs_are_few_and_equal(depth, slab):
    assert slab_steps(depth, row_bytes=256) == slab
