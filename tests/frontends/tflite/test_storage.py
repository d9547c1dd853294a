"""The ways in which TFLite files hold weights: sparse, in 4 bits, in blocks or appended."""

import numpy as np
import pytest

import sartor
from sartor import ModelError, Quantization
from tests.frontends.harness import assert_same, floats, run_litert, run_sartor
from tests.frontends.tflite.helpers import run
from tests.frontends.tflite.quantized_cases import bias, filters, window
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    I32,
    U8,
    Case,
    Tensor,
    on_grid,
    plain,
    reals,
)
from tests.frontends.tflite.writer import Options, Writer, type_code


def csr(segments, indices, dtype=I32):
    return np.array(segments, dtype), np.array(indices, dtype)


# Of a tensor of 4 by 6, and with how many values each has.
SPARSITIES = {
    "rows": (([0, 1], None, [4, csr([0, 2, 2, 3, 5], [0, 5, 3, 1, 2], U8)]), 5),
    "columns": (([1, 0], None, [csr([0, 2], [1, 4]), csr([0, 1, 3], [3, 0, 2], np.uint16)]), 3),
    "strips": (([0, 1, 2], [1], [4, csr([0, 1, 1, 3, 4], [1, 0, 1, 0]), 3]), 12),
    "blocks": (([0, 1, 2, 3], [0, 1], [2, csr([0, 2, 3], [0, 2, 1]), 2, 2]), 12),
}


def sparse_file(sparsity, count, dtype=F32):
    writer = Writer()
    details = {"quantization": Quantization((0.5,), (0,))} if dtype == I8 else {}
    values = writer.constant(np.arange(1, count + 1).astype(dtype), sparsity=sparsity, **details)
    writer.tensors[values].shape = (4, 6)
    (dense,) = writer.operator("DENSIFY", [values], [writer.tensor(dtype, (4, 6), **details)])
    if dtype != F32:
        (dense,) = writer.operator("DEQUANTIZE", [dense], [F32])
    x = writer.input("x", (4, 6))
    return writer.finish(writer.operator("ADD", [x, dense], [F32], Options("Add")))


@pytest.mark.parametrize("dtype", [F32, np.float16, I8])
@pytest.mark.parametrize("form", SPARSITIES)
def test_sparse_weights(form, dtype):
    data, x = sparse_file(*SPARSITIES[form], dtype), floats(4, 6)
    assert_same(run_sartor(data, [x]), run_litert(data, [x]))


@pytest.mark.parametrize(
    ("order", "blocked", "levels", "cause"),
    [
        ([0, 0], None, [4, 6], "levels do not fit"),
        ([0, 1, 2], [2], [4, 6, 1], "levels do not fit"),
        ([0, 1, 2], [1], [4, 1, 4], "blocks do not divide"),
        ([0, 1], None, [4, 5], "size 5, not 6"),
        ([0, 1], None, [4, csr([0, 1, 2], [0, 1])], "segments do not fit"),
        ([0, 1], None, [4, csr([0, 2, 1, 2, 2], [0, 1])], "segments do not fit"),
        ([0, 1], None, [4, csr([0, 1, 2, 2, 2], [0, 6])], "outside an axis of 6"),
        ([0, 1], None, [4, 6], "need 96 bytes, but have 8"),
    ],
)
def test_damaged_sparse_weights(order, blocked, levels, cause):
    with pytest.raises(ModelError, match=f"tensor 't0': .*{cause}"):
        sartor.load(sparse_file((order, blocked, levels), 2))


def four_bit_cases():
    def small(shape, axis):
        weights = filters(shape, axis, scale=2.0**-3)
        return weights.holding(weights.array >> 4)

    x, y = on_grid(I8, 8, -9, (1, 4, 4, 3)), on_grid(I8, 40, 5)
    for name, shape, axis, options in (
        ("CONV_2D", (5, 3, 3, 3), 0, window("Conv2D")),
        ("DEPTHWISE_CONV_2D", (1, 3, 3, 3), 3, window("DepthwiseConv2D", depth_multiplier=1)),
        ("FULLY_CONNECTED", (5, 12), 0, Options("FullyConnected")),
        ("FULLY_CONNECTED", (5, 12), None, Options("FullyConnected")),
    ):
        weights = small(shape, axis)
        yield Case(name, [x, weights, bias(x, weights, shape[axis or 0], I32)], [y], options)
    result = [plain(0, F32)]
    operands = [reals(3, 12), small((5, 12), 0), reals(5).stored]
    yield Case("FULLY_CONNECTED", operands, result, Options("FullyConnected"))
    yield Case("EMBEDDING_LOOKUP", [Tensor(I32([4, 0])), small((5, 6), 0)], result)
    yield Case("DEQUANTIZE", [small((3, 5), None)], result)


def in_four_bits(writer):
    """The first constant of the file."""
    tensor = next(each for each in writer.tensors if each.buffer)
    values = np.frombuffer(writer.buffers[tensor.buffer], U8) & 15
    values = np.append(values, U8([0] * (len(values) % 2)))
    tensor.type = type_code("INT4")
    writer.buffers[tensor.buffer] = (values[::2] | values[1::2] << 4).tobytes()


@pytest.mark.parametrize("case", list(four_bit_cases()), ids=str)
def test_weights_of_four_bits(case):
    data, arrays = case.write(in_four_bits)
    assert_same(run(data, arrays, "cpu"), run_litert(data, arrays))


def test_four_bit_weights_that_are_cut_short():
    def cut(writer):
        in_four_bits(writer)
        writer.buffers[1] = writer.buffers[1][1:]

    *_, case = four_bit_cases()
    with pytest.raises(ModelError, match="15 values of int4 are not 7 bytes"):
        sartor.load(case.write(cut)[0])


def test_float16_weights_after_the_flatbuffer():
    writer, x, weights = Writer(), floats(2, 6), floats(5, 6).astype(np.float16)
    (wide,) = writer.operator(
        "DEQUANTIZE", [writer.constant(weights)], [writer.tensor(F32, (5, 6))]
    )
    operands = [writer.input("x", x.shape), wide, -1]
    outputs = writer.operator("FULLY_CONNECTED", operands, [F32], Options("FullyConnected"))
    writer.buffers[1] = range(2048, 2048 + weights.nbytes)
    data = writer.finish(outputs).ljust(2048, b"\0") + weights.tobytes()
    assert_same(run(data, [x], "cpu"), run_litert(data, [x]))
    with pytest.raises(ModelError, match="truncated"):
        sartor.load(data[:-1])


def blockwise_file(name, block=32):
    weights = Tensor(np.arange(5 * 64).reshape(5, 64).astype(I8) * 7 // 3 % 16 - 8).stored

    def edit(writer):
        in_four_bits(writer)
        scales = writer.constant(np.linspace(0.1, 2, 10, dtype=np.float16).reshape(5, 2))
        writer.tensors[1].blocks = (scales, -1, block)

    if name == "EMBEDDING_LOOKUP":
        return Case(name, [Tensor(I32([4, 0])), weights], [plain(0, F32)]).write(edit)
    options = Options("FullyConnected", keep_num_dims=True)
    operands = [reals(2, 3, 64, middle=1), weights, reals(5).stored]
    return Case(name, operands, [plain(0, F32)], options).write(edit)


@pytest.mark.parametrize("name", ["EMBEDDING_LOOKUP", "FULLY_CONNECTED"])
def test_weights_with_a_scale_for_each_block(name):
    data, arrays = blockwise_file(name)
    assert_same(
        run(data, arrays, "cpu"), run_litert(data, arrays, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    )
    with pytest.raises(ModelError, match="one scale for each block"):
        sartor.load(blockwise_file(name, block=16)[0])
