"""The custom pooling operators in TFLite files: MediaPipe's, and those in three dimensions."""

import struct

import numpy as np
import pytest

import sartor
from sartor import UnsupportedError
from tests.frontends.harness import assert_same, floats, run_litert, run_sartor
from tests.frontends.tflite.helpers import BACKENDS, run
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    Case,
    on_grid,
    reals,
)
from tests.frontends.tflite.writer import Writer
from tests.targets import start_or_skip


def pooled_and_unpooled(x, down, across, stride=None):
    writer = Writer()
    options = struct.pack("<10i", 1, stride or across, stride or down, across, down, *[0] * 5)
    small = (x.shape[0], -(-x.shape[1] // down), -(-x.shape[2] // across), x.shape[3])
    pair = [writer.tensor(F32, small), writer.tensor(F32, small)]
    writer.operator("MaxPoolingWithArgmax2D", [writer.input("x", x.shape)], pair, options)
    large = writer.tensor(F32, (small[0], small[1] * down, small[2] * across, small[3]))
    writer.operator("MaxUnpooling2D", pair, [large], struct.pack("<i", 2) + options[4:])
    return writer, pair, large


@pytest.mark.parametrize("backend", BACKENDS)
def test_mediapipe_s_pooling_and_unpooling(backend):
    """Only LiteRT's default kernels have these, and they store the places in their own way."""
    start_or_skip(backend)
    x = floats(1, 4, 6, 5)
    writer, (greatest, _), large = pooled_and_unpooled(x, 2, 3)
    data = writer.finish([greatest, large])
    assert_same(run(data, [x], backend), run_litert(data, [x], "AUTO"))


def test_the_place_of_a_maximum_counts_padding_and_is_the_first_of_equals():
    x = F32([[-5, -1, -3], [-1, -2, -3]]).reshape(1, 2, 3, 1)
    writer, pair, large = pooled_and_unpooled(x, 2, 3, stride=1)
    greatest, places = run_sartor(writer.finish(pair), [x])
    assert greatest.ravel().tolist() == [-1, -1, -1, -1, -1, -2]
    assert_same([places.ravel()], [F32([2.1, 1.1, 0.1, 1.1, 0.1, 0.1])])
    with pytest.raises(UnsupportedError, match="strides must be the sizes of its window"):
        sartor.load(writer.finish([large]))


@pytest.mark.parametrize("name", ["AveragePool3D", "MaxPool3D"])
@pytest.mark.parametrize("x", [reals(2, 4, 3, 6, 5), on_grid(I8, 4, 9, (2, 4, 3, 6, 5))])
def test_pooling_in_three_dimensions(name, x):
    """LiteRT's package lacks these custom operators."""
    window = [1, 2, 1, 3, 1]
    options = {"data_format": "NDHWC", "padding": "VALID", "ksize": window, "strides": window}
    cells = x.array.reshape(2, 2, 2, 3, 2, 3, 5).astype(float)
    expected = (np.max if name == "MaxPool3D" else np.mean)(cells, (2, 5))
    if x.quantization:
        expected = np.trunc(expected + np.copysign(0.5, expected))
    data, arrays = Case(name, [x], [x], options).write()
    assert_same(run(data, arrays, "cpu", "reference"), [x.holding(expected).array])
