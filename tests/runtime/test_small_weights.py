"""Weights of 4, 8 and 16 bits take about that much memory, and give the results of plain ones."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import sartor
from sartor.backends.interface import Backend
from tests.frontends.harness import assert_same, floats
from tests.frontends.onnx.quantized_cases import whole
from tests.frontends.onnx.writer import onnx_model
from tests.targets import start_or_skip

CHANNELS, DEPTH, BLOCK = 208, 128, 32
F16, F32 = np.float16, np.float32


@pytest.fixture
def run(monkeypatch):
    """Runs nodes on some inputs. Returns the results, and the bits in memory for each weight."""
    monkeypatch.setenv("SARTOR_CACHE", "off")
    sizes, make = {}, Backend.device_constant

    def recording(backend, constant):
        sizes[constant] = constant.array().nbytes
        return make(backend, constant)

    monkeypatch.setattr(Backend, "device_constant", recording)

    def run(nodes, inputs, weights, backend="cpu", outputs=("y",)):
        start_or_skip(backend)
        data = onnx_model(nodes, inputs, outputs, weights).SerializeToString()
        results = list(sartor.load(data, backends=[backend]).run(inputs).values())
        return results, 8 * sum(sizes.values()) / (CHANNELS * DEPTH)

    return run


def wide(array):
    return array.astype(np.float64)


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_a_tied_embedding_is_held_once(run, backend):
    packed = whole(np.uint8, CHANNELS, DEPTH // BLOCK, BLOCK // 2)
    scales = floats(CHANNELS, DEPTH // BLOCK).astype(F16).astype(F32)
    form = {"domain": "com.microsoft", "block_size": BLOCK}
    nodes = [
        helper.make_node("Reshape", ["w", "shape"], ["table"]),
        helper.make_node("GatherBlockQuantized", ["table", "ids", "s"], ["x"], **form),
        helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], K=DEPTH, N=CHANNELS, **form),
    ]
    weights, ids = {"w": packed, "s": scales, "shape": np.array([CHANNELS, -1])}, np.array([3, 200])
    results, bits = run(nodes, {"ids": ids}, weights, backend)
    steps = np.stack([packed & 15, packed >> 4], -1).reshape(CHANNELS, DEPTH)
    real = (wide(steps) - 8) * scales.repeat(BLOCK, 1)
    assert_same(results, [F32(real[ids] @ real.T)])
    assert bits == 4.5


@pytest.mark.parametrize(
    ("kind", "dtype", "axis", "most"),
    [(ml_dtypes.int4, F32, 0, 5.5), (np.uint8, F32, 1, 9.5), (ml_dtypes.uint4, F16, 0, 5)],
)
def test_a_product_reads_the_blocks_of_dequantize_linear(run, kind, dtype, axis, most):
    shapes = (CHANNELS, DEPTH), (CHANNELS, DEPTH // BLOCK)
    steps, zero_points = (whole(np.int8, *each).astype(kind) for each in shapes)
    scales, x = floats(*shapes[1]).astype(dtype) / 8, floats(3, DEPTH).astype(dtype)
    weights = {"w": steps, "s": scales, "z": zero_points}
    weights = {name: each if axis else each.T for name, each in weights.items()}
    nodes = [
        helper.make_node("DequantizeLinear", [*weights], ["real"], axis=axis, block_size=BLOCK),
        helper.make_node("Gemm", ["x", "real"], ["product"], transB=axis),
        helper.make_node("Neg", ["product"], ["y"]),
    ]
    (result,), bits = run(nodes, {"x": x}, weights)
    real = (wide(steps) - wide(zero_points).repeat(BLOCK, 1)) * scales.repeat(BLOCK, 1)
    expected = (-wide(x) @ wide(real.astype(dtype)).T).astype(dtype)
    if dtype == F16:  # a few sums lie so near a tie that they round the other way
        np.testing.assert_allclose(result, expected, rtol=2**-10, atol=1e-4, strict=True)
        assert np.mean(result == expected) > 0.98
    else:
        assert_same([result], [expected])
    assert bits < most


def test_a_lookup_reads_the_blocks_of_dequantize_linear(run):
    steps = whole(np.int8, CHANNELS, DEPTH).astype(ml_dtypes.int4)
    scales, ids = floats(CHANNELS, DEPTH // BLOCK).astype(F16), np.array([[7, -1]])
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s"], ["real"], block_size=BLOCK),
        helper.make_node("Gather", ["real", "ids"], ["y"]),
    ]
    (result,), bits = run(nodes, {"ids": ids}, {"w": steps, "s": scales})
    np.testing.assert_array_equal(result, F16(wide(steps) * scales.repeat(BLOCK, 1))[ids])
    assert bits == 4.5


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_float16_weights_stay_so_through_a_cast_and_a_transpose(run, backend):
    x, weights = floats(5, DEPTH), floats(CHANNELS, DEPTH).astype(F16)
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=1),
        helper.make_node("Gemm", ["x", "wide"], ["y"], transB=1),
    ]
    results, bits = run(nodes, {"x": x}, {"w": weights}, backend)
    assert_same(results, [F32(wide(x) @ wide(weights).T)])
    assert bits < 20  # with the padding of a last tile


@pytest.mark.parametrize(("kind", "last"), [(F16, 1), (ml_dtypes.bfloat16, 1e30)])
@pytest.mark.parametrize("is_exact", [True, False])
def test_a_single_row_has_its_weights_narrowed_only_if_all_are_exact(run, kind, last, is_exact):
    weights, x = floats(DEPTH, CHANNELS).astype(kind).astype(F32), np.eye(DEPTH, dtype=F32)[-1:]
    weights[-1, -1] = kind(last) if is_exact else 1 + 2**-20
    (result,), bits = run([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": weights})
    np.testing.assert_array_equal(result, weights[-1:])
    assert bits == (16 if is_exact else 32)
