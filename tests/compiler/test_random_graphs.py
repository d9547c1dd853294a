"""Passes, fusion, views and the arena together, against the plain references."""

import pytest

import sartor
from tests.compiler.passes.extreme_graphs import SHAPE, ExtremeLayers, assert_as_unoptimised
from tests.compiler.passes.random_graphs import RandomLayers
from tests.compiler.random_windows import I8, RandomWindows
from tests.graphs import F16, F32, assert_close
from tests.runtime.models import Wired, noise
from tests.targets import start_or_skip
from tools.faults.trial import fenced_like, fences

GRAPHS = {"reference": 100, "cpu": 40, "opencl": 4}
EXTREME_GRAPHS = {"reference": 10, "cpu": 6, "opencl": 1}
WINDOWS = {
    "reference": range(20),
    "cpu": range(12),
    "cpu-portable": range(12, 16),
    "opencl": (1, 2),
}
NAMES = ("a", "b", "c")


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("backend_name", "seed"),
    [(name, seed) for name, count in GRAPHS.items() for seed in range(count)],
    indirect=["backend_name"],
)
def test_a_random_graph(backend_name, seed):
    def wire(*inputs):
        return dict(zip(NAMES, RandomLayers(seed)(*inputs), strict=True))

    shape = [(2, 4, 3, 6), (1, 8, 4, 4)][seed % 2]
    parsed, inputs = Wired(wire, NAMES, x=shape, y=shape), [noise(*shape), noise(*shape, seed=1)]
    outputs = sartor.load(parsed, backends=[backend_name]).run(inputs)
    for actual, wanted in zip(outputs.values(), parsed.expected(*inputs), strict=True):
        assert_close(actual, wanted)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(
    ("backend_name", "seed"),
    [(name, seed) for name, count in EXTREME_GRAPHS.items() for seed in range(count)],
    indirect=["backend_name"],
)
def test_a_graph_with_extreme_constants(backend_name, seed, dtype):
    names, x = [f"y{number}" for number in range(6)], ExtremeLayers(seed, dtype).input
    parsed = Wired(lambda x: ExtremeLayers(seed, dtype)(x), names, dtype, x=SHAPE)
    outputs = sartor.load(parsed, backends=[backend_name]).run(x)
    assert_as_unoptimised(outputs, dict(zip(names, parsed.expected(x), strict=True)))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("target", "seed"), [(target, seed) for target, seeds in WINDOWS.items() for seed in seeds]
)
def test_a_random_graph_of_windows_between_pages_that_trap(target, seed, monkeypatch):
    name = start_or_skip(target).name
    if instructions := target.partition("-")[2]:
        monkeypatch.setenv("SARTOR_ISA", instructions)
    maker, dtype = RandomWindows(seed), [F32, I8][seed % 2]
    image, is_open = maker.some([1, 3, 7, 16, 19], 3), seed % 4 >= 2

    def wire(x):
        return dict(zip(NAMES, RandomWindows(seed)(x), strict=True))

    parsed = Wired(wire, NAMES, dtype, x=(None if is_open else 2, *image))
    with fences():
        model = sartor.load(parsed, backends=[name], threads=2)
        for batch in (3, 0, 1) if is_open else (2,):
            x = maker.noise((batch, *image), dtype)
            for actual, wanted in zip(
                model.run(fenced_like(x)).values(), parsed.expected(x), strict=True
            ):
                assert_close(actual, wanted)
