"""One table of cases, on every back end and instruction set."""

import functools
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

from sartor import InputError, ops
from sartor.ops.base import Lowerable
from tests.graphs import build, exactly, given
from tests.ops.harness import Prepared, case, check, compile_together
from tests.targets import TARGETS, start_or_skip

CASES = [
    each
    for file in sorted(Path(__file__).parent.glob("cases_*.py"))
    for each in importlib.import_module(f"{__package__}.{file.stem}").CASES
]
BATCH = 12


@pytest.fixture(scope="module", params=TARGETS)
def backend(request):
    return start_or_skip(request.param, threads=3)


@functools.cache
def compile_batch(backend, number):
    """Each build costs PoCL a third of a second, however little is in it."""
    compile_together(backend, CASES[number * BATCH : (number + 1) * BATCH])


@pytest.mark.parametrize("each", CASES, ids=lambda each: each.name)
def test_case(backend, each):
    if backend.name == "opencl":
        compile_batch(backend, CASES.index(each) // BATCH)
    check(backend, each)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("index", [20, -21, 2**32, -(2**63)])
def test_an_index_out_of_range_fails_the_run(backend, axis, index):
    indices = exactly([*range(18), index], np.int64)
    prepared = Prepared(backend, case("", ops.Gather(axis), given((20, 20)), indices))
    with pytest.raises(InputError, match="out of range"):
        prepared.run()


def test_the_table_has_every_operator():
    assert len({each.name for each in CASES}) == len(CASES)
    graphs = [build(each.wire, *each.operands)[0] for each in CASES]
    used = {layer.op for graph in graphs for layer in graph.layers()}
    pickle.dumps(used)  # as the disk cache does
    exported = [getattr(ops, name) for name in ops.__all__]
    assert {type(op) for op in used} == {each for each in exported if issubclass(each, Lowerable)}
    functions = {op.function for op in used if isinstance(op, ops.Unary | ops.Binary)}
    assert functions == {*ops.UnaryFunction, *ops.BinaryFunction}
