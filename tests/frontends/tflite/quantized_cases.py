"""Each quantized TFLite operator, in each of its types.

Scales that are powers of two, or simple fractions of them, make many ties. Others make none.
"""

import itertools
import math

import numpy as np

from sartor import Quantization
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    Case,
    Tensor,
    every,
    noise,
    on_grid,
    plain,
    random,
    reals,
)
from tests.frontends.tflite.writer import Options

BYTES, NARROW = (I8, U8), (I8, U8, I16)
FLOAT, BOOL = plain(0, F32), plain(0, bool)
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def filters(shape, axis=None, dtype=I8, scale=2.0**-7, zero_point=0):
    """With a scale for each index of `axis`, of which the first is tiny and the last is round."""
    scales = [scale]
    if axis is not None:
        scales = [scale * 1e-9, *(scale * random.uniform(0.2, 1, shape[axis] - 2)), scale]
    quantization = Quantization(tuple(scales), (zero_point,) * len(scales), axis)
    return Tensor(noise(dtype, *shape), quantization, is_stored=True)


def bias(x, weights, channels, dtype):
    scales = np.multiply(x.quantization.scale, weights.quantization.scale)
    quantization = Quantization(tuple(scales), (0,) * len(scales), 0 if len(scales) > 1 else None)
    most = 8 * np.iinfo(x.array.dtype).max
    return Tensor(random.integers(-most, most, channels).astype(dtype), quantization, True)


def window(table, activation="NONE", stride=1, padding="SAME", **more):
    fields = {"stride_h": stride, "stride_w": stride, "padding": padding, **more}
    return Options(table, fused_activation_function=activation, **fields)


# The input's type, the weights' type and zero point, scales by channel or not, the bias's type.
FORMS = (
    (U8, U8, 131, False, I32),
    (U8, U8, 128, False, I32),
    (I8, I8, 0, False, I32),
    (I8, I8, 0, True, I32),
    (I16, I8, 0, True, I64),
    (I16, I8, 0, False, I32),
    (I16, I8, 0, False, None),
    (I8, I8, 0, True, None),
)


def products():
    activations = itertools.cycle(ACTIVATIONS[:3])
    for (dtype, kind, zero_point, by_channel, sums), span in itertools.product(FORMS, (16, 11.3)):
        for name, shape, axis, depth in (
            ("CONV_2D", (19, 3, 3, 5), 0, 5),
            ("DEPTHWISE_CONV_2D", (1, 3, 3, 20), 3, 20 if span == 16 else 10),
            ("FULLY_CONNECTED", (19, 5), 0, 5),
        ):
            x, y = on_grid(dtype, 8, -9, (2, 9, 11, depth)), on_grid(dtype, span, 5)
            weights = filters(shape, axis if by_channel else None, kind, zero_point=zero_point)
            offsets = sums and bias(x, weights, shape[axis], sums)
            if name == "FULLY_CONNECTED":
                fields = {"fused_activation_function": next(activations)}
                options = Options("FullyConnected", keep_num_dims=span == 16, **fields)
            elif name == "CONV_2D":
                options = window("Conv2D", next(activations), stride=1 + (span == 16))
            else:
                options = window("DepthwiseConv2D", next(activations), depth_multiplier=20 // depth)
            # LiteRT's convolutions need a bias, and its depthwise one an int64 bias for int16.
            lacking = (name, dtype, sums) == ("DEPTHWISE_CONV_2D", I16, I32) or not sums
            if name == "FULLY_CONNECTED" or not lacking:
                yield Case(name, [x, weights, offsets], [y], options)

    # Weights of 1 pass small values on, so that these ratios make a tie of every few.
    for dtype, ratio in itertools.product((I8, I16), (1 / 2, 1 / 4, 1 / 6, 1 / 10, 3 / 14, 5 / 2)):
        x = every(dtype, 256).shaped(1, -1, 1, 1)
        y = on_grid(dtype, 256 * round(15 / ratio))
        weights = filters((1, 1), scale=15).holding([[1]])
        offsets = bias(x, weights, 1, I32 if dtype == I8 else I64).holding([0])
        yield Case("FULLY_CONNECTED", [x, weights, offsets], [y], Options("FullyConnected"))
        yield Case("CONV_2D", [x, weights.shaped(1, 1, 1, 1), offsets], [y], window("Conv2D"))

    # Every product is as large as can be. For int16 the sums are far beyond 32 bits.
    for (dtype, kind, zero_point, _, sums), depth in itertools.product(
        FORMS[:5:2], (511, 512, 1500)
    ):
        ends, weight_ends = ([np.iinfo(each).min, np.iinfo(each).max] for each in (dtype, kind))
        x = on_grid(dtype, 2, 127).holding(np.repeat(ends, depth)).shaped(1, 1, 2, depth)
        weights = filters((1,), None, kind, zero_point=zero_point).holding(
            np.repeat(weight_ends, depth)
        )
        offsets, y = bias(x, weights, 2, sums), on_grid(dtype, 4.3 * depth)
        yield Case("CONV_2D", [x, weights.shaped(2, 1, 1, -1), offsets], [y], window("Conv2D"))
        yield Case(
            "FULLY_CONNECTED", [x, weights.shaped(2, -1), offsets], [y], Options("FullyConnected")
        )

    # A channel that training left dead has tiny weights, and so a vast bias.
    x, weights = on_grid(I16, 8, shape=(9, 5)), filters((64, 5), scale=1e-14)
    offsets = bias(x, weights, 64, I64).holding(random.integers(-(2**62), 2**62, 64))
    yield Case(
        "FULLY_CONNECTED", [x, weights, offsets], [on_grid(I16, 9)], Options("FullyConnected")
    )
    x, weights = on_grid(U8, 8, 3, (9, 5)), filters((7, 5), None, U8, zero_point=120)
    operands = [x, weights, bias(x, weights, 7, I32)]
    yield Case("FULLY_CONNECTED", operands, [on_grid(I16, 9)], Options("FullyConnected"))

    for dtype, depth, adjoint in itertools.product((I8, I16), (6, 300), (False, True)):
        a, b = on_grid(dtype, 4, 3, (2, 1, 7, depth)), on_grid(dtype, 2, -20, (3, depth, 9))
        if adjoint:
            a, b = (each.holding(np.swapaxes(each.array, -1, -2).copy()) for each in (a, b))
        y = on_grid(dtype, (4.1 if adjoint else 4) * 2 ** round(math.log2(depth) / 2), 2)
        yield Case(
            "BATCH_MATMUL", [a, b], [y], Options("BatchMatMul", adj_x=adjoint, adj_y=adjoint)
        )


def narrow_filters(shape, axis=None):
    """Without -128, as converters write them. LiteRT's dynamic-range kernels get that one wrong."""
    weights = filters(shape, axis)
    return weights.holding(np.maximum(weights.array, -127))


def dynamic_range():
    for axis in (None, 0):
        operands = [
            reals(2, 6, 7, 5, middle=1),
            narrow_filters((9, 3, 3, 5), axis),
            reals(9).stored,
        ]
        yield Case("CONV_2D", operands, [FLOAT], window("Conv2D", "RELU6"))
        for asymmetric in (False, True):
            x = reals(4, 20, middle=1)
            x.array[1] = 0
            options = Options("FullyConnected", asymmetric_quantize_inputs=asymmetric)
            yield Case(
                "FULLY_CONNECTED",
                [x, narrow_filters((9, 20), axis), reals(9).stored],
                [FLOAT],
                options,
            )
        indices = Tensor(np.array([4, 0, 4], I32))
        yield Case("EMBEDDING_LOOKUP", [indices, narrow_filters((5, 7), axis)], [FLOAT])
    operands = [reals(2, 6, 7, 5, middle=1), narrow_filters((1, 3, 3, 5), 3), reals(5).stored]
    yield Case(
        "DEPTHWISE_CONV_2D", operands, [FLOAT], window("DepthwiseConv2D", depth_multiplier=1)
    )
    for asymmetric in (False, True):
        options = Options("BatchMatMul", asymmetric_quantize_inputs=asymmetric)
        yield Case("BATCH_MATMUL", [reals(2, 4, 20), narrow_filters((20, 9))], [FLOAT], options)


def pairs(dtype, first, second):
    """All pairs of bytes, or as many pairs of int16 values."""
    if dtype == I16:
        return [on_grid(dtype, first, shape=(256, 1)), on_grid(dtype, second, shape=(256,))]
    return [every(dtype, first, -30).shaped(-1, 1), every(dtype, second, 7)]


def arithmetic():
    spans = ((8, 2, 8), (3.3, 7.1, 9.7), (6, 6, 4), (0.01, 5.9, 5.3), (9.1, 8.3, 0.7))
    for dtype, name in itertools.product(NARROW, ("ADD", "SUB", "MUL")):
        for (*inputs, output), activation in zip(spans, itertools.cycle(ACTIVATIONS)):
            fields = {} if name == "MUL" else {"pot_scale_int16": False}
            options = Options(name.title(), fused_activation_function=activation, **fields)
            yield Case(name, pairs(dtype, *inputs), [on_grid(dtype, output, 11)], options)
    for name, inputs in itertools.product(("ADD", "SUB"), ((8, 1), (2, 8), (8, 7))):
        operands = [on_grid(I16, span, shape=(999,)) for span in inputs]
        yield Case(name, operands, [on_grid(I16, 8)], Options(name.title(), pot_scale_int16=True))
    for dtype, span in itertools.product(NARROW, (1, 1.37)):
        # LiteRT's shift is undefined for quotients far below a step, and it refuses zero divisors.
        a, b = pairs(dtype, 64, 2)
        a, b = (
            each.holding(np.where(each.array == each.quantization.zero_point, 99, each.array))
            for each in (a, b)
        )
        a = a.holding(a.array | 0x400) if dtype == I16 else a
        yield Case("DIV", [a, b], [on_grid(dtype, 16 * span, 3)], Options("Div"))
    for *inputs, output in spans[:3]:
        yield Case("SQUARED_DIFFERENCE", pairs(I8, *inputs), [on_grid(I8, 4 * output, -128)])
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield Case(name, pairs(I8, 0.3, 0.71), [BOOL])
        yield Case(name, pairs(U8, 200, 8), [BOOL])
        yield Case(name, pairs(I16, 3, 3), [BOOL])
    for dtype, name in itertools.product(NARROW, ("MAXIMUM", "MINIMUM")):
        x = on_grid(dtype, 3, 5, (4, 9))
        yield Case(name, [x, x.holding(noise(dtype, 9))], [x])
    for (dtype, kind), span in itertools.product(((I8, I8), (U8, U8), (I16, I8)), (8, 5.3)):
        x, slopes = on_grid(dtype, 8, 9, (1, 9, 9, 17)), on_grid(kind, 2, -4, (1, 1, 17))
        yield Case("PRELU", [x, slopes.stored], [on_grid(dtype, span, -20)])


def conversions():
    for dtype in NARROW:
        x = every(dtype, 7.7, 9)
        yield Case("DEQUANTIZE", [x], [FLOAT])
        halves = Tensor(np.arange(-300, 300, dtype=F32) / 64)
        yield Case("QUANTIZE", [halves], [on_grid(dtype, 2.0 ** np.iinfo(dtype).bits / 32, 3)])
        yield Case("QUANTIZE", [reals(999)], [x])
        yield Case("CAST", [x], [FLOAT])
    changes = (*itertools.product(BYTES, BYTES), (I16, I8), (I16, I16), (I8, I16), (U8, I16))
    for (source, target), span in itertools.product(changes, (8, 32, 5.1)):
        yield Case("QUANTIZE", [every(source, 8)], [on_grid(target, span, 0 if span == 8 else 6)])
    wide = Tensor(random.integers(-(2**17), 2**17, 999, I32), Quantization((1e-4,), (0,)))
    yield Case("QUANTIZE", [every(I16, 9)], [wide])
    yield Case("QUANTIZE", [wide], [on_grid(I16, 9)])
    by_channel = filters((5, 6), 1)
    yield Case("DEQUANTIZE", [by_channel], [FLOAT])
    yield Case(
        "QUANTIZE",
        [reals(5, 6).holding(by_channel.array * np.array(by_channel.quantization.scale) / 2.1)],
        [by_channel],
    )


def activations():
    for span, output in ((16, 32), (5.3, 4.1), (37.7, 9.9)):
        for name, dtypes in {
            "RELU": NARROW, "RELU6": NARROW, "RELU_N1_TO_1": BYTES, "RELU_0_TO_1": BYTES,
            "HARD_SWISH": BYTES, "ABS": (I8, I16), "ELU": (I8,), "EXP": (I8, I16), "LOG": (I8, I16),
        }.items():  # fmt: skip
            for dtype in dtypes:
                yield Case(name, [every(dtype, span, 13)], [on_grid(dtype, output, -40)])
        for dtype in NARROW:
            x, y = every(dtype, span, 13), on_grid(dtype, output, -40)
            yield Case("LOGISTIC", [x], [on_grid(dtype, 2 if dtype == I16 else 1, -128)])
            yield Case("TANH", [x], [on_grid(dtype, 2)])
            yield Case(
                "LEAKY_RELU", [x], [y], Options("LeakyRelu", alpha=0.25 if span == 16 else -0.3)
            )
            yield Case("GELU", [x], [y], Options("Gelu", approximate=span == 5.3))
        for dtype, name in itertools.product((I8, I16), ("RSQRT", "SQRT")):
            x = every(dtype, span, -128)
            x = x.holding(x.array[x.array >= x.quantization.zero_point[0]])
            yield Case(name, [x], [on_grid(dtype, output, -128)])
    yield Case("TANH", [every(I16, 32)], [on_grid(I16, 2)])


def reductions():
    for dtype, (axes, keeps) in itertools.product(
        NARROW, (([1, 2], True), ([-1], False), ([0, 1], False))
    ):
        x, options = on_grid(dtype, 8, 21, (4, 7, 4, 34)), Options("Reducer", keep_dims=keeps)
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
            yield Case(name, [x, plain(axes)], [x], options)
        yield Case("MEAN", [x, plain(axes)], [on_grid(dtype, 3.1, -5)], options)
        yield Case("SUM", [x, plain(axes)], [on_grid(dtype, 64, -5)], options)
    for dtype, name, axis in itertools.product(BYTES, ("ARG_MAX", "ARG_MIN"), (0, 1)):
        options = Options(name.title().replace("_", ""), output_type=2)
        yield Case(name, [on_grid(dtype, 8, 3, (40, 37)), plain([axis])], [plain(0)], options)
    for span, depth in ((16, 10), (0.9, 3), (41.7, 300), (7.7, 1), (300, 37)):
        for source, target in ((I8, I8), (U8, U8), (I16, I16), (I8, I16)):
            x = on_grid(source, span, 40, (99, depth))
            y = on_grid(target, 2 if source == I16 else 1, -128)
            yield Case("SOFTMAX", [x], [y], Options("Softmax", beta=1.0 if depth < 99 else 0.7))
        for dtype in BYTES:
            x = on_grid(dtype, span, 40, (99, depth))
            yield Case("LOG_SOFTMAX", [x], [on_grid(dtype, 16, 127)])
            small = x.holding(x.quantization.zero_point + x.array % 5 - 2)
            for each in (x, small):
                yield Case("L2_NORMALIZATION", [each], [on_grid(dtype, 2)], Options("L2Norm"))


def images():
    for dtype, name in itertools.product(NARROW, ("AVERAGE_POOL_2D", "MAX_POOL_2D")):
        x = on_grid(dtype, 16, -30, (2, 6, 6, 19))
        for size, padding, activation in (
            (2, "VALID", "NONE"),
            (3, "SAME", "RELU6"),
            (6, "VALID", "NONE"),
        ):
            options = window(
                "Pool2D", activation, 2, padding, filter_height=size, filter_width=size
            )
            yield Case(name, [x], [x], options)
    modes = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    for dtype, mode, size in itertools.product(NARROW, modes, ([10, 14], [13, 4], [1, 31])):
        x = on_grid(dtype, 4, 9, (2, 5, 7, 19))
        yield Case("RESIZE_BILINEAR", [x, plain(size)], [x], Options("ResizeBilinear", **mode))


def movements():
    for dtype in NARROW:
        x, other = on_grid(dtype, 4, 9, (2, 4, 6, 4)), on_grid(dtype, 5.7, -3)
        twin, one = x.holding(noise(dtype, 2, 4, 6, 4)), x.holding(7).stored
        margins = plain([[0, 0], [1, 2], [2, 0], [0, 1]])
        yield Case("RESHAPE", [x, plain([8, -1])], [other])
        yield Case("CONCATENATION", [x, twin], [x], Options("Concatenation", axis=3))
        yield Case("PAD", [x, margins], [x])
        yield Case("PADV2", [x, margins, one], [x])
        yield Case("GATHER_ND", [x, Tensor(np.array([[1, 3], [0, 0]], I32))], [x])
        yield Case("SPACE_TO_BATCH_ND", [x, plain([2, 2]), plain([[1, 1], [0, 2]])], [x])
    x, y = on_grid(U8, 4, 9, (2, 256)), on_grid(U8, 8, -3)
    parts = [x, every(U8, 5.7).shaped(1, -1), y.holding(noise(U8, 1, 256))]
    yield Case("CONCATENATION", parts, [y], Options("Concatenation"))

    x = on_grid(I8, 4, 9, (4, 4, 6, 4))
    twin, condition = x.holding(noise(I8, 4, 4, 6, 4)), Tensor(x.array > 0)
    for name, operands, options, count in (
        ("BATCH_TO_SPACE_ND", [x, plain([2, 2]), plain([[1, 0], [0, 0]])], None, 1),
        ("BROADCAST_TO", [x, plain([2, 4, 4, 6, 4])], None, 1),
        ("DEPTH_TO_SPACE", [x], Options("DepthToSpace", block_size=2), 1),
        ("SPACE_TO_DEPTH", [x], Options("SpaceToDepth", block_size=2), 1),
        ("EMBEDDING_LOOKUP", [Tensor(np.array([3, 0], I32)), x.stored], None, 1),
        ("EXPAND_DIMS", [x, plain(1)], None, 1),
        ("FILL", [plain([2, 3]), x.holding(5)], None, 1),
        ("GATHER", [x, plain([2, 0])], Options("Gather", axis=2), 1),
        ("MIRROR_PAD", [x, margins], Options("MirrorPad", mode="REFLECT"), 1),
        ("PACK", [x, twin], Options("Pack", values_count=2, axis=1), 1),
        ("RESIZE_NEAREST_NEIGHBOR", [x, plain([7, 9])], Options("ResizeNearestNeighbor"), 1),
        ("REVERSE_V2", [x, plain([1])], None, 1),
        ("SELECT", [condition, x, twin], None, 1),
        ("SELECT_V2", [condition, x, twin], None, 1),
        ("SLICE", [x, plain([1, 0, 2, 0]), plain([2, -1, 3, 2])], None, 1),
        ("SPLIT", [plain(2), x], Options("Split", num_splits=2), 2),
        ("SPLIT_V", [x, plain([1, 5]), plain(2)], Options("SplitV", num_splits=2), 2),
        ("SQUEEZE", [x.shaped(4, 1, -1)], Options("Squeeze"), 1),
        (
            "STRIDED_SLICE",
            [x.shaped(-1), plain([9]), plain([99]), plain([7])],
            Options("StridedSlice"),
            1,
        ),
        ("TILE", [x, plain([1, 2, 1, 3])], None, 1),
        ("TRANSPOSE", [x, plain([3, 0, 2, 1])], None, 1),
        ("UNPACK", [x], Options("Unpack", num=4, axis=1), 4),
    ):
        yield Case(name, operands, [x] * count, options)
    yield Case("SHAPE", [x], [plain(0)], Options("Shape", out_type=2))
    yield Case("RANK", [x], [plain(0)])


FAMILIES = (
    products,
    dynamic_range,
    arithmetic,
    conversions,
    activations,
    reductions,
    images,
    movements,
)
CASES = [case for family in FAMILIES for case in family()]
