"""Indices and lengths that come from float arithmetic, held against each format's own runtime."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sartor
from sartor.ops import Coordinates, Interpolation
from sartor.ops.nn.resize import Sampling
from tests.frontends.harness import run_litert, run_onnxruntime, run_sartor, stored
from tests.frontends.onnx.writer import Case
from tests.frontends.tflite.writer import Options, Quantization, Writer
from tests.targets import start_or_skip

F32 = np.float32
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
# Each pair has an output that lies on an element or between two, where float32 misses it.
SIZES = [(14, 19), (20, 6), (26, 37), (26, 7), (14, 1), (3, 11), (2, 82), (299, 377), (264, 583)]
SCALES = [(26, 1.3), (20, 0.3), (26, 1.2), (20, 0.6), (6, 3.2), (137, 2.6), (10, 0.7)]


def row(size):
    return np.arange(1, size + 1, dtype=F32)[None]


def assert_as_onnxruntime(case):
    data, arrays = case.write()
    assert_array_equal(run_sartor(data, arrays)[0], run_onnxruntime(data, arrays)[0], strict=True)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinates", [each.value for each in Coordinates])
def test_onnx_nearest_resize(coordinates, rounding):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for size, count in SIZES:
        sizes = stored([1, count], np.int64)
        assert_as_onnxruntime(Case("Resize", row(size), None, None, sizes, **options))
    for size, scale in SCALES:
        assert_as_onnxruntime(Case("Resize", row(size), None, stored([1, scale]), **options))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_onnx_nearest_crop(rounding):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": rounding}
    for size, count, start in itertools.product((6, 26), (7, 15, 19), (0.1, 0.3)):
        region, sizes = stored([0, start, 1, 0.9]), stored([1, count], np.int64)
        assert_as_onnxruntime(Case("Resize", row(size), region, None, sizes, **options))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "ceil"])
def test_the_nearest_resizes_that_only_networks_have_are_exact(rounding):
    half = Fraction(1, 2)
    rounded = {
        "round_prefer_floor": lambda at: math.ceil(at - half),
        "round_prefer_ceil": lambda at: math.floor(at + half),
        "ceil": math.ceil,
    }[rounding]
    for size, count in itertools.product(range(1, 30), range(1, 45)):
        sampling = Sampling(1, size, count, None, Interpolation(rounding), Coordinates.HALF_PIXEL)
        exact = [rounded((n + half) * size / count - half) for n in range(count)]
        assert_array_equal(sampling.indices(), np.clip(exact, 0, size - 1), f"{size} to {count}")


def tflite_nearest(shape, sizes, dtype, corners, centres):
    writer = Writer()
    details = {} if dtype is F32 else {"quantization": Quantization([0.5], [0])}
    x = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    inputs = [writer.input("x", shape, dtype, **details), writer.constant(np.int32(sizes))]
    options = Options("ResizeNearestNeighbor", align_corners=corners, half_pixel_centers=centres)
    y = writer.tensor(dtype, **details)
    return writer.finish(writer.operator("RESIZE_NEAREST_NEIGHBOR", inputs, [y], options)), [x]


@pytest.mark.parametrize("dtype", [F32, np.int8, np.uint8, np.int16])
@pytest.mark.parametrize(("corners", "centres"), list(itertools.product((False, True), repeat=2)))
def test_tflite_nearest_resize(corners, centres, dtype):
    for (height, rows), (width, columns) in itertools.pairwise([(5, 5), (1, 4), *SIZES]):
        case = tflite_nearest((2, height, width, 1), (rows, columns), dtype, corners, centres)
        assert_array_equal(run_sartor(*case)[0], run_litert(*case)[0], strict=True)


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_kernels_pick_the_same_elements(backend):
    start_or_skip(backend)
    tie = Case("Resize", row(20), None, stored([1, 0.3]), nearest_mode="round_prefer_ceil").write()
    both_flags = tflite_nearest((1, 4, 7, 3), (4, 9), np.int8, corners=True, centres=True)
    for (data, arrays), peer in ((tie, run_onnxruntime), (both_flags, run_litert)):
        (result,) = sartor.load(data, backends=[backend]).run(arrays).values()
        assert_array_equal(result, peer(data, arrays)[0], strict=True)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_ties_in_a_nearest_grid_sample(padding, corners):
    across = F32(np.arange(-120, 121) / 40)
    grid = np.stack([across, np.zeros_like(across)], -1)[None, None]
    image = row(10 + corners).repeat(2, 0)[None, None]
    options = {"mode": "nearest", "padding_mode": padding, "align_corners": corners}
    assert_as_onnxruntime(Case("GridSample", image, grid, **options))


@pytest.mark.parametrize("step", [0.1, 0.3, -0.1])
def test_each_format_counts_a_range_its_own_way(step):
    for first, steps in itertools.product((0, 0.1, -0.7), range(1, 10)):
        numbers = [np.array(each, F32) for each in (first, first + steps * step, step)]
        writer = Writer()
        tflite = writer.finish(writer.operator("RANGE", map(writer.constant, numbers), [F32]))
        onnx, _ = Case("Range", *map(stored, numbers)).write()
        for data, peer in ((tflite, run_litert), (onnx, run_onnxruntime)):
            ours, theirs = run_sartor(data, [])[0], peer(data, [])[0]
            np.testing.assert_allclose(ours, theirs, 0, 1e-6, strict=True)
