import numpy as np
import pytest

from sartor import ops
from sartor.ir import Constant, Graph, TensorType, Value, apply, shape_of
from sartor.ops import PadMode, Pooling
from sartor.passes import optimise
from tests.graphs import F16, F32, add, fixed, given, mul, opened, sliding, sub
from tests.passes.checks import conv, left_of, names, optimised

IMAGE, WEIGHTS = given((2, 5, 6, 3)), fixed((3, 3, 3, 6))
AROUND = ((0, 0), (1, 2), (0, 1), (0, 0))


def statistics(channels, dtype=F32):
    vector = fixed((channels,), dtype)
    return vector, fixed((channels,), dtype, 0.1, 2), vector, vector


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_batch_norm_folds_into_a_convolution(dtype, has_bias):
    def wire(x, weights, bias, *rest):
        return apply(ops.BatchNorm(3), conv(x, weights, *[bias][:has_bias]), *rest)

    operands = given((1, 4, 4, 3), dtype), fixed((3, 3, 3, 6), dtype), fixed((6,), dtype)
    assert left_of(wire, *operands, *statistics(6, dtype)) == "Conv"


def test_batch_norm_on_another_axis_stays():
    def wire(x, weights, *rest):
        return apply(ops.BatchNorm(2), conv(x, weights), *rest)

    assert left_of(wire, IMAGE, WEIGHTS, *statistics(6)) == "Conv BatchNorm"


@pytest.mark.parametrize("shape", [(), (6,), (1, 1, 1, 6)])
@pytest.mark.parametrize("function", [add, sub, mul])
@pytest.mark.parametrize("order", [1, -1])
def test_arithmetic_by_channel_folds(shape, function, order):
    def wire(x, weights, bias, c):
        return function(*(conv(x, weights, bias), c)[::order])

    assert left_of(wire, IMAGE, WEIGHTS, fixed((6,)), fixed(shape)) == "Conv"


@pytest.mark.parametrize("operand", [fixed((6, 1)), fixed((1, 1, 1, 1, 6)), given((6,))])
def test_other_arithmetic_stays(operand):
    assert left_of(lambda x, w, c: mul(conv(x, w), c), IMAGE, WEIGHTS, operand) == "Conv Mul"


def test_a_result_that_is_read_twice_stays():
    def wire(x, weights, c):
        y = conv(x, weights)
        return [y, mul(y, c), mul(y, y)]

    assert left_of(wire, IMAGE, WEIGHTS, fixed((6,))) == "Conv Mul Mul"


def test_shared_weights_fold_for_each_reader_alone():
    def wire(x, y, weights, c):
        return [mul(conv(x, weights), c), conv(y, weights)]

    assert left_of(wire, IMAGE, IMAGE, WEIGHTS, fixed((6,))) == "Conv Conv"


@pytest.mark.parametrize(("weights", "left"), [(fixed, "MatMul"), (given, "MatMul Mul")])
def test_a_product_takes_any_bias_but_scales_only_known_weights(weights, left):
    def wire(a, b, offset, scale):
        return mul(add(apply(ops.MatMul(), a, b), offset), scale)

    assert left_of(wire, given((2, 3, 4)), weights((2, 4, 5)), fixed((5,)), fixed((5,))) == left


def test_a_scale_that_follows_an_open_size_is_kept_out_of_the_weights():
    def wire(a, b):
        return mul(apply(ops.MatMul(), a, b), apply(ops.Cast(F32), shape_of(a)))

    assert left_of(wire, given(opened((3, 4), 0)), fixed((4, 2))) == "MatMul Mul"


def test_folding_reads_no_weights_and_makes_the_same_recipes_again():
    def unreadable(name):
        raise AssertionError(f"{name} was read")

    def lazy(name, *shape):
        return Value(TensorType(shape, F32), name, Constant.derived(unreadable, name))

    def folded(size):
        x = Value(TensorType(opened((1, size, size, 3), 1, 2), F32))
        y = conv(x, lazy("weights", 3, 3, 3, 100))
        y = apply(ops.BatchNorm(3), y, *(lazy(name, 100) for name in "abcd"))
        graph = Graph([x], {"y": sub(mul(y, lazy("scale", 100)), lazy("offset", 1, 100))})
        optimise(graph)
        (layer,) = graph.layers()
        return [value.constant for value in layer.inputs[1:]]

    assert folded(4) == folded(9)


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
