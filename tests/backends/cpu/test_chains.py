"""Layers that take turns over bands of rows give what they give one after the other."""

import functools
import pickle

import numpy as np
import pytest

import sartor
from sartor.backends import cpu
from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.runner import chains, program
from sartor.ir import apply, constant
from sartor.ops import Concat, Conv, Pool, Pooling
from tests.graphs import F16, add, assert_close, relu, sliding
from tests.runtime.models import Wired, noise

UNEVEN = ((0, 1), (2, 0))


def conv(x, channels, taps=1, groups=1, **geometry):
    weights = noise(taps, taps, int(x.shape[-1]) // groups, channels) / taps
    return apply(Conv(sliding(**geometry), groups), x, constant(weights))


def depthwise(x, taps=3, **geometry):
    return conv(x, int(x.shape[-1]), taps, int(x.shape[-1]), **geometry)


def bottlenecks(x):
    x = conv(depthwise(relu(conv(x, 24, 3, stride=2, pad=UNEVEN)), pad=1), 5)
    wide = depthwise(relu(conv(x, 37)), 3, dilation=2, pad=2)
    return {"y": add(conv(wide, 5), x)}


def strides(x):
    x = apply(Pool(Pooling.MAX, (2, 2), sliding(stride=2, ceiling=True)), conv(x, 18, pad=3))
    return {"y": conv(conv(conv(x, 12, 3, pad=1), 9, stride=3), 4, 2)}


def patches(x):
    return {"y": depthwise(conv(conv(conv(x, 32), 40, 3, pad=1), 32, 3), 5, stride=2, pad=2)}


@pytest.fixture(params=[2048, 40_000])
def small_turns(request, monkeypatch):
    monkeypatch.setattr(chains, "turn_bytes", lambda threads: request.param * threads)
    monkeypatch.setattr(cpu, "turn_bytes", lambda threads: 256)


@pytest.mark.sampled(4)
@pytest.mark.usefixtures("small_turns")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("wire", [bottlenecks, strides, patches])
def test_a_chain_gives_the_same_at_every_size(wire, threads):
    network = Wired(wire, x=("n", "h", "w", 3))
    model = sartor.load(network, threads=threads, backends=["cpu"])
    for shape in ((1, 90, 77, 3), (3, 41, 30, 3), (1, 14, 300, 3)):
        x = noise(*shape)
        assert_close(model.run(x)["y"], *network.expected(x))
        assert model.arenas[0].nbytes < 4 * x.size * 2  # no wide tensor is whole


@pytest.mark.usefixtures("small_turns")
@pytest.mark.parametrize(
    ("shape", "groups"), [((1, 30, 30, 8), 2), ((1, 1, 900, 8), 1), ((30, 9, 9, 8), 2)]
)
def test_layers_that_take_whole_images_need_no_more_room_in_a_chain(shape, groups):
    def wire(x):
        return {"y": functools.reduce(lambda y, _: conv(y, 8, 3, groups, pad=1), range(9), x)}

    network, x = Wired(wire, x=shape), noise(*shape)
    model = sartor.load(network, threads=1, backends=["cpu"])
    assert_close(model.run(x)["y"], *network.expected(x))
    (arena,) = model.arenas
    assert arena.nbytes + arena.scratch_nbytes < 6 * x.nbytes


@pytest.mark.usefixtures("small_turns")
def test_a_band_holds_every_row_that_its_reader_stages(monkeypatch):
    """A last layer that fills half of each row is not flattened, and stages rows of float16."""

    def wire(x):
        wide, narrow = (constant(noise(1, 1, *each).astype(F16)) for each in ((4, 600), (600, 4)))
        return {"y": apply(Concat(2), apply(Conv(), apply(Conv(), x, wide), narrow), x)}

    seen = []
    monkeypatch.setattr(program, "take_turns", lambda x: seen.extend(x) or chains.take_turns(x))
    network, x = Wired(wire, dtype=F16, x=(1, 90, 5, 4)), noise(1, 90, 5, 4).astype(F16)
    model = sartor.load(network, threads=1, backends=["cpu"])
    assert_close(model.run(x)["y"], *network.expected(x))
    pieces = list(seen[-1].step.flow.pieces())
    assert any(each.finished % 5 for each in pieces)
    assert not any(each.reads.start % 5 or each.reads.stop % 5 for each in pieces)


@pytest.mark.parametrize(
    ("wire", "threads", "shapes"),
    [
        (lambda x: conv(conv(x, 19), 3), 1, [(1, 4, 4, 5), (700, 4, 4, 5)]),
        (lambda x: conv(x, 32, 3, pad=1), 4, [(n, 24, 24, 32) for n in (1, 2, 8)]),
    ],
    ids=["first-chain", "winograd"],
)
def test_a_larger_batch_compiles_nothing(wire, threads, shapes, monkeypatch):
    network = Wired(lambda x: {"y": wire(x)}, x=("n", *shapes[0][1:]))
    model = sartor.load(network, threads=threads, backends=["cpu"])
    model.prepare(shapes[0])
    monkeypatch.setattr(jit, "_compile_functions", lambda *_: pytest.fail("a kernel was compiled"))
    for x in (noise(*shape) for shape in shapes[1:]):
        assert_close(model.run(x)["y"], *network.expected(x))


def test_large_tensors_take_neither_room_nor_their_layers_out_of_the_profile():
    network, x = Wired(bottlenecks, x=(1, 400, 300, 3)), noise(1, 400, 300, 3)
    model = sartor.load(network, threads=1, profiler=sartor.Profiler())
    model.profiler.clear()
    (expected,) = network.expected(x)
    assert_close(model.run(x)["y"], expected)
    (arena,) = model.arenas
    assert arena.nbytes + arena.scratch_nbytes < 200 * 150 * 37 * 4
    events = [event for event in model.profiler.events if event.workload]
    assert len(events) == len(model.placement) == 6
    assert all(event.duration_ns > 0 for event in events)


def test_a_chain_of_bytes_is_exact_after_a_warm_start(tmp_path, monkeypatch):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path))
    random, grid = np.random.default_rng(0), sartor.Quantization((0.02,), (0,))
    network = sartor.Network()
    x = network.input("x", (1, 230, 210, 4), np.int8, quantization=grid)
    for shape, groups in (((20, 1, 1, 4), 1), ((20, 3, 3, 1), 20), ((3, 1, 1, 20), 1)):
        weights = network.constant(random.integers(-30, 30, shape, np.int8), quantization=grid)
        x = network.conv(x, weights, groups=groups, quantization=grid)
    network.output(x, "y")
    image = random.integers(-128, 128, (1, 230, 210, 4), np.int8)
    expected = sartor.load(network, backends=["reference"]).run(image)["y"]
    pickled = pickle.dumps(sartor.load(network, threads=1))
    for _ in range(2):
        model = pickle.loads(pickled)
        assert model.arenas[0].nbytes == 0
        np.testing.assert_array_equal(model.run(image)["y"], expected)
