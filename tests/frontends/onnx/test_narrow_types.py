"""Operators that move or select elements of the types that NumPy lacks leave them as they are."""

import ml_dtypes
import numpy as np
import pytest

import sartor
from tests.frontends.harness import Weight, run_reference, run_sartor, stored
from tests.frontends.onnx.writer import Case

FLOATS = ["float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "float4_e2m1fn"]
KINDS = ["bfloat16", *FLOATS, "int4", "uint4", "int2", "uint2"]


def listed(*numbers):
    return stored(numbers, np.int64)


def patterns(kind):
    """256 patterns of bits, among them the infinities, both zeros and several NaNs."""
    if kind == "bfloat16":
        chosen = [0, 0x8000, 1, 0x3F80, 0x7F80, 0xFF80, 0x7F81, 0x7FC0, 0xFFC5]
        return np.resize(np.array(chosen, np.uint16), (1, 4, 8, 8))
    width = (ml_dtypes.finfo if kind in FLOATS else ml_dtypes.iinfo)(kind).bits
    return (np.arange(256) % 2**width).astype(np.uint8).reshape(1, 4, 8, 8)


def moves(x):
    order, half = np.arange(256).reshape(x.shape)[..., ::-1] % 8, x[:, :2].copy()
    yield Case("Identity", x)
    yield Case("Dropout", x)
    yield Case("Reshape", x, listed(16, 16))
    yield Case("Flatten", x)
    yield Case("Squeeze", x)
    yield Case("Unsqueeze", x, listed(1))
    yield Case("Transpose", x)
    yield Case("Expand", x, listed(2, 1, 1, 1))
    yield Case("Tile", x, listed(1, 1, 2, 1))
    yield Case("Concat", x, half, axis=1)
    yield Case("Split", x, axis=1, num_outputs=2, outputs=2)
    yield Case("Slice", x, listed(-1), listed(-9), listed(3), listed(-1))
    yield Case("Pad", x, listed(0, 0, 1, 0, 0, 0, 0, 2), Weight(x[0, 3, 7, 7, ...]))
    yield Case("Pad", x, listed(0, 0, 1, 0, 0, 0, 0, 2), mode="reflect")
    yield Case("Gather", x, listed(3, 1), axis=1)
    yield Case("GatherElements", x, Weight(order), axis=3)
    yield Case("GatherND", x, listed([0, 1], [0, 3]))
    yield Case("ScatterElements", x, Weight(order), x, axis=3)
    yield Case("ScatterND", x, listed([0, 0], [0, 2]), x[0, 1::2].copy())
    yield Case("TensorScatter", x, x[:, :, 6:].copy(), opset=24)
    yield Case("Where", order % 2 == 0, x, x[..., ::-1].copy())
    yield Case("Compress", x, np.array([False, True, False, True]), axis=1)
    yield Case("Trilu", x)
    yield Case("DepthToSpace", x, blocksize=2)
    yield Case("SpaceToDepth", x, blocksize=2)
    yield Case("ReverseSequence", x[0], listed(8, 3, 8, 5), batch_axis=0, time_axis=1)
    yield Case("CenterCropPad", x, listed(10, 9), axes=[2, 3])
    yield Case("OneHot", np.array([0, 2]), listed(3), x[0, 3, 7, 4::3].copy())
    yield Case("Resize", x, None, stored([1, 1, 2, 1]))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", KINDS)
def test_moving_elements_keeps_their_bits(kind):
    """The same operator on plain integers says where each element must go."""
    bits = patterns(kind)
    for case, plain in zip(moves(bits.view(kind)), moves(bits), strict=True):
        for ours, theirs in zip(run_sartor(*case.write()), run_sartor(*plain.write()), strict=True):
            assert ours.dtype == kind, case
            np.testing.assert_array_equal(ours.view(bits.dtype), theirs, str(case), strict=True)


def test_kernels_move_the_same_bits():
    bits = patterns("float8_e5m2")
    data, arrays = Case("Transpose", bits.view("float8_e5m2")).write()
    (result,) = sartor.load(data).run(arrays).values()
    np.testing.assert_array_equal(result.view(np.uint8), bits.T)


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e5m2"])
def test_selecting_by_size_keeps_infinities(kind):
    def selections(x):
        yield Case("Max", x, x[..., ::-1].copy())
        yield Case("Min", x, x[..., ::-1].copy())
        yield Case("Relu", x)
        yield Case("Clip", x, Weight(x[0, 0, 1, ...]))
        yield Case("ReduceMin", x)
        yield Case("TopK", x, listed(4), outputs=2)
        yield Case("Unique", x)
        yield Case("MaxPool", x, kernel_shape=[2])

    x = np.array([[[np.inf, 1, -np.inf, -2]]], np.float32)
    for case, wide in zip(selections(x.astype(kind)), selections(x), strict=True):
        ours, theirs = run_sartor(*case.write())[0], run_reference(*wide.write())[0]
        assert ours.dtype == kind, case
        np.testing.assert_array_equal(ours.astype(np.float32), theirs, str(case))
