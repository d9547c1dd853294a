"""Batch normalization, softmax, PReLU and pooling in full, on each back end alone."""

import gc
import itertools
import math
import tracemalloc

import numpy as np
import pytest

import sartor
from sartor import ModelError
from sartor.ops.nn import normalization
from tests.frontends.network.helpers import (
    F16,
    F32,
    I8,
    U8,
    assert_stored,
    in_layout,
    network,
    noise,
    q,
    real,
    run,
)
from tests.graphs import assert_close

LAYOUTS = ["NHWC", "NCHW"]
PROBABILITIES = {U8: q(1 / 256, 0), I8: q(1 / 256, -128)}


def assert_one_kernel(model, op):
    """The reference fuses nothing."""
    if model.placement[0].backend != "reference":
        assert [each.op for each in model.placement] == [op]


def statistics(channels, dtype=F32):
    mean, variance, gamma, beta = (noise(channels, dtype=dtype, seed=n) for n in range(4))
    return {"mean": mean, "variance": abs(variance), "gamma": gamma, "beta": beta}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("bounds", [None, (0, math.inf), (-1, 1.5)], ids=str)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm(backend, layout, dtype, bounds):
    x, given = noise(2, 5, 7, 19, dtype=dtype), statistics(19, dtype)

    def build(n, x):
        y = n.batch_norm(x, **given, epsilon=0.25, layout=layout)
        return n.clamp(y, *bounds) if bounds else y

    model, y = run(backend, build, in_layout(x, layout))
    mean, variance, gamma, beta = (each.astype(float) for each in given.values())
    expected = gamma * (x - mean) / np.sqrt(variance + 0.25) + beta
    expected = expected.clip(*bounds) if bounds else expected
    assert_close(y, in_layout(expected.astype(dtype), layout))
    assert_one_kernel(model, "BatchNorm")


def test_batch_norm_takes_a_large_mean_off_before_it_scales(generating):
    x, one = np.float32([[2**23 + 1, 2**23 - 2]]), np.ones(2, F32)
    given = {"mean": one * 2**23, "variance": one * 9, "gamma": one, "beta": one * 0, "epsilon": 0}
    model = sartor.load(network(lambda n, x: n.batch_norm(x, **given), x), backends=[generating])
    assert_close(*model.run(x).values(), np.float32([[1 / 3, -2 / 3]]))


def test_batch_norm_combines_its_constants_once(generating, monkeypatch):
    calls, make = [], normalization._multiplier
    monkeypatch.setattr(normalization, "_multiplier", lambda *a: calls.append(1) or make(*a))
    net = sartor.Network()
    net.output(net.batch_norm(net.input("x", (None, 100)), **statistics(100)))
    model = sartor.load(net, backends=[generating])
    for batch in (1, 1, 2, 3):
        model.run(noise(batch, 100))
    assert len(calls) == 1


def test_batch_norm_frees_the_constants_that_it_combined():
    def loaded(channels):
        x = np.empty((1, channels), F32)
        net = network(lambda n, x: n.batch_norm(x, **statistics(channels)), x)
        return sartor.load(net, backends=["cpu"])

    loaded(8)  # so that the imports are not counted
    tracemalloc.start()
    try:
        model = loaded(2**20)
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert round(kept / (2**20 * F32.itemsize)) == 3, "the mean, a multiplier and beta"
    assert_one_kernel(model, "BatchNorm")


def softmax(x, axis, beta):
    scaled = beta * x.astype(float)
    powers = np.exp(scaled - scaled.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [F32, F16, U8, I8], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis", "beta"),
    [
        ((37,), 0, 1),
        ((3, 17), -1, 2),
        ((3, 17), -2, 0.5),
        ((2, 5, 3, 9), 1, -1),
        ((2, 1, 4, 2, 3), 2, 1),
    ],
    ids=str,
)
def test_softmax(backend, shape, axis, beta, dtype):
    x, target = noise(*shape, dtype=dtype), PROBABILITIES.get(dtype)
    source = target and q(0.03, 17)

    def build(n, x):
        return n.softmax(x, axis, beta=beta, quantization=target)

    model, y = run(backend, build, x, quantizations=[source])
    if target:
        assert_stored(y, softmax(real(x, source), axis, beta), target, dtype)
    else:
        assert_close(y, softmax(x, axis, beta).astype(dtype))
    assert model.outputs[0].quantization == target
    assert_one_kernel(model, "Softmax")


@pytest.mark.parametrize(
    ("stored", "scale", "beta", "expected"),
    [
        ([10, 20, 30, 40], 0.1, 1, [8, 22, 61, 165]),
        ([10, 20, 30, 40], 0.1, 2, [1, 4, 30, 221]),
        ([0, 255], 1, 1, [0, 255]),
    ],
)
def test_softmax_gives_arm_nn_s_bytes(backend, stored, scale, beta, expected):
    def build(n, x):
        return n.softmax(x, beta=beta, quantization=PROBABILITIES[U8])

    _, y = run(backend, build, np.array(stored, U8), quantizations=[q(scale, 5)])
    assert y.tolist() == expected


def test_a_negative_beta_does_not_overflow(backend):
    _, y = run(backend, lambda n, x: n.softmax(x, beta=-1), np.array([0, 100, 200], F32))
    assert_close(y, np.array([1, 0, 0], F32))


@pytest.mark.parametrize(
    ("dtype", "target"),
    [(U8, None), (U8, q(1 / 255)), (U8, q(1 / 256, 1)), (I8, None), (I8, q(1 / 256))],
    ids=str,
)
def test_an_8_bit_softmax_refuses_any_other_output(dtype, target):
    net = sartor.Network()
    x = net.input("x", [4], dtype, quantization=q(0.1))
    rule = f"'scores'.* scale 1/256 and zero point {np.iinfo(dtype).min}, "
    with pytest.raises(ModelError, match=rule + ("not" if target else "but has no")):
        net.softmax(x, quantization=target, name="scores")


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", [F32, F16, U8, I8], ids=str)
@pytest.mark.parametrize("is_constant", [True, False], ids=["constant", "computed"])
@pytest.mark.parametrize(
    ("shape", "slopes"),
    [
        ((2, 3, 5, 19), (19,)),
        ((2, 19, 3, 5), (19, 1, 1)),
        ((1, 2, 2, 1), (1, 1, 1, 3)),
        ((9,), (2, 3, 1)),
        ((4, 9), ()),
    ],
    ids=str,
)
def test_prelu(backend, shape, slopes, is_constant, dtype):
    x, alpha = noise(*shape, dtype=dtype), noise(*slopes, dtype=dtype, seed=1)
    source, slope, target = (
        [q(0.05, 90), q(0.01, 60), q(0.07, 40)] if dtype.kind != "f" else [None] * 3
    )

    def build(n, x, given):
        given = n.constant(alpha, quantization=slope) if is_constant else given
        return n.prelu(x, given, quantization=target)

    model, y = run(backend, build, x, alpha, quantizations=[source, slope])
    if target:
        x, alpha = real(x, source), real(alpha, slope)
        assert_stored(y, np.where(x < 0, alpha * x, x), target, dtype)
    else:
        assert_close(y, np.where(x < 0, alpha * x, x))
    if is_constant and x.shape == y.shape:
        assert_one_kernel(model, "PRelu")


def spans(size, taps, stride, padding, ceiling):
    """Where each window starts and stops on one axis, by Arm NN's rules."""
    before, after = padding
    count = (math.ceil if ceiling else math.floor)((size + before + after - taps) / stride) + 1
    count -= (count - 1) * stride >= size + before
    return [
        (n * stride - before, min(n * stride - before + taps, size + after)) for n in range(count)
    ]


def pooled(function, x, window, stride, padding, ceiling, count_padding):
    rows, columns = map(spans, x.shape[1:3], window, stride, padding, [ceiling] * 2)
    y = np.zeros((x.shape[0], len(rows), len(columns), x.shape[3]))
    for (row, (top, bottom)), (column, (left, right)) in itertools.product(
        enumerate(rows), enumerate(columns)
    ):
        seen = x[:, max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)].astype(float)
        if seen.size:
            count = (bottom - top) * (right - left) if count_padding else seen[0, :, :, 0].size
            y[:, row, column] = {
                "max": seen.max((1, 2)),
                "average": seen.sum((1, 2)) / count,
                "l2": np.sqrt(np.square(seen).sum((1, 2)) / count),
            }[function]
    return y


# Window, stride, padding, ceiling, and whether padding counts.
GEOMETRIES = [
    ((3, 2), (2, 1), ((0, 1), (1, 0)), False, False),
    ((3, 3), (2, 2), ((1, 1), (2, 0)), True, True),
    ((2, 3), (3, 2), ((0, 0), (1, 1)), True, False),
    ((2, 2), (1, 2), ((3, 4), (2, 3)), False, True),  # windows of padding, on every side
    ((1, 2), (3, 1), ((1, 2), (0, 3)), False, False),
]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", [F32, F16, U8, I8], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", ["max", "average", "l2"])
def test_pooling(backend, function, layout, dtype):
    x = noise(2, 6, 7, 5, dtype=dtype)
    source = None if dtype.kind == "f" else q(0.05, 100)
    geometries = [*GEOMETRIES, ((6, 7), (1, 1), ((0, 0), (0, 0)), False, False)]

    def build(n, x):
        names = ("window", "stride", "padding", "ceiling", "count_padding")
        options = [dict(zip(names, each, strict=True)) for each in GEOMETRIES]
        return [n.pool(function, x, **each, layout=layout) for each in [*options, {}]]

    _, *results = run(backend, build, in_layout(x, layout), quantizations=[source])
    for y, geometry in zip(results, geometries, strict=True):
        expected = in_layout(pooled(function, real(x, source) if source else x, *geometry), layout)
        if source:
            assert_stored(y, expected, source, dtype)
        else:
            assert_close(y, expected.astype(dtype))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("ceiling", [True, False])
@pytest.mark.parametrize(
    ("function", "count_padding", "expected"),
    [
        ("average", False, [1.5, 3, 5, 6]),
        ("average", True, [1, 3, 5, 3]),
        ("l2", False, [1.5811, 3.1091, 5.0662, 6]),
        ("l2", True, [1.2910, 3.1091, 5.0662, 4.2426]),
    ],
)
def test_pooling_gives_arm_nn_s_row(backend, function, count_padding, expected, ceiling):
    options = {"stride": (1, 2), "padding": (0, 1), "count_padding": count_padding}

    def build(n, x):
        return n.pool(function, x, (1, 3), **options, ceiling=ceiling, layout="NCHW")

    _, y = run(backend, build, np.arange(1, 7, dtype=F32).reshape(1, 1, 1, 6))
    np.testing.assert_allclose(y.ravel(), expected[: 3 + ceiling], atol=1e-4)


@pytest.mark.parametrize(("target", "expected"), [(None, [105, 110]), (q(0.5, 3), [13, 23])])
def test_quantized_padding_counts_as_real_zero(backend, target, expected):
    def build(n, x):
        return n.pool("average", x, (1, 2), padding=(0, 1), count_padding=True, quantization=target)

    x = np.array([110, 120], U8).reshape(1, 1, 2, 1)
    _, y = run(backend, build, x, quantizations=[q(1, 100)])
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize("source", [None, q(0.5)], ids=["plain", "quantized"])
def test_a_mean_of_a_whole_image_of_integers_rounds_to_the_nearest(backend, source):
    x = np.array([[1, -1, 1], [2, -2, 0], [2, -2, 0], [2, -1, 0]], I8).reshape(1, 2, 2, 3)
    _, y = run(backend, lambda n, x: n.pool("average", x), x, quantizations=[source])
    assert y.ravel().tolist() == [2, -2, 0]
