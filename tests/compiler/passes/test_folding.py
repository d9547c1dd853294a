import numpy as np
import pytest

from sartor import ops
from sartor.compiler.passes import optimise
from sartor.compiler.passes.fusion import fuse
from sartor.ir import Constant, Graph, TensorType, Value, apply, constant
from sartor.ops import PadMode, Pooling
from tests.compiler.passes.checks import conv, left_of, names, optimised, transpose
from tests.graphs import F16, F32, add, exactly, fixed, given, mul, opened, sliding, sub

IMAGE, WEIGHTS = given((2, 5, 6, 3)), fixed((3, 3, 3, 6))
AROUND = ((0, 0), (1, 2), (0, 1), (0, 0))


def statistics(channels, dtype=F32):
    vector = fixed((channels,), dtype)
    return vector, fixed((channels,), dtype, 0.1, 2), vector, vector


def normalised(x, weights, *statistics):
    return apply(ops.BatchNorm(3), conv(x, weights), *statistics)


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_batch_norm_folds_into_a_convolution(dtype, has_bias):
    def wire(x, weights, bias, *rest):
        return apply(ops.BatchNorm(3), conv(x, weights, *[bias][:has_bias]), *rest)

    operands = given((1, 4, 4, 3), dtype), fixed((3, 3, 3, 6), dtype), fixed((6,), dtype)
    assert left_of(wire, *operands, *statistics(6, dtype)) == "Conv"


def test_batch_norm_with_dead_channels_folds():
    mean, variance = [0.1, 0, 1e-9, 0.1, 2, -3], [1, 0, 1e-18, 1e-12, 1, 40]
    gamma = [1, 0, 1e-9, 1e-3, 1e-22, -2]
    vectors = (exactly(each, is_constant=True) for each in (mean, variance, [0.5] * 6, gamma))
    assert left_of(normalised, IMAGE, WEIGHTS, *vectors) == "Conv"


@pytest.mark.parametrize(
    ("weight", "mean", "variance", "beta", "gamma"),
    [
        (1e36, 0, 1, 0, 1e3),  # the weights would overflow
        (1e-30, 0, 1, 0, 1e-12),  # or become subnormal
        (1, 1e6, 1, 0, 1),  # the mean would swallow the sum
        (1, 3, 1, 0, -1e8),  # or its rounding would be magnified
        (1, 0, 1, 2**23, 1),
        (1, 0, -1, 0, 1),
        (1, 0, 1, 0, np.inf),
    ],
)
def test_batch_norm_that_would_change_the_range_stays(weight, mean, variance, beta, gamma):
    vectors = (exactly([each] * 6, is_constant=True) for each in (mean, variance, beta, gamma))
    weights = fixed(WEIGHTS.shape, F32, -weight, weight)
    assert left_of(normalised, IMAGE, weights, *vectors) == "Conv BatchNorm"


def test_batch_norm_stays_out_of_float16_weights():
    operands = given(IMAGE.shape, F16), fixed(WEIGHTS.shape, F16), *statistics(6, F16)
    assert left_of(normalised, *operands) == "Conv BatchNorm"


def test_batch_norm_on_another_axis_stays():
    def wire(x, weights, *rest):
        return apply(ops.BatchNorm(2), conv(x, weights), *rest)

    assert left_of(wire, IMAGE, WEIGHTS, *statistics(6)) == "Conv BatchNorm"


@pytest.mark.parametrize("shape", [(), (6,), (1, 1, 1, 6)])
@pytest.mark.parametrize("function", [add, sub, mul])
def test_arithmetic_by_channel_is_left_to_the_epilogue(shape, function):
    graph = optimised(lambda x, w, c: function(conv(x, w), c), IMAGE, WEIGHTS, fixed(shape))
    assert len(graph.layers()) == 2
    fuse(graph, dict.fromkeys(graph.layers(), "one back end"))
    assert names(graph) == "Conv"


def test_a_result_that_is_read_twice_stays():
    def wire(x, weights, *rest):
        y = conv(x, weights)
        return [y, apply(ops.BatchNorm(3), y, *rest)]

    assert left_of(wire, IMAGE, WEIGHTS, *statistics(6)) == "Conv BatchNorm"


def test_shared_weights_fold_for_each_reader_alone():
    def wire(x, y, weights, *rest):
        return [normalised(x, weights, *rest), conv(y, weights)]

    assert left_of(wire, IMAGE, IMAGE, WEIGHTS, *statistics(6)) == "Conv Conv"


@pytest.mark.parametrize(("weights", "left"), [(fixed, "MatMul"), (given, "MatMul BatchNorm")])
def test_a_product_takes_batch_norm_only_into_known_weights(weights, left):
    def wire(a, b, *rest):
        return apply(ops.BatchNorm(2), apply(ops.MatMul(), a, b), *rest)

    assert left_of(wire, given((2, 3, 4)), weights((2, 4, 5)), *statistics(5)) == left


def test_a_new_shape_reads_no_weights_and_makes_the_same_recipes():
    def read(name):
        reads.append(name)
        return np.ones((100, 3, 3, 3), F32)

    reads, stored = [], Constant.derived(read, "weights")
    vector = constant(np.ones(100, F32))

    def folded(size):
        x = Value(TensorType(opened((1, size, size, 3), 1, 2), F32))
        weights = transpose(Value(TensorType((100, 3, 3, 3), F32), constant=stored), 2, 3, 1, 0)
        graph = Graph([x], {"y": normalised(x, weights, *[vector] * 4)})
        optimise(graph)
        (layer,) = graph.layers()
        return [value.constant for value in layer.inputs[1:]]

    assert folded(4) == folded(9)
    assert reads == ["weights"]


def test_zero_padding_adds_to_that_of_a_convolution():
    graph = optimised(lambda x, w: conv(apply(ops.Pad(AROUND), x), w), IMAGE, WEIGHTS)
    assert names(graph) == "Conv"
    assert graph.layers()[0].op.sliding.padding == ((2, 3), (1, 2))


@pytest.mark.parametrize(
    "pad",
    [
        ops.Pad(AROUND, value=1),
        ops.Pad(AROUND, PadMode.EDGE),
        ops.Pad(((1, 0), *AROUND[1:])),
        ops.Pad((*AROUND[:3], (0, 1))),
    ],
)
def test_other_padding_stays(pad):
    weights = fixed((3, 3, 3 + sum(pad.padding[3]), 6))
    assert left_of(lambda x, w: conv(apply(pad, x), w), IMAGE, weights) == "Pad Conv"


@pytest.mark.parametrize(
    ("pool", "left"),
    [
        (ops.Pool(Pooling.AVERAGE, (2, 2)), "AveragePool"),
        (ops.Pool(Pooling.L2, (3, 3), sliding(2, pad=1), count_padding=True), "L2Pool"),
        (ops.Pool(Pooling.AVERAGE, (3, 3), sliding(pad=1)), "Pad AveragePool"),
        (ops.Pool(Pooling.AVERAGE, (2, 2), sliding(2, ceiling=True)), "Pad AveragePool"),
        (ops.Pool(Pooling.MAX, (2, 2)), "Pad MaxPool"),
    ],
)
def test_zero_padding_folds_into_a_pool_that_counts_it(pool, left):
    negative = given(IMAGE.shape, np.float32, -2, -1)
    assert left_of(lambda x: apply(pool, apply(ops.Pad(AROUND), x)), negative) == left


def heads(x, *operands):
    return [conv(x, *operands[n : n + 2]) for n in range(0, len(operands), 2)]


@pytest.mark.parametrize(
    ("depth", "shapes", "convolutions"),
    [
        (32, [(1, 1), (1, 4), (1, 10)], 1),
        (32, [(1, 4), (1, 8), (1, 20)], 1),
        (32, [(1, 2), (3, 4), (1, 3), (3, 1)], 2),  # those with equal windows join
        (32, [(1, 12), (1, 12)], 2),  # together they would fill as many blocks
        (32, [(1, 4), (1, 40)], 2),
        (8, [(1, 1), (1, 4)], 2),
    ],
)
def test_narrow_convolutions_of_one_input_are_joined(depth, shapes, convolutions):
    operands = (x for taps, n in shapes for x in (fixed((taps, taps, depth, n)), fixed((n,))))
    assert left_of(heads, given((2, 5, 6, depth)), *operands).count("Conv") == convolutions


def test_narrow_convolutions_with_other_padding_stay_apart():
    def wire(x, a, b):
        return [conv(x, a), apply(ops.Conv(sliding()), x, b)]

    weights = fixed((3, 3, 8, 2)), fixed((3, 3, 8, 3))
    assert left_of(wire, given((1, 5, 6, 8)), *weights) == "Conv Conv"
