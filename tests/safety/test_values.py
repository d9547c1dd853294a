"""No value of an input traps or reads outside a tensor, and every back end makes the same of it."""

import numpy as np
import pytest
from onnx import helper

import sartor
from sartor import InputError
from tests.frontends.harness import assert_same, floats, run_litert, run_onnxruntime, run_reference
from tests.frontends.network.helpers import I8, network, q
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer
from tests.safety.models import onnx_text

node = helper.make_node
# OpenCL is slow to compile, and the table of operators holds it to the reference on these values.
ON_THE_HOST = ["reference", "cpu"]
ODD = np.array([np.nan, np.inf, -np.inf, 0, -1.5, 2.5, 7], np.float32)


def outputs(source, backend_name, *arrays):
    return list(sartor.load(source, backends=[backend_name]).run(list(arrays)).values())


def refuses_each_bad_index(model, good, bad):
    """In every input in turn, and at either end of it. The model runs as before afterwards."""
    expected = list(model.run(good).values())
    for slot, indices in enumerate(good):
        for place in (0, -1):
            for index in bad:
                wrong = indices.copy()
                wrong.flat[place] = np.array(index).astype(wrong.dtype)
                if -5 <= wrong.flat[place] < 5:  # the type is too narrow for it
                    continue
                with pytest.raises(InputError, match="out of range"):
                    model.run([*good[:slot], wrong, *good[slot + 1 :]])
    assert_same(model.run(good).values(), expected)


BAD = (5, -6, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63))


def test_onnx_indices_are_checked(backend_name):
    nodes = [
        node("Gather", ["table", "rows"], ["a"]),
        node("Gather", ["table", "columns"], ["picked"], axis=1),
        node("ReduceSum", ["picked"], ["b"]),
        node("GatherElements", ["table", "elements"], ["c"], axis=1),
        node("GatherND", ["table", "pairs"], ["d"]),
        node("ScatterElements", ["table", "places", "table"], ["e"]),
        node("ScatterND", ["table", "targets", "table"], ["f"]),
    ]
    shapes = {"rows": (19,), "columns": (19,), "elements": (5, 19), "pairs": (19, 2)}
    shapes |= {"places": (5, 5), "targets": (5, 1)}
    inputs = {name: np.resize(np.arange(-5, 5), shape) for name, shape in shapes.items()}
    inputs["columns"] = inputs["columns"].astype(np.int32)
    data = onnx_model(nodes, inputs, "abcdef", {"table": floats(5, 5)}).SerializeToString()
    model = sartor.load(data, backends=[backend_name])
    refuses_each_bad_index(model, list(inputs.values()), BAD)


def test_tflite_indices_are_checked(backend_name):
    writer = Writer()
    table, stored = writer.constant(floats(5, 5)), np.ones((5, 4), I8)
    narrow = writer.constant(stored, quantization=q(0.5))
    good = [np.arange(18, dtype=dtype) % 5 for dtype in ("i4", "i4", "i2", "i8")]
    good[3] = good[3].reshape(9, 2)
    a, b, c, d = (writer.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(good))
    results = [*writer.operator("EMBEDDING_LOOKUP", [a, table], [np.float32])]
    results += writer.operator("EMBEDDING_LOOKUP", [b, narrow], [np.float32])
    results += writer.operator("GATHER", [table, c], [np.float32], Options("Gather", axis=1))
    results += writer.operator("GATHER_ND", [table, d], [np.float32])
    refuses_each_bad_index(sartor.load(writer.finish(results), backends=[backend_name]), good, BAD)


@pytest.mark.parametrize("given", ["at run time", "as a constant"])
def test_integer_division_never_traps(backend_name, given):
    """Over 0 it gives 0, and the lowest integer over -1 wraps round to itself."""
    dtypes, functions = ("i4", "i8"), ("div", "floor_mod")
    arrays = [np.resize(np.array([np.iinfo(each).min, 7, 0], each), 19) for each in dtypes]
    divisors = [np.array([number]).astype(each) for each in dtypes for number in (0, -1)]

    def build(net, *inputs):
        over = inputs[len(arrays) :] or [net.constant(each) for each in divisors]
        return [net.binary(f, inputs[n // 2], b) for n, b in enumerate(over) for f in functions]

    inputs = arrays + divisors * (given == "at run time")
    expected = [x * factor for x in arrays for factor in (0, 0, -1, 0)]
    assert_same(outputs(network(build, *inputs), backend_name, *inputs), expected)


def test_empty_tensors_work(backend_name):
    data = onnx_text("""g(float[n, 2, 4, 4] x, float[3, n] v, int64[n] i) => (
            float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, float[] g, float[] h)
        <float[1, 2, 1, 1] w = {1, 2}, int64[4] pads = {0, 1, 0, 2}, int64[1] one = {1}> {
        k = Conv<pads = [1, 1, 1, 1]>(x, w)  a = MaxPool<kernel_shape = [2, 2]>(k)
        t = Transpose(v)  b = MatMul(v, t)  c = Pad(v, pads)  d = Concat<axis = 1>(v, b, v)
        e = ReduceSum(v, one)  f = ReduceMax(v, one)  g = Softmax(v)  h = Gather(b, i) }""")
    model = sartor.load(data, backends=[backend_name])
    for size in (0, 2, 0) if backend_name != "opencl" else (0,):
        arrays = [floats(size, 2, 4, 4), floats(3, size), np.zeros(size, np.int64)]
        assert_same(model.run(arrays).values(), run_onnxruntime(data, arrays))


@pytest.mark.parametrize("backend_name", ON_THE_HOST)
def test_nan_and_infinity_pass_as_onnx_defines(backend_name):
    unary = "Relu Exp Log Tanh Erf Round"
    binary = "Add Div Min Max Less"
    nodes = [node(name, ["x"], [name]) for name in unary.split()]
    nodes += [node(name, ["x", "column"], [name]) for name in binary.split()]
    nodes += [node("Clip", ["x", "low", "high"], ["Clip"])]
    nodes += [node(name, ["Add"], [name], axis=1) for name in ("Softmax", "ArgMax")]
    nodes += [node(name, ["Add", "last"], [name]) for name in ("ReduceSum", "ReduceMax")]
    weights = {"low": np.float32(-1), "high": np.float32(3), "last": np.array([1])}
    inputs = {"x": ODD, "column": ODD[:, None]}
    model = onnx_model(nodes, inputs, [each.op_type for each in nodes], weights)
    with np.errstate(all="ignore"):
        expected = run_reference(model, list(inputs.values()))
    assert_same(outputs(model.SerializeToString(), backend_name, *inputs.values()), expected)


@pytest.mark.parametrize("backend_name", ON_THE_HOST)
def test_nan_and_infinity_pass_as_in_litert(backend_name):
    """Its pools make the largest float of an infinity, so they are given NaN alone."""
    writer, image = Writer(), np.array([np.nan, 1, 2, np.nan, -3], np.float32).reshape(1, 1, 5, 1)
    x, pixels = writer.input("x", ODD.shape), writer.input("image", image.shape)
    names = "RSQRT LOGISTIC RELU RELU6"
    results = [writer.operator(name, [x], [np.float32])[0] for name in names.split()]
    window = {
        "padding": "VALID",
        "stride_h": 1,
        "stride_w": 1,
        "filter_height": 1,
        "filter_width": 2,
    }
    results += writer.operator("MAX_POOL_2D", [pixels], [np.float32], Options("Pool2D", **window))
    data = writer.finish(results)
    assert_same(outputs(data, backend_name, ODD, image), run_litert(data, [ODD, image]))


def test_a_quantized_product_too_deep_for_int32_does_not_wrap(backend_name):
    x, unit = np.full((1, 70_000), 127, I8), q(1 / 255, -128)

    def build(net, x):
        weights = net.constant(np.full((70_000, 1), 127, I8), quantization=q(1 / 127))
        return net.matmul(x, weights, quantization=q(1000))

    assert outputs(network(build, x, quantizations=[unit]), backend_name, x)[0].item() == 70


def test_a_bias_near_the_end_of_int32_does_not_wrap():
    x = np.full((1, 4), 127, I8)

    def build(net, x):
        weights = net.constant(np.full((4, 1), 127, I8), quantization=q(1))
        return net.matmul(x, weights, np.array([2**31 - 1], np.int32), quantization=q(2**25))

    assert outputs(network(build, x, quantizations=[q(1)]), "cpu", x)[0].item() == 64
