"""Quantized TFLite operators, held bit for bit against LiteRT's reference kernels."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import sartor
from sartor import ModelError, Quantization, UnsupportedError
from sartor.frontends.tflite.operators import operator
from sartor.frontends.tflite.operators.quantized.elementwise import THROUGH_FLOATS
from sartor.frontends.tflite.options import DETECTION, POOLS_3D
from sartor.frontends.tflite.table import QUANTIZED
from tests.frontends.harness import assert_same, run_litert, run_sartor
from tests.frontends.test_heavy_layers import QUANTIZED_NAMES
from tests.frontends.tflite.quantized_cases import CASES, FLOAT, bias, filters, window
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    I16,
    I32,
    U8,
    Case,
    Tensor,
    every,
    noise,
    on_grid,
    plain,
)
from tests.frontends.tflite.test_indexing import QUANTIZED_NAMES as INDEXING
from tests.frontends.tflite.test_operators import AT_RUN_TIME
from tests.frontends.tflite.writer import Options, Writer


@pytest.mark.sampled(4)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_litert(case, backend):
    data, arrays = case.write()
    model = sartor.load(data, backends=[backend], threads=1)
    assert_same(list(model.run(arrays).values()), run_litert(data, arrays))
    for info, output in zip(model.outputs, case.outputs, strict=True):
        assert (info.quantization is None) == (output.quantization is None)
        if output.quantization is not None:
            assert info.quantization.zero_point == output.quantization.zero_point
            np.testing.assert_array_equal(info.quantization.scale, F32(output.quantization.scale))


def test_every_quantized_operator_has_a_case():
    names = {name.removeprefix(QUANTIZED) for name in operator if name.startswith(QUANTIZED)}
    elsewhere = AT_RUN_TIME | INDEXING | QUANTIZED_NAMES
    elsewhere |= {DETECTION, "DENSIFY", *THROUGH_FLOATS, *POOLS_3D}
    assert {case.name for case in CASES} | elsewhere == names


def convolution():
    x, weights = on_grid(I8, 8, -9, (1, 5, 5, 3)), filters((4, 3, 3, 3), 0)
    operands = [x, weights, bias(x, weights, 4, I32)]
    return Case("CONV_2D", operands, [on_grid(I8, 16, 5)], window("Conv2D", padding="VALID"))


@pytest.mark.parametrize("value", [-9, 0, 40])
def test_padding_before_a_convolution_keeps_its_value(value):
    x, weights, offsets = convolution().operands
    writer = Writer()

    def stored(tensor):
        return writer.constant(tensor.array, quantization=tensor.quantization)

    source = writer.input("x", x.array.shape, I8, quantization=x.quantization)
    padded, y = (writer.tensor(I8, quantization=x.quantization) for _ in range(2))
    margins = stored(plain([[0, 0], [1, 2], [1, 0], [0, 0]]))
    writer.operator("PADV2", [source, margins, stored(x.holding(value))], [padded])
    writer.operator("CONV_2D", [padded, stored(weights), stored(offsets)], [y], window("Conv2D"))
    data = writer.finish([y])
    model = sartor.load(data, backends=["reference"])
    assert_same(list(model.run(x.array).values()), run_litert(data, [x.array]))
    assert any(each.op == "Pad" for each in model.placement) == (value != -9)


def detector(dtype, regular, classes_per_box, background, threshold=0.3):
    """Boxes that overlap much, and few distinct scores."""
    random = np.random.default_rng(1)
    scores = on_grid(U8, 1, -128).holding(random.integers(0, 16, (1, 200, 5 + background)) * 16)
    if classes_per_box > 1:  # LiteRT leaves the order of one box's tied classes to chance
        scores = scores.holding(scores.array + np.arange(5 + background))
    encodings = on_grid(U8, 4, 0).holding(random.integers(0, 256, (1, 200, 4)))
    anchors = on_grid(U8, 1, -128).holding(random.integers(60, 160, (200, 4))).stored
    operands = [encodings, scores, anchors]
    if dtype == F32:
        infos = (sartor.TensorInfo("", (), np.dtype(U8), each.quantization) for each in operands)
        pairs = zip(infos, operands, strict=True)
        operands = [
            Tensor(info.dequantize(each.array), None, each.is_stored) for info, each in pairs
        ]
    options = {
        "num_classes": 5,
        "max_detections": 12,
        "max_classes_per_detection": classes_per_box,
        "detections_per_class": 4,
        "use_regular_nms": regular,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.4,
        **{f"{name}_scale": 10.0 if name in "xy" else 5 for name in "xyhw"},
    }
    return Case("TFLite_Detection_PostProcess", operands, [FLOAT] * 4, options)


@pytest.mark.parametrize("threshold", [0.25, 0.93, 2])
@pytest.mark.parametrize(
    ("dtype", "regular", "classes_per_box", "background"),
    [
        *itertools.product([U8, F32], [False, True], [1], [0, 1]),
        (U8, False, 3, 1),
        (U8, True, 2, 0),
    ],
)
def test_detections_agree_with_litert(dtype, regular, classes_per_box, background, threshold):
    data, arrays = detector(dtype, regular, classes_per_box, background, threshold).write()
    (*ours, count), (*theirs, wanted) = run_sartor(data, arrays), run_litert(data, arrays)
    assert count == wanted
    filled = int(count[0]) * (1 if regular else classes_per_box)
    for got, expected in zip(ours, theirs, strict=True):  # LiteRT does not write the other places
        assert got.shape == expected.shape
        np.testing.assert_array_equal(got[:, :filled], expected[:, :filled])
        assert not got[:, filled:].any()
    assert_same(sartor.load(data, backends=["cpu"]).run(arrays).values(), [*ours, count])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_classes": 9}, "5 scores do not fit 9 classes"),
        ({"nms_iou_threshold": 0}, "overlap threshold"),
        ({"max_detections": -1}, "numbers of detections"),
        ({"h_scale": 0.0}, "box scales"),
        ({"y_scale": "ten"}, "'y_scale' has the wrong type"),
    ],
)
def test_bad_detection_options_are_named(change, message):
    case = detector(U8, False, 1, 0)
    with pytest.raises(ModelError, match=message):
        run_sartor(*replace(case, options=case.options | change).write())


def test_damaged_detection_options_are_an_error():
    data, _ = detector(U8, False, 1, 0).write()
    start = data.index(b"num_classes")
    refused = 0
    for position, byte in itertools.product(range(start, start + 260), (b"\x00", b"\xff")):
        try:
            sartor.load(data[:position] + byte + data[position + 1 :], backends=["reference"])
        except sartor.SartorError:  # any other exception fails the test
            refused += 1
    assert refused > 100


BAD = [
    *((Quantization((scale,), (0,)), "scale") for scale in (-1, math.inf, math.nan)),
    (Quantization((1,), (128,)), "zero point of 128 does not fit int8"),
    (Quantization((1,), (0, 0)), "needs 1 scale"),
    (Quantization((1, -1, 1, 1), (0,) * 4, 0), "scale"),
    (Quantization((1,) * 7, (0,) * 7, 0), "scale.* not 7"),
    (Quantization((1,) * 4, (0,) * 4, 9), "axis 9"),
]


@pytest.mark.parametrize("name", ["x0", "x1", "y0"])
@pytest.mark.parametrize(("quantization", "message"), BAD)
def test_a_bad_quantization_names_its_tensor(name, quantization, message):
    case = convolution()
    tensors, number = case.operands if name[0] == "x" else case.outputs, int(name[1])
    tensors[number] = replace(tensors[number], quantization=quantization)
    if name == "y0":
        tensors[0] = tensors[0].holding(np.zeros((1, 3, 3, 4)))
    with pytest.raises(ModelError, match=f"tensor '{name}'.*{message}"):
        run_sartor(*case.write())


def test_products_of_integers_without_any_scale_are_an_error():
    case = convolution()
    for tensors in (case.operands, case.outputs):
        tensors[:] = [replace(each, quantization=None) for each in tensors]
    with pytest.raises(ModelError, match="tensor 'x1' needs a scale"):
        run_sartor(*case.write())


def test_scales_must_follow_the_output_channels():
    case = convolution()
    case.operands[1] = filters((4, 3, 3, 3), 3)
    with pytest.raises(ModelError, match="scales of 'x1' do not follow its output channels"):
        run_sartor(*case.write())


def test_an_output_that_must_have_one_grid_is_named():
    case = Case("SOFTMAX", [on_grid(I8, 8, 0, (4,))], [on_grid(I8, 2)], Options("Softmax", beta=1))
    with pytest.raises(ModelError, match="'y0' must have scale 1/256 and zero point -128"):
        run_sartor(*case.write())


@pytest.mark.parametrize(
    "case",
    [
        Case("ROUND", [on_grid(I8, 8, 3, (4,))], [on_grid(I8, 8)]),
        Case("HARD_SWISH", [on_grid(I16, 8, 0, (4,))], [on_grid(I16, 8)]),
        Case("ADD", [on_grid(I8, 8, 0, (4,)), on_grid(U8, 8, 0, (4,))], [on_grid(I8, 8)]),
        Case("LESS", [on_grid(I16, 8, 0, (4,)), on_grid(I16, 3, 0, (4,))], [plain(0, bool)]),
        Case("RELU", [replace(filters((3, 4), 0), is_stored=False)], [on_grid(I8, 8)]),
    ],
    ids=str,
)
def test_other_quantized_forms_are_refused(case):
    with pytest.raises(UnsupportedError, match=f"quantized {case.name}"):
        run_sartor(*case.write())


def test_long_names_are_shortened_in_errors():
    writer, name = Writer(), f"first/{'fused;' * 500}/last"
    x = writer.input("x", (4,), I8, quantization=Quantization((1,), (0,)))
    y = writer.tensor(I8, name=name, quantization=Quantization((-1,), (0,)))
    with pytest.raises(ModelError, match=r"first/.*\.\.\..*/last") as caught:
        sartor.load(writer.finish(writer.operator("RELU", [x], [y])))
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("between", [[], ["RELU"], ["ABS", "RELU6"]])
def test_a_trip_through_floats_keeps_its_ties(between):
    x, writer = every(I8, 8, 3), Writer()
    last = writer.input("x", x.array.shape, I8, quantization=x.quantization)
    for name in ("DEQUANTIZE", *between):
        (last,) = writer.operator(name, [last], [F32])
    y = writer.tensor(I8, quantization=on_grid(I8, 16, -4).quantization)
    data = writer.finish(writer.operator("QUANTIZE", [last], [y]))
    assert_same(run_sartor(data, [x.array]), run_litert(data, [x.array]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_open_sizes_may_change(backend):
    x, weights, offsets = convolution().operands
    writer = Writer()

    def stored(tensor):
        return writer.constant(tensor.array, quantization=tensor.quantization)

    source = writer.input(
        "x", (1, 5, 5, 3), I8, quantization=x.quantization, signature=(-1, -1, -1, 3)
    )
    sums, resized, mean = (
        writer.tensor(I8, quantization=on_grid(I8, span).quantization) for span in (16, 16, 3)
    )
    writer.operator("CONV_2D", [source, stored(weights), stored(offsets)], [sums], window("Conv2D"))
    writer.operator(
        "RESIZE_BILINEAR", [sums, stored(plain([8, 9]))], [resized], Options("ResizeBilinear")
    )
    writer.operator("MEAN", [sums, stored(plain([1, 2]))], [mean], Options("Reducer"))
    data = writer.finish([resized, mean])
    model = sartor.load(data, backends=[backend])
    for shape in ((1, 5, 5, 3), (2, 7, 12, 3), (3, 1, 1, 3), (2, 12, 7, 3)):
        array = noise(I8, *shape)
        assert_same(list(model.run(array).values()), run_litert(data, [array]))
