"""Descriptors that could take a kernel outside its tensors, whichever front end makes them."""

import math

import numpy as np
import pytest

import sartor
from sartor import ModelError, UnsupportedError, ops
from sartor.compiler.assignment import assign
from sartor.compiler.memory.aliasing import place_tensors
from sartor.ir import Graph, Layer, Layout, TensorType, Value, apply
from sartor.ops.lowering import lower
from sartor.ops.quantized.resize import _AxisSampling
from sartor.support.limits import enforced
from tests.frontends.network.helpers import network
from tests.graphs import F32, sliding
from tests.safety.models import onnx_text
from tests.targets import start_or_skip

IMAGE, FILTERS = (1, 4, 4, 2), (1, 1, 2, 2)


def value(shape, dtype=F32):
    return Value(TensorType(shape, np.dtype(dtype)))


def region(origin, shape, steps=()):
    return ops.Split((ops.Region(origin, shape, steps),))


REFUSED = [
    (ops.Conv(sliding(stride=2**31)), [IMAGE, FILTERS], "is above"),
    (ops.Conv(sliding(dilation=2**62)), [IMAGE, FILTERS], "is above"),
    (ops.Conv(sliding(stride=0)), [IMAGE, FILTERS], "must be positive"),
    (ops.Conv(sliding(pad=-1)), [IMAGE, FILTERS], "must not be negative"),
    (ops.ConvTranspose(sliding(pad=((2**40, -(2**40)),) * 2)), [IMAGE, FILTERS], "is above"),
    (ops.Pool(ops.Pooling.MAX, (2, 2), sliding(2**32, pad=2**32)), [IMAGE], "is above"),
    (ops.Resize((4, 4), scales=(1, math.nan)), [(4, 4)], "positive and finite"),
    (ops.Resize((4, 4), scales=(1, 1e-50)), [(4, 4)], "positive and finite"),
    (region((0,), (1,), (2**62,)), [(4,)], "a step of"),
    (region((2**40, 0), (0, 4)), [(4, 4)], "leaves the input"),
    (region((1,), (3,), (-1,)), [(4,)], "leaves the input"),
    (ops.Transpose((0, 0)), [(4, 2)], "no permutation"),
    (ops.Reshape((-2, -4)), [(4, 2)], "do not make"),
    (ops.Reshape((8, *[1] * 32)), [(4, 2)], "impossible shape"),
    (ops.Broadcast((2**32, 2**32)), [()], "impossible shape"),
    (ops.Pad(((-1, 0),)), [(4,)], "must not be negative"),
]


@pytest.mark.parametrize(("op", "shapes", "cause"), REFUSED, ids=[str(row[0]) for row in REFUSED])
def test_the_shape_rule_refuses(op, shapes, cause):
    with pytest.raises(ModelError, match=cause):
        Layer(op, [*map(value, shapes)])


def test_no_result_is_of_python_objects():
    with pytest.raises(UnsupportedError, match="dtype='undefined'"):
        sartor.load(onnx_text("g(float[2, 2] x) => (float[] y) { y = EyeLike<dtype = 0>(x) }"))
    with pytest.raises(UnsupportedError, match="cannot hold"):
        Layer(ops.Cast(np.dtype(object)), [value((2,))])


@pytest.mark.parametrize("mode", ["wrap", "reflect", "symmetric"])
def test_a_long_mirrored_padding_does_not_overflow_an_index(backend_name, mode):
    x = np.arange(50_000, dtype=F32)
    net = network(lambda net, x: net.pad(x, [(49_000, 3)], mode), x)
    (y,) = sartor.load(net, backends=[backend_name]).run(x).values()
    np.testing.assert_array_equal(y, np.pad(x, (49_000, 3), mode))


def test_a_resize_of_a_long_axis_picks_no_element_past_its_end():
    """Float32 rounds the last index of this axis up."""
    size = 2**24 + 4
    axis = _AxisSampling(1, size, 2, ops.Coordinates.ALIGN_CORNERS, in_floats=True)
    assert axis.neighbours().max() == size - 1


def test_a_view_whose_elements_lie_beyond_a_32_bit_index_is_copied_first():
    backends = [start_or_skip("cpu"), start_or_skip("reference")]
    with enforced(sartor.Limits(tensor_bytes=2**40)):
        x = value((4, 2**30), np.int8)
        view = apply(region((0, 0), (4, 8)), x)
        y = apply(ops.Unary(ops.UnaryFunction.NEG), view)
        graph = Graph([x], {"y": y})
        assert place_tensors(graph, assign(graph, backends))[view].owner is view
    with pytest.raises(UnsupportedError, match="strides span"):
        lower(y.producer, [Layout((4, 8), (2**30, 1))], [Layout.dense((4, 8))])
