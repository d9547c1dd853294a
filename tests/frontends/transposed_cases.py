"""Transposed convolutions, and windows in three dimensions, in both formats."""

import itertools

from tests.frontends.harness import floats, weights
from tests.frontends.onnx import writer
from tests.frontends.tflite.quantized_cases import FLOAT, FORMS, bias, filters, window
from tests.frontends.tflite.quantized_writer import Case, on_grid, plain, reals


def onnx_cases():
    def transposed(x, w, **attributes):
        channels = w[1] * attributes.get("group", 1)
        operands = floats(*x), weights(*w), weights(channels)
        return writer.Case("ConvTranspose", *operands, **attributes)

    yield transposed((2, 3, 7), (3, 5, 16), strides=[8], pads=[4, 4])
    image, window = (1, 4, 3, 5), (4, 3, 3, 2)
    yield transposed(image, window, strides=[2, 3], group=2, output_padding=[1, 2])
    yield transposed(image, window, strides=[2, 2], dilations=[2, 3], pads=[3, 0, 1, 2])
    yield transposed(image, window, strides=[3, 2], output_shape=[10, 9])
    for rule in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield transposed(image, window, strides=[2, 1], auto_pad=rule)
    volume, box = (2, 4, 3, 4, 2), (4, 2, 3, 2, 2)
    yield transposed(volume, box, strides=[2, 1, 1], pads=[3, 0, 1, 0, 1, 0], group=2)
    yield transposed(volume, box, strides=[4, 1, 2], output_padding=[1, 0, 0])

    volume = floats(2, 4, 7, 5, 4)
    moves = {"strides": [2, 1, 2], "pads": [1, 0, 1, 2, 1, 0]}
    yield writer.Case("Conv", volume, weights(6, 2, 3, 2, 2), group=2, dilations=[2, 1, 1], **moves)
    yield writer.Case("MaxPool", volume, kernel_shape=[3, 2, 2], ceil_mode=1, **moves)
    for counts in (0, 1):
        options = {"kernel_shape": [3, 2, 2], "count_include_pad": counts}
        yield writer.Case("AveragePool", volume, **options, **moves)


def tflite_cases():
    for padding, rows, columns in (("SAME", 5, 8), ("VALID", 7, 11)):
        options = window("TransposeConv", "RELU", 2, padding)
        operands = [reals(5, 3, 4, 2).stored, reals(2, 3, 4, 2), reals(5).stored]
        yield Case("TRANSPOSE_CONV", [plain([2, rows, columns, 5]), *operands], [FLOAT], options)
    for padding, sizes in (("SAME", (5, 6, 4)), ("VALID", (9, 6, 5))):
        gaps = {"dilation_d_factor": 2, "dilation_h_factor": 1, "dilation_w_factor": 1}
        options = window("Conv3D", "RELU6", 2, padding, stride_d=2, **gaps)
        operands = [reals(3, 2, 3, 4, 2).stored, reals(1, 3, 3, 2, 2), reals(4).stored]
        yield Case("CONV_3D_TRANSPOSE", [plain([1, *sizes, 4]), *operands], [FLOAT], options)


def quantized_cases():
    shape, activations = plain([2, 6, 7, 9]), itertools.cycle(["NONE", "RELU", "RELU6"])
    for dtype, kind, zero_point, by_channel, sums in FORMS:
        x = on_grid(dtype, 8, -9, (2, 3, 4, 5))
        w = filters((9, 3, 4, 5), 0 if by_channel else None, kind, zero_point=zero_point)
        operands = [shape, w, x, *([bias(x, w, 9, sums)] if sums else [])]
        options = window("TransposeConv", next(activations), 2)
        yield Case("TRANSPOSE_CONV", operands, [on_grid(dtype, 31.3, 5)], options)
    operands = [shape, filters((9, 3, 4, 5), 0), reals(2, 3, 4, 5, middle=1), reals(9).stored]
    yield Case("TRANSPOSE_CONV", operands, [FLOAT], window("TransposeConv", "NONE", 2))
