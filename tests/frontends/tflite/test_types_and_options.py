"""The types that a TFLite file declares, and the options that change them or the arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import tflite

import sartor
from sartor import ModelError, Quantization, UnsupportedError
from tests.frontends.harness import assert_same, run_litert, run_sartor
from tests.frontends.tflite.newest_schema import BACKENDS, edited, run_on
from tests.frontends.tflite.quantized_cases import FLOAT, bias, filters, window
from tests.frontends.tflite.quantized_writer import (
    I8,
    I16,
    I32,
    I64,
    U8,
    Case,
    Tensor,
    on_grid,
    plain,
    reals,
)
from tests.frontends.tflite.writer import Options, Writer

INT32, INT64 = tflite.TensorType.INT32, tflite.TensorType.INT64
X, WEIGHTS, Y = on_grid(I16, 8, 0, (1, 6, 6, 4)), filters((5, 3, 3, 4), 0), on_grid(I16, 37)


def convolution(bias_type, offsets):
    options = window("Conv2D", quantized_bias_type=bias_type)
    return Case("CONV_2D", [X, WEIGHTS, offsets], [Y], options).write()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bias_type_decides_how_a_transposed_convolution_without_one_rounds(backend):
    results = []
    for bias_type in (INT32, INT64):
        options = window("TransposeConv", padding="VALID", quantized_bias_type=bias_type)
        case = Case("TRANSPOSE_CONV", [plain([1, 8, 8, 5]), WEIGHTS, X], [Y], options)
        results += run_on(backend, *case.write())
        assert_same(results[-1:], run_litert(*case.write()))
    assert not np.array_equal(*results)


@pytest.mark.parametrize(("bias_type", "dtype"), [(INT32, I32), (INT64, I64)])
def test_a_convolution_without_a_bias_is_one_with_zeros_of_the_bias_type(bias_type, dtype):
    zeros = bias(X, WEIGHTS, 5, dtype).holding(np.zeros(5))
    assert_same(run_sartor(*convolution(bias_type, None)), run_litert(*convolution(0, zeros)))


def test_a_bias_type_that_cannot_be_followed_is_named():
    with pytest.raises(ModelError, match="quantized_bias_type is int32, but its bias is int64"):
        run_sartor(*convolution(INT32, bias(X, WEIGHTS, 5, I64)))
    with pytest.raises(UnsupportedError, match="quantized_bias_type=7"):
        run_sartor(*convolution(tflite.TensorType.INT16, None))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("axis", [None, 0])
def test_a_lookup_may_give_float16(axis, backend):
    operands = [Tensor(I32([4, 1])), filters((5, 8), axis, scale=0.013)]
    data, arrays = Case("EMBEDDING_LOOKUP", operands, [plain(0, np.float16)]).write()
    np.testing.assert_array_equal(
        run_on(backend, data, arrays), run_litert(data, arrays), strict=True
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [I8, U8])
def test_softmax_from_bytes_to_int16_and_back(dtype, backend):
    writer, x = Writer(), on_grid(dtype, 12, 2, (6, 20))
    source = writer.input("x", x.array.shape, dtype, quantization=x.quantization)
    wide = writer.tensor(I16, quantization=Quantization((2**-16,), (-32768,)))
    narrow = writer.tensor(I8, quantization=Quantization((2**-9,), (-128,)))
    writer.operator("SOFTMAX", [source], [wide], Options("Softmax", beta=1.0))
    data = writer.finish([wide, *writer.operator("QUANTIZE", [wide], [narrow])])
    assert_same(run_on(backend, data, [x.array]), run_litert(data, [x.array]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX"])
def test_a_row_whose_exponentials_overflow_litert_s_sum(name, backend):
    x = on_grid(I8, 2, 0, (1, 30000))
    powers = np.exp(x.array * x.quantization.scale[0])
    if name == "SOFTMAX":
        y, options = Tensor(I16(0), Quantization((2**-16,), (-32768,))), Options("Softmax", beta=1)
        exact = powers / powers.sum() * 2**16 - 32768
    else:
        y, options = Tensor(I8(0), Quantization((1 / 16,), (127,))), None
        exact = np.log(powers / powers.sum()) * 16 + 127
    (ours,) = run_on(backend, *Case(name, [x], [y], options).write())
    np.testing.assert_allclose(ours, exact, rtol=0, atol=0.501)


@pytest.mark.parametrize(
    "case",
    [
        Case("RELU", [reals(3)], [plain(0, np.float16)]),
        Case("RESHAPE", [reals(4), plain([2, 2])], [plain(0)]),
        Case("BATCH_MATMUL", [reals(2, 3), filters((3, 4))], [Y], Options("BatchMatMul")),
        Case("EMBEDDING_LOOKUP", [Tensor(I32([1])), reals(3, 4).stored], [plain(0, np.float16)]),
    ],
    ids=str,
)
def test_a_result_of_another_type_than_the_declared_one_is_an_error(case):
    with pytest.raises(ModelError, match=r"it gives float32, but tensor 'y0' is \w+"):
        run_sartor(*case.write())


def test_where_litert_sets_the_type_the_model_says_so():
    data, arrays = Case("LESS", [reals(3), reals(3)], [FLOAT]).write()
    assert sartor.load(data, backends=["reference"]).outputs[0].dtype == bool
    assert_same(run_sartor(data, arrays), run_litert(data, arrays))


def test_dynamic_range_weights_count_from_their_zero_point():
    weights = filters((5, 16), zero_point=3)
    weights = weights.holding(weights.array // 2)
    centred = Tensor(weights.array - I8(3), replace(weights.quantization, zero_point=(0,)), True)
    x, options = reals(2, 16), Options("FullyConnected")
    ours, theirs = (Case("FULLY_CONNECTED", [x, w], [FLOAT], options) for w in (weights, centred))
    assert_same(run_sartor(*ours.write()), run_litert(*theirs.write()))


def test_custom_options_that_lie_after_the_flatbuffer_reach_the_users_function():
    def move_out(model, graph):
        (entry,) = graph.operators
        entry.largeCustomOptionsOffset, entry.largeCustomOptionsSize = 1024, 3

    data, arrays = Case("Offset", [reals(3)], [FLOAT]).write()
    data = edited(data, move_out).ljust(1024, b"\0") + bytes([1, 2, 3])
    offset = sartor.Operator(lambda x, options: x + np.frombuffer(options, U8), [((3,), "float32")])
    results = run_sartor(data, arrays, operators={"Offset": offset})
    assert_same(results, [arrays[0] + U8([1, 2, 3])])
