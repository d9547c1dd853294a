"""Quantized ONNX models: what they become, what they compute, and bad parameters."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

import sartor
from sartor import ModelError
from sartor.compiler.passes import optimise
from sartor.compiler.passes.fusion import fuse
from sartor.frontends import parse
from sartor.ops import Conv, MatMul
from tests.compiler.passes.checks import names
from tests.frontends.harness import assert_same, run_onnxruntime, stored
from tests.frontends.onnx.quantized_cases import CASES, whole
from tests.frontends.onnx.writer import Case, onnx_model
from tests.targets import start_or_skip

I8, U8, I16, I32, F32 = np.int8, np.uint8, np.int16, np.int32, np.float32
RANDOM = np.random.default_rng(0)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_generated_kernels_give_the_bits_of_the_reference(case):
    data, arrays = case.write()
    ours, plain = (sartor.load(data, backends=[b]).run(arrays) for b in ("cpu", "reference"))
    assert_same(ours.values(), plain.values())


class Writer:
    """A model in the form of QuantizeLinear and DequantizeLinear pairs, whose input is "x"."""

    def __init__(self, *shape):
        self.input = (RANDOM.integers(-200, 200, shape) / 32).astype(F32)
        self._nodes, self._weights, self._numbers = [], {}, itertools.count()

    def node(self, kind, *operands, outputs=1, **attributes):
        given = [each if isinstance(each, str) else self._stored(each) for each in operands]
        made = [f"t{next(self._numbers)}" for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, given, made, **attributes))
        return made[0] if outputs == 1 else made

    def _stored(self, array):
        name = f"w{next(self._numbers)}"
        self._weights[name] = np.asarray(array)
        return name

    def real(self, x, scale, zero_point, **attributes):
        return self.node("DequantizeLinear", x, F32(scale), zero_point, **attributes)

    def pair(self, x, scale=1 / 16, zero_point=U8(101), **attributes):  # noqa: B008
        integers = self.node("QuantizeLinear", x, F32(scale), zero_point, **attributes)
        return self.real(integers, scale, zero_point, **attributes)

    def conv(self, x, depth=4, *bias, pad=1):
        weights = self.real(whole(I8, 4, depth, 3, 3), 1 / 256, I8(0))
        return self.node("Conv", x, weights, *bias, pads=[pad] * 4)

    def write(self, *outputs):
        model = onnx_model(self._nodes, {"x": self.input}, outputs, self._weights)
        return model.SerializeToString()

    def graph(self, *outputs, backends=("reference", "cpu")):
        """Optimised, once it is shown to give exactly what ONNX Runtime does in floats."""
        data = self.write(*outputs)
        expected = run_onnxruntime(data, [self.input])
        for backend in backends:
            results = sartor.load(data, backends=[backend]).run(self.input).values()
            for ours, theirs in zip(results, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        graph = parse(data).build([self.input.shape], outputs)
        optimise(graph)
        return graph


def arithmetic(graph):
    return " ".join(name for name in names(graph).split() if name not in ("Transpose", "Reshape"))


def weight_types(graph):
    linear = (layer for layer in graph.layers() if isinstance(layer.op, Conv | MatMul))
    return [layer.inputs[1].type.dtype for layer in linear]


def inner_types(graph):
    """Of the tensors that pass from one fused layer to another."""
    fuse(graph, dict.fromkeys(graph.layers(), "owner"))
    values = (value for layer in graph.layers() for value in layer.outputs)
    return {value.type.dtype.type for value in values if not graph.is_output(value)}


BY_CHANNEL = np.array([1 / 256, 1 / 512, 1 / 128, 1 / 256])
WEIGHTS = {
    "int8": (lambda w: w.real(whole(I8, 4, 3, 3, 3), 1 / 256, I8(0)), I8),
    "centred-uint8": (lambda w: w.real(whole(U8, 4, 3, 3, 3), 1 / 256, U8(128)), I8),
    "uint8": (lambda w: w.real(whole(U8, 4, 3, 3, 3), 1 / 256, U8(99)), I16),
    "by-channel": (lambda w: w.real(whole(I8, 4, 3, 3, 3), BY_CHANNEL, whole(I8, 4), axis=0), I16),
    "floats": (
        lambda w: w.pair(RANDOM.normal(0, 0.2, (4, 3, 3, 3)).astype(F32), 1 / 256, I8(0)),
        I8,
    ),
}
BIASES = {
    "none": lambda w: [],
    "int32": lambda w: [w.real(np.array([5000, -777, 0, 1], I32), 1 / 4096, I32(0))],
    "finer-than-the-sums": lambda w: [np.array([1, -2, 3 / 2**15, 0.5], F32)],
}
ACTIVATIONS = {
    "none": lambda w, x: x,
    "relu": lambda w, x: w.node("Relu", x),
    "leaky": lambda w, x: w.node("LeakyRelu", x, alpha=0.125),
    "clip": lambda w, x: w.node("Clip", x, F32(-0.3), F32(6)),
}


@pytest.mark.parametrize(
    ("weights", "bias", "activation"),
    list(zip([*WEIGHTS] * 3, itertools.cycle(BIASES), itertools.cycle(ACTIVATIONS))),
)
def test_a_convolution_between_pairs_sums_integers(weights, bias, activation):
    w, (make_weights, dtype) = Writer(1, 3, 6, 7), WEIGHTS[weights]
    x = w.node("Conv", w.pair("x"), make_weights(w), *BIASES[bias](w), pads=[1, 0, 2, 1])
    graph = w.graph(w.pair(ACTIVATIONS[activation](w, x), 1 / 8))
    assert arithmetic(graph) == "Quantize Conv Rescale Dequantize"
    assert weight_types(graph) == [dtype]


def test_matrix_products_between_pairs_sum_integers():
    w = Writer(5, 9)
    weights = w.real(whole(I8, 4, 9), BY_CHANNEL, np.zeros(4, I8), axis=0)
    x = w.pair(w.node("Gemm", w.pair("x"), weights, np.ones(4, F32), transB=1))
    x = w.pair(w.node("MatMul", x, w.node("Transpose", x)), 1, I8(-3))
    assert weight_types(w.graph(x)) == [I8, I16]


@pytest.mark.parametrize("why", ["scales-along-depth", "sums-could-overflow", "uint16"])
def test_what_integer_sums_cannot_do_stays_in_floats(why):
    w = Writer(2, 600 if why == "sums-could-overflow" else 4)
    zero_point = {"scales-along-depth": I8(0), "sums-could-overflow": I16(0)}.get(why, np.uint16(9))
    by_depth = why == "scales-along-depth"
    parameters = (BY_CHANNEL, np.zeros(4, I8)) if by_depth else (1 / 256, I8(0))
    weights = w.real(whole(I8, w.input.shape[1], 4), *parameters, axis=0)
    assert weight_types(w.graph(w.node("MatMul", w.pair("x", 1 / 16, zero_point), weights))) == [
        F32
    ]


PADS = np.array([0, 0, 1, 2, 0, 0, 2, 1])
MOVES = {
    "MaxPool": lambda w, x: w.node("MaxPool", x, kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
    "Resize": lambda w, x: w.node("Resize", x, "", np.array([1, 1, 2, 3], F32)),
    "Concat": lambda w, x: w.node("Concat", x, w.pair(w.conv(x), 1 / 4), axis=2),
    "Reshape": lambda w, x: w.node("Reshape", x, np.array([1, 4, 7, 6])),
    "Transpose": lambda w, x: w.node("Transpose", x, perm=[0, 1, 3, 2]),
    "Split": lambda w, x: w.node("Split", x, axis=2, num_outputs=2, outputs=2)[1],
    "Pad-with-zeros": lambda w, x: w.node("Pad", x, PADS),
    "Pad-with-stored-zeros": lambda w, x: w.node("Pad", x, PADS, F32(-101 / 16)),
    "Pad-by-reflecting": lambda w, x: w.node("Pad", x, PADS, mode="reflect"),
}


@pytest.mark.parametrize("move", MOVES)
def test_only_bytes_pass_between_convolutions(move):
    w = Writer(1, 4, 6, 7)
    x = w.pair(MOVES[move](w, w.pair(w.conv(w.pair("x")))))
    x = w.node("QuantizeLinear", w.conv(x, pad=0), F32(1 / 4), U8(128))
    assert inner_types(w.graph(x)) == {U8}


@pytest.mark.parametrize("step", [*MOVES, "relu", "leaky", "clip"])
@pytest.mark.parametrize("scales", [(-1 / 16, -1 / 16), (-1 / 16, 1 / 8), (1 / 16, -1 / 8)])
def test_a_negative_scale_reverses_the_order_of_the_integers(step, scales):
    w = Writer(1, 4, 6, 7)
    w.graph(w.pair((MOVES | ACTIVATIONS)[step](w, w.pair("x", scales[0])), scales[1]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_convolution_whose_channels_have_scales_of_any_sign(activation):
    w = Writer(1, 3, 6, 7)
    weights = w.real(whole(I8, 4, 3, 3, 3), BY_CHANNEL * [1, -1, 0, -1], np.zeros(4, I8), axis=0)
    x = w.node("MaxPool", w.node("Conv", w.pair("x"), weights), kernel_shape=[2, 2])
    w.graph(w.pair(ACTIVATIONS[activation](w, x), 1 / 8))


def test_a_block_of_zeros_passes_through_a_pair_with_a_scale_of_zero():
    w = Writer(2, 4)
    w.input[:, :2] = 0
    w.graph(w.pair("x", [[0, -1 / 16], [0, 1 / 8]], np.zeros((2, 2), I8), block_size=2))


def test_padding_that_no_integer_stands_for_stays_in_floats():
    w = Writer(1, 4, 6, 7)
    graph = w.graph(w.node("Pad", w.pair("x"), PADS, F32(0.01)))
    assert arithmetic(graph) == "Quantize Dequantize Pad"


def test_sums_do_not_reach_memory_before_an_addition_or_a_mean():
    w = Writer(1, 4, 4, 4)
    x = w.pair("x")
    first, second = w.conv(x), w.conv(x)
    x = w.pair(w.node("Add", w.pair(first), w.pair(second)))
    x = w.node("GlobalAveragePool", w.pair(w.conv(x)))
    assert inner_types(w.graph(w.node("QuantizeLinear", x, F32(1 / 4), U8(128)))) == {U8}


def test_a_shuffle_of_channels_stays_channels_last():
    w = Writer(1, 4, 6, 7)
    x = w.pair("x")
    x = w.node("Concat", w.pair(w.conv(x), 1 / 8), w.pair(w.conv(x)), axis=1)
    x = w.node("Transpose", w.node("Reshape", x, np.array([1, 2, 4, 6, 7])), perm=[0, 2, 1, 3, 4])
    x = w.pair(w.node("Reshape", x, np.array([1, 8, 6, 7])))
    graph = w.graph(w.conv(x, 8))
    turns = [layer.output.shape for layer in graph.layers() if layer.op.name == "Transpose"]
    assert turns == [(1, 6, 7, 4), (42, 4, 2), (1, 4, 6, 7)]


def test_pairs_that_change_nothing_are_dropped():
    w = Writer(3, 5)
    x = w.pair(w.node("Relu", w.pair(w.pair("x", 0.037, U8(0)), 0.037, U8(0))), 0.037, U8(0))
    assert arithmetic(w.graph(x)) == "Quantize Dequantize"


def test_two_scales_become_one_only_if_no_byte_changes():
    start_or_skip("opencl")
    outcomes = set()
    for numerator in (3, 5, 7, 9, 11, 13):
        w = Writer(256)
        w.input = np.arange(256, dtype=F32) * F32(0.01 * numerator)
        x = w.pair(w.pair("x", 0.01 * numerator, U8(0)), 0.06 * numerator, U8(1))
        outcomes.add(arithmetic(w.graph(x, backends=("reference", "cpu", "opencl"))))
    x = w.pair(w.pair("x", 0.037, U8(0)), 0.0613, U8(1))
    assert arithmetic(w.graph(x)) == "Quantize Rescale Dequantize"
    assert "Quantize Dequantize Quantize Dequantize" in outcomes


def test_a_second_specialisation_derives_the_same_constants():
    w = Writer(2, 9)
    weights = w.real(whole(U8, 9, 70), np.full(70, 1 / 256), whole(U8, 70))
    parsed = parse(w.write(w.pair(w.node("Gemm", w.pair("x"), weights, np.ones(70, F32)))))
    graphs = [parsed.build([(rows, 9)], [parsed.outputs[0].name]) for rows in (2, 3)]
    for graph in graphs:
        optimise(graph)
    first, second = ([v.constant for each in g.layers() for v in each.inputs] for g in graphs)
    assert arithmetic(graphs[0]) == "Quantize MatMul Rescale Dequantize"
    assert first == second


X, ONE, ZERO = whole(U8, 1, 3, 2, 2), stored(1), stored(0, U8)
FILTERS = stored(np.ones((4, 3, 1, 1)), U8)


def test_a_zero_point_that_is_left_out_is_0():
    data, arrays = Case("com.microsoft.QLinearAdd", X, ONE, None, X, ONE, None, stored(2)).write()
    assert_same(sartor.load(data).run(arrays).values(), [X])


@pytest.mark.parametrize("scale", [np.nan, np.inf, -np.inf])
def test_a_scale_must_be_finite(scale):
    bad = stored(scale)
    for name, case in [
        ("x1", Case("QuantizeLinear", X.astype(F32), bad)),
        ("x1", Case("DequantizeLinear", X, stored([1, scale, 1]))),
        ("x4", Case("QLinearConv", X, ONE, ZERO, FILTERS, bad, ZERO, ONE, ZERO)),
        ("x6", Case("QLinearMatMul", X, ONE, ZERO, X, ONE, ZERO, bad, ZERO)),
        ("x4", Case("com.microsoft.QLinearAdd", X, ONE, ZERO, X, bad, ZERO, ONE, ZERO)),
    ]:
        with pytest.raises(ModelError, match=f"tensor '{name}': a scale must be finite"):
            sartor.load(case.write()[0])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("DequantizeLinear", X, stored([1, 1])), "'x1'.* does not fit axis 1 of tensor 'x0'"),
        (Case("DequantizeLinear", X, ONE, stored([0, 0], U8)), "'x2'.* does not fit axis 1"),
        (Case("DequantizeLinear", X, stored(np.ones(X.shape)), block_size=2), "'x1'.* not fit"),
        (Case("DequantizeLinear", X, ONE, stored(300, I16)), "'x2' is int16, but tensor 'x0'"),
        (Case("DequantizeLinear", X.astype(I32), ONE, stored(1, I32)), "'x2' of int32 is not 0"),
        (Case("QuantizeLinear", X.astype(F32), ONE, ZERO, output_dtype=3), "'x2' is uint8, not"),
        (Case("ConvInteger", X, FILTERS, stored([0, 0, 0], U8)), "'x2' must be one number"),
        (Case("ConvInteger", X, FILTERS, ZERO, stored([0, 0, 0], U8)), "'x3'.* tensor 'x1'"),
        (Case("MatMulInteger", X, X, ZERO, stored([0, 0, 0], U8)), "'x3'.* tensor 'x1'"),
        (Case("MatMulInteger", X.astype(F32), X), "'x0' must be int8 or uint8"),
        (Case("QLinearMatMul", X, ONE, ZERO, X, ONE, ZERO, stored(0), ZERO), "'x6'.* not be 0"),
    ],
    ids=str,
)
def test_parameters_must_fit_their_tensor(case, message):
    with pytest.raises(ModelError, match=message):
        sartor.load(case.write()[0])


def test_a_zero_point_must_fit_the_type_that_it_is_stored_as():
    node = helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["y"])
    model = onnx_model([node], {"x": X}, weights={"scale": ONE.array})
    model.graph.initializer.append(
        TensorProto(name="zero", data_type=TensorProto.UINT8, int32_data=[300])
    )
    with pytest.raises(ModelError, match="'zero' holds 300, which is no uint8"):
        sartor.load(model.SerializeToString())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_a_linear_resize_of_integers_rounds_ties_to_even(dtype, backend):
    image, scales = np.array([[[[0, 3, 127, 127]]]], dtype), stored([1, 1, 1, 2], F32)
    data, arrays = Case("Resize", image, None, scales, mode="linear").write()
    (result,) = sartor.load(data, backends=[backend]).run(arrays).values()
    assert_same([result], [np.array([[[[0, 1, 2, 34, 96, 127, 127, 127]]]], dtype)])
    data, arrays = Case("Upsample", image, scales, mode="linear", opset=9).write()
    (result,) = sartor.load(data, backends=[backend]).run(arrays).values()
    assert_same([result], [np.array([[[[0, 2, 3, 65, 127, 127, 127, 127]]]], dtype)])


def _nbits(name="MatMulNBits", **changed):
    """A valid node on weights in blocks, but for the operands and attributes that are changed."""
    if name == "MatMulNBits":
        operands = {"x": np.ones((1, 32), F32), "w": stored(np.ones((4, 2, 8)), U8)}
        attributes = {"K": 32, "N": 4, "block_size": 16}
    else:
        operands = {"w": stored(np.ones((4, 16)), U8), "x": np.array([1])}
        attributes = {"block_size": 16}
    operands |= {"scales": stored(np.ones((4, 2))), "zero_points": None, "groups": None}
    given = [changed.pop(key, each) for key, each in operands.items()]
    return Case(f"com.microsoft.{name}", *given, **attributes | changed)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (_nbits(block_size=24), "power of 2"),
        (_nbits(K=31), "K is 31"),
        (_nbits(N=5), "'x1'.*must have the shape"),
        (_nbits(scales=stored(np.ones((4, 3)))), "'x2'.*must have the shape"),
        (_nbits(zero_points=stored(np.ones((4, 2)), U8)), "'x3'.*must have the shape"),
        (_nbits(groups=stored([2] * 32, I32)), "g_idx must be from 0 to 1"),
        (_nbits("GatherBlockQuantized", gather_axis=1), "along its first axis"),
        (_nbits("GatherBlockQuantized", bits=8), "'x2'.*must have the shape"),
    ],
)
def test_weights_in_blocks_that_do_not_fit_are_named(case, cause):
    with pytest.raises(ModelError, match=cause):
        sartor.load(case.write()[0])


def test_a_product_whose_weights_are_empty_gives_zeros():
    data, arrays = _nbits(w=stored(np.ones((0, 2, 8)), U8)).write()
    assert_same(sartor.load(data).run(arrays).values(), [np.zeros((1, 4), F32)])


def test_a_rounded_product_runs_at_every_row_count():
    weights = {"w": whole(U8, 40, 2, 16), "s": RANDOM.uniform(-1, 1, (40, 2)).astype(np.float16)}
    form = {"domain": "com.microsoft", "K": 64, "N": 40, "block_size": 32, "accuracy_level": 4}
    nodes = [
        helper.make_node("Cast", ["s"], ["scales"], to=TensorProto.FLOAT),
        helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], **form),
    ]
    data = onnx_model(nodes, {"x": ("batch", "length", 64)}, weights=weights).SerializeToString()
    ours, plain = (sartor.load(data, backends=[b], threads=2) for b in ("cpu", "reference"))
    for rows in ((1, 9), (1, 1), (2, 1), (3, 7), (1, 0)):
        x = RANDOM.standard_normal((*rows, 64)).astype(F32)
        assert_same(ours.run([x]).values(), plain.run([x]).values())
