"""Passes, fusion, views and the arena together, against the plain references."""

import pytest

import sartor
from tests.graphs import assert_close
from tests.passes.random_graphs import RandomLayers
from tests.runtime.models import Wired, noise

GRAPHS = {"reference": 100, "cpu": 40, "opencl": 4}
NAMES = ("a", "b", "c")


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
