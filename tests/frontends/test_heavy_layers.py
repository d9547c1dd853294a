"""Layers that take several kernels, on generated kernels alone, held against other engines."""

import struct

import numpy as np
import pytest

import sartor
from tests.frontends import recurrent_cases, transposed_cases
from tests.frontends.harness import assert_same, floats, run_litert
from tests.frontends.tflite import test_recurrent
from tests.frontends.tflite.writer import Writer

ONNX = [*transposed_cases.onnx_cases(), *recurrent_cases.onnx_cases()]
TFLITE = [*transposed_cases.tflite_cases()]
QUANTIZED = [*transposed_cases.quantized_cases()]
ONNX_NAMES, TFLITE_NAMES, QUANTIZED_NAMES = (
    {case.name for case in cases} for cases in (ONNX, TFLITE, QUANTIZED)
)
TFLITE_NAMES |= {case.name for case in test_recurrent.CASES}
QUANTIZED_NAMES |= {case.name for case in test_recurrent.CASES}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", [*ONNX, *TFLITE, *QUANTIZED], ids=str)
def test_agrees_with_its_peer(case, backend):
    data, arrays = case.write()
    model = sartor.load(data, backends=[backend], threads=1)
    assert_same(list(model.run(arrays).values()), getattr(case, "peer", run_litert)(data, arrays))


@pytest.mark.parametrize(("padding", "sizes"), [(1, (8, 12)), (2, (10, 12))])
def test_mediapipes_transposed_convolution_agrees_with_litert(padding, sizes):
    """Only LiteRT's default delegate knows it."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    writer, x = Writer(), floats(1, 4, 4, 3)
    inputs = [writer.input("x", x.shape), *map(writer.constant, (floats(5, 4, 3, 3), floats(5)))]
    outputs = [writer.tensor(np.float32, (1, *sizes, 5))]
    writer.operator(
        "Convolution2DTransposeBias", inputs, outputs, struct.pack("<3i", padding, 3, 2)
    )
    data = writer.finish(outputs)
    engine = litert.Interpreter(model_content=data)
    engine.allocate_tensors()
    engine.set_tensor(inputs[0], x)
    engine.invoke()
    model = sartor.load(data, backends=["cpu"], threads=1)
    assert_same(list(model.run(x).values()), [engine.get_tensor(outputs[0])])
