"""Three small models that between them use all that the format has.

The files in `version-1` were written from these, and are never written again.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

import sartor
from sartor import Quantization
from sartor import workloads as w
from tests.frontends.tflite.writer import Options
from tests.runtime.test_control_flow import one, subgraph
from tests.runtime.test_state import add_to, handle, initialised

F32 = np.float32


def ramp(*shape, dtype=F32):
    """Values of both signs in no order, which owe nothing to a random generator."""
    steps = (np.arange(np.prod(shape, dtype=int)) * 7 % 13 - 6).reshape(shape)
    return (steps / 4 if dtype == F32 else steps).astype(dtype)


def network():
    net = sartor.Network()
    x = net.input("x", ("batch", 2, 2, 4), example=(3, 2, 2, 4))
    scale = Quantization((0.1,), (3,))
    stored = net.input("stored", (None, 4), np.int8, quantization=scale)
    first, row, window = x[:1], x[0, 0, ...], w.Sliding(padding=((1, 0), (0, 0)))
    by_column = Quantization(tuple(0.01 * n for n in range(1, 10)), (0,) * 9, axis=1)
    weights = net.constant(ramp(4, 9, dtype=np.int8), quantization=by_column, name="weights")
    statistics = {"mean": ramp(4), "variance": [1, 2, 3, 4], "gamma": ramp(4), "beta": ramp(4)}
    gates = [ramp(2, 4) * n for n in (1, -1, 0.5, 2)], [ramp(2, 2)] * 4, [ramp(2)] * 4
    limits = {"most_detections": 2, "least_score": -np.inf, "most_overlap": 0.5}
    scores, anchors = net.softmax(row[None, :, :2]), np.abs(ramp(2, 4)) + 1
    results = [
        net.matmul(stored, weights, quantization=Quantization([0.05], [-1])),
        net.dequantize(net.quantize(row, scale, "i1")),
        net.conv(x, ramp(2, 2, 2, 2), ramp(2), stride=(2, 1), padding="same", groups=2),
        net.conv_transpose(first, ramp(1, 2, 1, 1), padding=[(0, -1), 0], layout="NCHW"),
        net.pool("l2", x, 2, stride=1, padding=[(1, 0), (0, 0)], count_padding=True),
        net.reshape(x, ("batch", -1))[:, 9:2:-2] * np.float32(2),
        net.broadcast(1.5, ["batch", 2]),
        net.batch_norm(first, **statistics, epsilon=0.5),
        net.instance_norm(first, gamma=2.0),
        net.l2_norm(row, (0, 1)),
        net.response_norm(row, 1, alpha=0.5),
        net.softmax(row, 0, beta=2, log=True),
        net.prelu(net.leaky_relu(net.elu(row, 0.5), 0.25), ramp(4)),
        net.hard_sigmoid(net.relu(net.clamp(row, high=1))),
        net.select(row > 0, net.unary("gelu_tanh", row), -3),
        net.reduce("mean", x, range(1, 3), keepdims=True),
        net.argmax(row, last=True, dtype=np.int32),
        net.argmin(row, 0),
        net.bitcast(net.cast(row * 4, np.int16), "uint16"),
        net.resize(first[..., :1], (3, 2), coordinates="align_corners"),
        net.transpose(net.stack([row, net.reverse(row, 1)], 1), (2, 0, 1)),
        net.concat(net.split(row, (1, 3), 1)[::-1], -1),
        *net.views(row, [(0, 1), (1, 0)], [(2, 2), (1, 4)]),
        net.gather(row, [3, -4], 1),
        net.gather_nd(row, np.int32([[1, 2]])),
        net.gather_elements(row, [[1], [3]], 1),
        net.scatter(row, [[1]], ramp(1, 4), combine="max"),
        net.pad(net.tile(row[:1], (1, 2)), [(0, 0), (2, 1)], "reflect"),
        net.channel_shuffle(net.space_to_depth(net.depth_to_space(first, 2), 4), 2),
        net.batch_to_space(net.space_to_batch(first, 2), 2, [(0, 1), (0, 0)]),
        net.shape(x, np.int32),
        net.cumulative("sum", row, exclusive=True, reverse=True),
        *net.top_k(row, 2, least=True),
        net.fourier(row[..., None], onesided=True),
        net.determinant(row[:, :2]),
        net.roi_align(first, F32([[0, 0, 1, 1]]), np.int64([0]), (1, 1), samples=2),
        *net.lstm(x[:1, 0], *gates, cell_clip=1),
        *net.detections(row[None], scores, anchors, classes=2, scales=[9] * 4, **limits),
        *net.apply(w.BatchNorm(1, 0.5), row, ramp(4), np.ones(4, F32), ramp(4), ramp(4)),
        *net.apply(w.Binary(w.BinaryFunction.SQUARED_DIFFERENCE), row, 1),
        *net.apply(w.Unary(w.UnaryFunction.TANH), row),
        *net.apply(w.Clamp(low=-1), *net.apply(w.LeakyRelu(0.9), row)),
        *net.apply(w.Concat(0), *net.apply(w.PRelu(), row, 0.5), row),
        *net.apply(w.Conv(window), first, ramp(2, 2, 4, 1)),
        *net.apply(w.Pool(w.Pooling.AVERAGE, (2, 2), window, count_padding=True), first),
        *net.apply(w.MatMul(), *net.apply(w.Transpose((1, 0)), row), row),
        *net.apply(w.Softmax(0, 0.5), *net.apply(w.Reshape((8,)), row)),
        *net.apply(w.Split((w.Region((0, 1), (2, 2)),)), row),
    ]
    for number, result in enumerate(results):
        net.output(result, f"y{number}")
    return net


def tflite():
    """A variable, a loop, a quantized layer, a custom operator and a second signature."""
    writer, types = initialised(), [((), np.int32), ((3,), F32)]

    def test(inner, i, x):
        return [one(inner, "GREATER", i, inner.constant(np.int32(0)), dtype=bool, shape=())]

    def body(inner, i, x):
        left = one(inner, "SUB", i, inner.constant(np.int32(1)), dtype=np.int32, shape=())
        return [left, one(inner, "ADD", x, x)]

    indices = [subgraph(writer, types, each) for each in (test, body)]
    options = Options("While", cond_subgraph_index=indices[0], body_subgraph_index=indices[1])
    count, x = writer.input("count", (), np.int32), writer.input("x", (3,))
    total = add_to(writer, handle(writer), x)
    _, doubled = writer.operator("WHILE", [count, total], [np.int32, F32], options)

    def scales(count, factor=1):
        return Quantization([factor * (n + 1) / 64 for n in range(count)], [0] * count, 0)

    one_scale = Quantization((0.5,), (-2,))
    image = writer.input(
        "image", (1, 2, 2, 2), np.int8, quantization=one_scale, signature=(-1, 2, 2, 2)
    )
    weights = writer.constant(ramp(9, 2, 2, 2, dtype=np.int8), quantization=scales(9))
    bias = writer.constant(ramp(9, dtype=np.int32), quantization=scales(9, 0.5))
    features = writer.tensor(np.int8, (1, 1, 1, 9), "features", quantization=one_scale)
    options = Options(
        "Conv2D", padding="VALID", stride_w=1, stride_h=1, fused_activation_function="RELU6"
    )
    writer.operator("CONV_2D", [image, weights, bias], [features], options)

    window = {"ksize": [1, 1, 1, 3, 1], "strides": [1] * 5, "padding": "VALID"}
    window["data_format"] = "NDHWC"
    volume = one(writer, "RESHAPE", total, writer.constant(np.int32([1, 1, 1, 3, 1])))
    (greatest,) = writer.operator("MaxPool3D", [volume], [F32], window)

    other = subgraph(writer, [((3,), F32)], lambda inner, x: [one(inner, "NEG", x)])
    return writer.finish([doubled, features, greatest], signatures={"main": 0, "negate": other})


def onnx():
    """A loop, a branch within it that reads from outside, and a type that NumPy lacks."""
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1], metadata_props: ["a": "b"]>
        sample (float[n, 3] x, int64 count) => (float[n, 3] y, float[] rows, float[] z) {
            yes = Constant<value = bool {1}>()
            y, rows = Loop(count, yes, x) <body = step (int64 i, bool go, float[n, 3] old) =>
                (bool on, float[n, 3] new, float row) {
                on = Identity(go)
                row = ReduceSum<keepdims = 0>(old)
                zero = Constant<value_float = 0.0>()
                above = Greater(row, zero)
                new = If(above) <
                    then_branch = a () => (float[n, 3] less) { less = Sub(old, offsets) },
                    else_branch = b () => (float[n, 3] more) { more = Mul(old, x) }>
            }>
            wide = Cast<to = 1>(narrow)
            padded = Pad<mode = "edge">(x, pads)
            turned = Transpose<perm = [1, 0]>(padded)
            product = MatMul(wide, turned)
            z = com.microsoft.QuickGelu<alpha = 1.5>(product)
        }""")
    model.graph.initializer.extend(
        [
            numpy_helper.from_array(F32([1, 2, 3]), "offsets"),
            numpy_helper.from_array(np.int64([0, 1, 0, 0]), "pads"),
            helper.make_tensor("narrow", TensorProto.BFLOAT16, (2, 4), ramp(8)),
        ]
    )
    return model.SerializeToString()


INPUTS = {
    "network": [ramp(2, 2, 2, 4), ramp(3, 4, dtype=np.int8)],
    "tflite": [np.array(2, np.int32), ramp(3), ramp(2, 2, 2, 2, dtype=np.int8)],
    "onnx": [ramp(2, 3), np.array(3)],
}
