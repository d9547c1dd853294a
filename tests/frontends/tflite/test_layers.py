"""TFLite's response normalization, dilated convolutions, and what only Arm NN runs quantized."""

import numpy as np
import pytest

import sartor
from sartor.frontends.tflite.operators.quantized.elementwise import THROUGH_FLOATS
from tests.frontends.harness import assert_same, floats, run_litert
from tests.frontends.tflite.helpers import BACKENDS, run
from tests.frontends.tflite.quantized_cases import window
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    I32,
    Case,
    Tensor,
    on_grid,
    plain,
    reals,
)
from tests.frontends.tflite.writer import Options, Writer
from tests.targets import start_or_skip

RESPONSE = "LOCAL_RESPONSE_NORMALIZATION"


def response(radius):
    return Options("LocalResponseNormalization", radius=radius, bias=1.5, alpha=0.3, beta=0.75)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("radius", [0, 2, 20])
def test_local_response_normalization(radius, backend):
    """LiteRT's reference kernel has a window one too short, unlike its default one."""
    start_or_skip(backend)
    data, arrays = Case(RESPONSE, [reals(2, 3, 2, 7)], [plain(0, F32)], response(radius)).write()
    assert_same(run(data, arrays, backend), run_litert(data, arrays, "BUILTIN"))


@pytest.mark.parametrize("name", THROUGH_FLOATS)
def test_what_only_arm_nn_runs_quantized_is_the_float_operator_rounded(name):
    pooling = window("Pool2D", filter_height=2, filter_width=3)
    options = {"L2_POOL_2D": pooling, RESPONSE: response(1)}.get(name)
    count = 2 if name == "POW" else 1
    operands, y = [on_grid(I8, 2.3, -128, (1, 4, 5, 6)) for _ in range(count)], on_grid(I8, 9.1, 4)
    operands = [x.holding(np.maximum(x.array, -120)) for x in operands]
    data, arrays = Case(name, operands, [y], options).write()
    with pytest.raises(RuntimeError):
        run_litert(data, arrays)
    model = sartor.load(data, backends=["reference"])
    real = [Tensor(info.dequantize(x)) for info, x in zip(model.inputs, arrays, strict=True)]
    (expected,) = run_litert(*Case(name, real, [plain(0, F32)], options).write(), "BUILTIN")
    assert_same(model.run(arrays).values(), [model.outputs[0].quantize(expected)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dilated_convolution_that_is_spelt_out(backend):
    start_or_skip(backend)
    writer, x = Writer(), floats(2, 7, 9, 3)
    blocks, margins = writer.constant(I32([2, 3])), writer.constant(I32([[2, 3], [3, 3]]))
    (y,) = writer.operator(
        "SPACE_TO_BATCH_ND", [writer.input("x", x.shape), blocks, margins], [F32]
    )
    weights = [writer.constant(floats(4, 3, 3, 3)), writer.constant(floats(4))]
    (y,) = writer.operator("CONV_2D", [y, *weights], [F32], window("Conv2D", padding="VALID"))
    crops = writer.constant(I32([[0, 1], [0, 0]]))
    data = writer.finish(writer.operator("BATCH_TO_SPACE_ND", [y, blocks, crops], [F32]))
    assert_same(run(data, [x], backend), run_litert(data, [x]))
