"""Further TFLite operators, and the ways in which files store weights, held against LiteRT."""

import math
import struct

import numpy as np
import pytest

import sartor
from sartor import ModelError, Quantization, UnsupportedError
from sartor.frontends.tflite.operators import operator
from sartor.frontends.tflite.operators.quantized.elementwise import THROUGH_FLOATS
from sartor.frontends.tflite.options import POOLS_3D
from sartor.frontends.tflite.table import COMPLEX
from tests.frontends.harness import assert_same, floats, run_litert, run_sartor
from tests.frontends.tflite.indexing_cases import CASES, long_lists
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
from tests.targets import start_or_skip

C64 = np.complex64
BACKENDS = ["reference", "cpu", "opencl"]
RESPONSE = "LOCAL_RESPONSE_NORMALIZATION"
PLAIN_NAMES = {case.name for case in CASES} | {"DENSIFY", RESPONSE}
PLAIN_NAMES |= {"STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER"}
QUANTIZED_NAMES = {case.name for case in CASES if any(x.quantization for x in case.operands)}
QUANTIZED_NAMES |= {*THROUGH_FLOATS, "DENSIFY", *POOLS_3D}
WITHOUT_KERNELS = ("SCATTER_ND", "SEGMENT", "SPARSE", "TOPK")


def run(data, arrays, *backends):
    return list(sartor.load(data, backends=backends, threads=1).run(arrays).values())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_litert(case):
    data, arrays = case.write()
    expected = run_litert(data, arrays)
    assert_same(run_sartor(data, arrays), expected)
    fallback = ["reference"] if any(word in case.name for word in WITHOUT_KERNELS) else []
    assert_same(run(data, arrays, "cpu", *fallback), expected)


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


def spectrum(writer, x, lengths, name="RFFT2D"):
    source = writer.input("x", x.shape)
    return writer.operator(name, [source, writer.constant(I32(lengths))], [C64])[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [(1, 16), (4, 8), (8, 32)])
def test_a_spectrum_and_its_parts(lengths, backend):
    start_or_skip(backend)
    writer, x = Writer(), floats(2, 5, 16)
    z = spectrum(writer, x, lengths)
    outputs = [writer.operator(name, [z], [F32])[0] for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    data = writer.finish([*outputs, z])
    *parts, whole = run_litert(data, [x])
    assert_same(run(data, [x], backend), [*parts, whole[..., None].view(F32)])


COMPLEX_USES = {
    "BROADCAST_TO": ([[2, 3, 1, 4]], None),
    "CAST": ([], None),
    "CONCATENATION": (["z"], Options("Concatenation", axis=-1)),
    "EXPAND_DIMS": ([-1], None),
    "GATHER": ([[3, 0]], Options("Gather", axis=-1)),
    "MUL": (["z"], Options("Mul")),
    "PACK": (["z"], Options("Pack", values_count=2, axis=-1)),
    "RESHAPE": ([[-1, 3]], None),
    "SHAPE": ([], Options("Shape", out_type=2)),
    "SLICE": ([[1, 0, 1], [2, 1, -1]], None),
    "SQUEEZE": ([], Options("Squeeze", squeeze_dims=[-2])),
    "STRIDED_SLICE": ([[0, 0, 3], [3, 1, 0], [2, 1, -1]], Options("StridedSlice")),
    "TILE": ([[1, 2, 2]], None),
    "TRANSPOSE": ([[2, 0, 1]], None),
}


@pytest.mark.parametrize("name", COMPLEX_USES)
def test_complex_tensors_are_pairs(name):
    """LiteRT takes complex tensors for few of these, so it is given each part in turn."""
    operands, options = COMPLEX_USES[name]
    pairs = floats(3, 1, 4, 2)
    z = pairs.view(C64)[..., 0]

    def file(dtype):
        writer = Writer()
        x = writer.input("z", z.shape, dtype)
        further = [x if each == "z" else writer.constant(I32(each)) for each in operands]
        result = {"CAST": F32, "SHAPE": I32}.get(name, dtype)
        version = 2 if name == "BROADCAST_TO" else 1
        return writer.finish(writer.operator(name, [x, *further], [result], options, version))

    if name in ("CAST", "MUL", "SHAPE"):
        (expected,) = run_litert(file(C64), [z])
        expected = expected[..., None].view(F32) if name == "MUL" else expected
    else:
        expected = np.stack([run_litert(file(F32), [p.copy()])[0] for p in (z.real, z.imag)], -1)
    assert_same(run_sartor(file(C64), [pairs]), [expected])


def test_every_complex_operator_has_a_case():
    names = {name.removeprefix(COMPLEX) for name in operator if name.startswith(COMPLEX)}
    built_in = {name for name in names if not name.startswith("custom")}
    assert built_in == {*COMPLEX_USES, "RFFT2D", "REAL", "IMAG", "COMPLEX_ABS"}


def test_a_cast_to_complex_and_an_operator_that_has_no_complex_form():
    writer, x = Writer(), floats(2, 3)
    (z,) = writer.operator("CAST", [writer.input("x", x.shape)], [C64])
    assert_same(run_sartor(writer.finish([z]), [x]), [np.stack([x, np.zeros_like(x)], -1)])
    with pytest.raises(UnsupportedError, match="complex EXP"):
        sartor.load(writer.finish(writer.operator("EXP", [z], [C64])))


@pytest.mark.parametrize(("name", "lengths"), [("RFFT", [10]), ("RFFT", [24]), ("RFFT2D", [3, 7])])
def test_operators_left_to_tensorflow(name, lengths):
    """LiteRT's package cannot run these."""
    writer, x = Writer(), floats(2, 5, 16)
    z = spectrum(writer, x, lengths, f"Flex{name}")
    outputs = [writer.operator(f"Flex{n}", [z], [F32])[0] for n in ("Real", "Imag", "ComplexAbs")]
    outputs += writer.operator("FlexErf", writer.inputs, [F32])
    wanted = np.fft.rfftn(x.astype(float), lengths, range(-len(lengths), 0))
    expected = [wanted.real, wanted.imag, abs(wanted), np.vectorize(math.erf)(x)]
    assert_same(run(writer.finish(outputs), [x], "cpu"), map(F32, expected))


def pooled_and_unpooled(x, down, across, stride=None):
    writer = Writer()
    options = struct.pack("<10i", 1, stride or across, stride or down, across, down, *[0] * 5)
    small = (x.shape[0], -(-x.shape[1] // down), -(-x.shape[2] // across), x.shape[3])
    pair = [writer.tensor(F32, small), writer.tensor(F32, small)]
    writer.operator("MaxPoolingWithArgmax2D", [writer.input("x", x.shape)], pair, options)
    large = writer.tensor(F32, (small[0], small[1] * down, small[2] * across, small[3]))
    writer.operator("MaxUnpooling2D", pair, [large], struct.pack("<i", 2) + options[4:])
    return writer, pair, large


@pytest.mark.parametrize("backend", BACKENDS)
def test_mediapipe_s_pooling_and_unpooling(backend):
    """Only LiteRT's default kernels have these, and they store the places in their own way."""
    start_or_skip(backend)
    x = floats(1, 4, 6, 5)
    writer, (greatest, _), large = pooled_and_unpooled(x, 2, 3)
    data = writer.finish([greatest, large])
    assert_same(run(data, [x], backend), run_litert(data, [x], "AUTO"))


def test_the_place_of_a_maximum_counts_padding_and_is_the_first_of_equals():
    x = F32([[-5, -1, -3], [-1, -2, -3]]).reshape(1, 2, 3, 1)
    writer, pair, large = pooled_and_unpooled(x, 2, 3, stride=1)
    greatest, places = run_sartor(writer.finish(pair), [x])
    assert greatest.ravel().tolist() == [-1, -1, -1, -1, -1, -2]
    assert_same([places.ravel()], [F32([2.1, 1.1, 0.1, 1.1, 0.1, 0.1])])
    with pytest.raises(UnsupportedError, match="strides must be the sizes of its window"):
        sartor.load(writer.finish([large]))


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


@pytest.mark.parametrize("name", ["AveragePool3D", "MaxPool3D"])
@pytest.mark.parametrize("x", [reals(2, 4, 3, 6, 5), on_grid(I8, 4, 9, (2, 4, 3, 6, 5))])
def test_pooling_in_three_dimensions(name, x):
    """LiteRT's package lacks these custom operators."""
    window = [1, 2, 1, 3, 1]
    options = {"data_format": "NDHWC", "padding": "VALID", "ksize": window, "strides": window}
    cells = x.array.reshape(2, 2, 2, 3, 2, 3, 5).astype(float)
    expected = (np.max if name == "MaxPool3D" else np.mean)(cells, (2, 5))
    if x.quantization:
        expected = np.trunc(expected + np.copysign(0.5, expected))
    data, arrays = Case(name, [x], [x], options).write()
    assert_same(run(data, arrays, "cpu", "reference"), [x.holding(expected).array])


def with_body(name, function, operands, rank, options):
    """The operator's subgraph is one function of two scalars, or else gives the second."""
    writer = Writer()
    body = writer.subgraph()
    pair = [body.input(each, ()) for each in "ab"]
    body.outputs = body.operator(function, pair, [F32]) if function else pair[1:]
    inputs = [writer.input("x", operands[0].shape), *map(writer.constant, operands[1:])]
    outputs = [writer.tensor(F32, (1,) * rank)]
    return writer.finish(writer.operator(name, inputs, outputs, options)), operands[:1]


@pytest.mark.parametrize("function", [None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_stablehlo_s_scatter(function):
    options = long_lists(
        "StablehloScatter",
        update_window_dims=[0, 2],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[1, 0],
        index_vector_dim=1,
        update_computation_subgraph_index=1,
    )
    operands = [floats(3, 4, 2), I32([[0, 2], [2, 1], [1, 0], [0, 9]]), floats(2, 4, 2)]
    data, arrays = with_body(
        "STABLEHLO_SCATTER", function and f"STABLEHLO_{function}", operands, 3, options
    )
    assert_same(run_sartor(data, arrays), run_litert(data, arrays))


@pytest.mark.parametrize("function", ["STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "MINIMUM", "SUB"])
def test_stablehlo_s_reduce_window(function):
    options = long_lists(
        "StablehloReduceWindow",
        window_dimensions=[2, 3],
        window_strides=[2, 1],
        base_dilations=[2, 1],
        window_dilations=[1, 2],
        padding=[1, 2, -1, 1],
        body_subgraph_index=1,
    )
    operands = [floats(4, 8), np.array(0.5, F32)]
    data, arrays = with_body("STABLEHLO_REDUCE_WINDOW", function, operands, 2, options)
    if function == "SUB":
        with pytest.raises(UnsupportedError, match="its subgraph must be one sum"):
            sartor.load(data)
    else:
        assert_same(run(data, arrays, "cpu"), run_litert(data, arrays))


OPEN = [case for case in CASES if case.name in ("MATRIX_DIAG", "BUCKETIZE", "ONE_HOT", "DILATE")]


@pytest.mark.parametrize("case", OPEN, ids=str)
def test_open_sizes_may_change(case):
    def opened(writer):
        writer.tensors[0].signature = (-1,) * len(writer.tensors[0].shape)

    data, (x,) = case.write(opened)
    model = sartor.load(data, backends=["cpu"], threads=1)
    for array in (x, np.tile(x, (2,) * x.ndim)):
        assert_same(model.run(array).values(), run_litert(data, [array]))
