"""Small models of several kinds, as ONNX Runtime's quantizers write them."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import sartor
from tests.frontends.harness import run_onnxruntime
from tests.frontends.serialized.helpers import convert

quantization = pytest.importorskip("onnxruntime.quantization")

MODELS = {
    "convolutions": (
        """(float[1,3,8,8] x) => (float[1,5] y) <int64[8] margins = {0,0,1,1,0,0,1,1}> {
        c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) m = MaxPool<kernel_shape=[2,2]>(r)
        p = Pad(m, margins) d = Conv<group=4>(p, v) l = LeakyRelu(d) s = Sigmoid(m) t = Mul(l, s)
        u = Add(t, m) j = Concat<axis=1>(u, m)
        a = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(j)
        g = GlobalAveragePool(a) f = Flatten(g) z = Gemm<transB=1>(f, k, h) y = Softmax(z)}""",
        {"w": (4, 3, 3, 3), "b": (4,), "v": (4, 1, 3, 3), "k": (5, 8), "h": (5,)},
    ),
    "recurrent": (
        """(float[5,2,8] x) => (float[5,2,2,3] y) {
        s = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b) y = MatMul(s, k)}""",
        {"w": (2, 16, 8), "r": (2, 16, 4), "b": (2, 32), "k": (4, 3)},
    ),
    "transformer": (
        """(int32[2,3] x) => (float[2,3,8] y) <float[2,3,8] e, float[2,3,8] a, int32[2] n> {
        e, n = com.microsoft.EmbedLayerNormalization<epsilon=1e-5>(x, "", t, p, "", g, h)
        a = com.microsoft.Attention<num_heads=2>(e, w, b) m = MatMul(a, k) s = Add(m, e)
        y = LayerNormalization(s, gain)}""",
        {"t": (5, 8), "p": (3, 8), "g": (8,), "h": (8,), "w": (8, 24), "b": (24,)}
        | {"k": (8, 8), "gain": (8,)},
    ),
}


class Calibration:
    def __init__(self, x):
        self._feeds = iter([{"x": x}])

    def get_next(self):
        return next(self._feeds, None)


def quantized(folder, name, way, per_channel):
    """With weights of 7 bits, since ONNX Runtime's products of bytes may saturate."""
    (text, shapes), random = MODELS[name], np.random.default_rng(0)
    sets = '["": 21, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {sets}> g {text}")
    for key, shape in shapes.items():
        weights = random.normal(0, 0.4, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, key))
    shape = [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim]
    x = random.uniform(-2, 2, shape).astype(np.float32)
    x = random.integers(0, 5, shape, np.int32) if name == "transformer" else x
    paths, how = (folder / "float.onnx", folder / "quantized.onnx"), {"per_channel": per_channel}
    onnx.save(model, paths[0])
    if way == "dynamic":
        quantization.quantize_dynamic(*paths, reduce_range=True, **how)
    else:
        how |= {"quant_format": quantization.QuantFormat[way], "reduce_range": True}
        how |= {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(*paths, Calibration(x), **how)
    return paths[1].read_bytes(), x


@pytest.mark.sampled(4)
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("way", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("name", MODELS)
def test_what_they_write_gives_onnx_runtimes_results(tmp_path, name, way, per_channel):
    data, x = quantized(tmp_path, name, way, per_channel)
    (expected,) = run_onnxruntime(data, [x])
    source, backends = (
        (data, ["cpu", "reference"]) if per_channel else (convert(data), ["reference"])
    )
    (result,) = sartor.load(source, backends=backends).run(x).values()
    # Float noise can move a value across a rounding step, of which the range has 255.
    np.testing.assert_allclose(result, expected, 0, np.ptp(expected) / 200, strict=True)
