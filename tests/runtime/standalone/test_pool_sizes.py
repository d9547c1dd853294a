"""A pool's output has one size, however the layer is made."""

import numpy as np
import pytest

import sartor
from sartor import workloads as w
from sartor.frontends.network.operators import UntrimmedPool
from tests.runtime.standalone.helpers import executed, info

ROW = np.float32([1, 2, 3, 4]).reshape(1, 1, 4, 1)


def descriptor(after, ceiling=False, kind=w.Pool):
    sliding = w.Sliding(strides=(1, 2), padding=((0, 0), (0, after)), ceiling=ceiling)
    return kind(w.Pooling.MAX, (1, 2), sliding)


def results(source):
    outputs = sartor.load(source, backends=["reference"]).run(ROW)
    return [each.ravel().tolist() for each in outputs.values()]


@pytest.mark.parametrize(
    ("after", "ceiling", "expected"),
    [(1, False, [2, 4]), (1, True, [2, 4]), (2, False, [2, 4]), (4, False, [2, 4, 0])],
)
def test_a_last_window_beyond_the_input_is_dropped(manager, tmp_path, after, ceiling, expected):
    pool = descriptor(after, ceiling)
    workload = w.Workload(pool, [info(*ROW.shape)], [info(1, 1, len(expected), 1)], manager=manager)
    assert executed(workload, ROW)[0].ravel().tolist() == expected

    network = sartor.Network()
    x = network.input("x", ROW.shape)
    network.output(network.pool("max", x, (1, 2), padding=[0, (0, after)], ceiling=ceiling))
    network.output(*network.apply(pool, x))
    sartor.save(network, path := tmp_path / "network.sartor")
    assert results(network) == results(path) == [expected, expected]


def test_a_pool_that_the_first_release_saved_keeps_its_size(tmp_path):
    network = sartor.Network()
    network.output(*network.apply(descriptor(2, kind=UntrimmedPool), network.input("x", ROW.shape)))
    sartor.save(network, path := tmp_path / "network.sartor")
    assert rb"\"descriptor\":\"pool\"" in path.read_bytes()
    assert results(path) == [[2, 4, 0]]
