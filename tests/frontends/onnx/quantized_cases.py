"""A table of ONNX's quantized operators. Scales that are powers of two make many ties."""

import itertools
from functools import partial

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tests.frontends.harness import Weight, bools, floats, run_reference, stored, weights
from tests.frontends.onnx.writer import Case

I8, U8, I16, U16, I32, F16 = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.float16
_random = np.random.default_rng(1)


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(_random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def small(dtype, *shape):
    """No two products of these and bytes overflow 16 bits, where ONNX Runtime may saturate."""
    return whole(dtype, *shape) // 4


def scales(*shape):
    return stored(_random.uniform(0.01, 0.05, shape))


def microsoft(name, *operands, **attributes):
    return Case(f"com.microsoft.{name}", *operands, **attributes)


def conversions():
    halves = np.array([*np.arange(-300, 300, 0.25), np.inf, -np.inf, 1e9, -1e9], np.float32)
    for dtype, zero_point in ((U8, 3), (I8, -4), (I16, -301), (U16, 40000)):
        yield Case("QuantizeLinear", halves, stored(0.5), stored(zero_point, dtype))
        yield Case("DequantizeLinear", whole(dtype, 99), scales(), stored(zero_point, dtype))
    yield Case("QuantizeLinear", halves * np.float32(0.3), stored(0.3))
    yield Case("QuantizeLinear", halves, stored([0.5]), output_dtype=TensorProto.INT8)
    yield Case("QuantizeLinear", halves, np.array(0.5, np.float32), np.array(7, U8), opset=10)
    yield Case("QuantizeLinear", floats(999).astype(F16), stored(0.03, F16), peer=run_reference)
    yield Case("DequantizeLinear", whole(I32, 9), scales())
    yield Case("DequantizeLinear", whole(I8, 9), stored(0.03, F16))
    x, q = floats(2, 5, 4), whole(I8, 2, 5, 4)
    for shape, attributes in [((5,), {}), ((4,), {"axis": -1}), ((2, 3, 4), {"block_size": 2})]:
        parameters = scales(*shape), Weight(small(I8, *shape))
        yield Case("QuantizeLinear", x, *parameters, **attributes)
        yield Case("DequantizeLinear", q, *parameters, **attributes)
    yield microsoft("QuantizeLinear", halves, stored(0.5), stored(5, I16))
    yield microsoft("DequantizeLinear", q, scales(2), Weight(whole(I8, 2)), axis=0)
    ties = np.arange(-3, 252.5, 0.5, np.float32)
    for x in (floats(3, 50), np.abs(floats(9)), -np.abs(floats(9)), 0 * floats(4), ties, floats()):
        yield Case("DynamicQuantizeLinear", x, outputs=3)


def convolutions():
    geometries = [{"pads": [1, 0, 2, 1]}, {"group": 2, "strides": [2, 1]}, {"group": 4}]
    types = [(U8, I8), (U8, U8), (I8, I8)]
    for attributes, (source, kind) in zip(geometries, types, strict=True):
        x, x_zero_point = whole(source, 2, 4, 6, 7), stored(77, source)
        filters = Weight(small(kind, 4, 4 // attributes.get("group", 1), 3, 3))
        zero_point = stored(31 * (kind is U8), kind)
        bias, conv = Weight(whole(I16, 4).astype(I32)), partial(Case, "QLinearConv", **attributes)
        ours = (x, scales(), x_zero_point, filters, scales(4), zero_point)
        yield conv(*ours, stored(0.2), stored(51, source), bias)
        yield conv(
            x // 16,
            stored(1),
            stored(3, source),
            filters,
            stored(0.5),
            zero_point,
            stored(2),
            stored(51, source),
        )
        yield Case("ConvInteger", x, filters, x_zero_point, zero_point, **attributes)
    x, filters = whole(U8, 1, 3, 9), whole(U8, 5, 3, 2)
    yield Case("ConvInteger", x, filters, auto_pad="SAME_UPPER")
    yield Case("ConvInteger", x, filters, whole(U8), whole(U8), pads=[1, 1])
    x, by_channel = whole(U8, 1, 3, 4, 4), Weight(whole(U8, 5))
    filters = Weight(whole(U8, 5, 3, 2, 2))
    yield Case("ConvInteger", x, filters, None, by_channel, peer=run_reference)
    operands = (x, scales().array, whole(U8), filters, scales().array, whole(U8))
    yield Case("QLinearConv", *operands, np.array(0.5, np.float32), np.array(127, U8))


def products():
    a, a_zero_point, b = whole(U8, 2, 3, 9), stored(121, U8), Weight(small(I8, 9, 5))
    by_column, zero = Weight(small(I8, 5)), stored(0, I8)
    yield Case("MatMulInteger", a, b)
    yield Case("MatMulInteger", a, b, whole(U8), by_column)
    yield Case("MatMulInteger", a, whole(U8, 2, 9, 5), a_zero_point, whole(U8, 2, 1, 5))
    yield Case("MatMulInteger", a, b, Weight(whole(U8, 2, 3, 1)), peer=run_reference)
    yield Case("MatMulInteger", whole(U8, 9), b, a_zero_point)
    result = stored(0.1), stored(127, U8)
    for left in (a, whole(U8, 9)):
        yield Case("QLinearMatMul", left, scales(), a_zero_point, b, scales(5), by_column, *result)
    one, half, four = stored(1), stored(0.5), stored(4)
    yield Case("QLinearMatMul", a // 32, one, stored(3, U8), b, half, zero, four, result[1])
    factors = (a[0], scales(), a_zero_point, b, scales(5), by_column)
    yield microsoft("QGemm", *factors)
    yield microsoft("QGemm", *factors, Weight(whole(I16, 5).astype(I32)), *result, alpha=0.7)
    turned = (a[0].T.copy(), scales(), a_zero_point, Weight(b.array.T.copy()), scales(), zero)
    yield microsoft("QGemm", *turned, whole(I16, 3, 1).astype(I32), transA=1, transB=1)
    yield microsoft("MatMulIntegerToFloat", a, b, scales().array, scales(5))
    yield microsoft("MatMulIntegerToFloat", a, b, scales(), scales(), whole(U8), zero, weights(5))
    yield microsoft("DynamicQuantizeMatMul", floats(2, 3, 9), b, scales())
    yield microsoft("DynamicQuantizeMatMul", floats(3, 9), b, scales(5), by_column, weights(5))


def layers():
    for dtype, ties in itertools.product((U8, I8), (False, True)):
        first, second, out = (
            (stored(exact if ties else rough), stored(zero_point + 128 * (dtype is U8), dtype))
            for exact, rough, zero_point in ((0.25, 0.037, -7), (0.125, 0.021, 4), (0.5, 0.043, 9))
        )
        x, row = whole(dtype, 2, 3, 6, 8), whole(dtype, 8)
        yield microsoft("QLinearAdd", x, *first, row, *second, *out)
        yield microsoft("QLinearMul", x, *first, row // 16, second[0], stored(1, dtype), *out)
        yield microsoft("QLinearLeakyRelu", x, *first, *out, alpha=0.25)
        yield microsoft("QLinearSigmoid", x, *first, stored(1 / 256), stored(0, dtype))
        yield microsoft("QLinearConcat", *out, x, *first, x[:, :1].copy(), *out, axis=-3)
        yield microsoft("QLinearWhere", bools(6, 1), x, *first, row, *second, *out)
        shares = stored(1 / 256 if ties else 0.0041), stored(np.iinfo(dtype).min, dtype)
        softmax = microsoft("QLinearSoftmax", x, *second, *shares, axis=2)
        softmax.attributes["opset"] = 13 if ties else 11
        yield softmax
        for channels_last in (0, 1):
            pool = partial(microsoft, channels_last=channels_last)
            yield pool("QLinearGlobalAveragePool", x[..., :2, :2].copy(), *first, *out)
            window = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "count_include_pad": int(ties)}
            yield pool("QLinearAveragePool", x, *first, *out, strides=[1, 2], **window)
    yield microsoft("QLinearAveragePool", whole(I8, 2, 99, 2), *first, *out, kernel_shape=[2])


def overhanging_pools():
    parameters = stored(0.037), stored(99, U8), stored(0.043), stored(120, U8)
    geometries = [
        ((1, 2, 8), {"kernel_shape": [3], "strides": [2]}),
        ((2, 3, 6, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 3, 5, 7), {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 0, 1, 1]}),
        ((1, 7, 6, 3), {"kernel_shape": [2, 3], "strides": [2, 2], "channels_last": 1}),
        ((1, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "VALID"}),
        ((1, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 5, 4, 5), {"kernel_shape": [2, 3, 2], "strides": [2, 2, 2]}),
    ]
    for (shape, geometry), counts in itertools.product(geometries, (0, 1)):
        how = {"ceil_mode": 1, "count_include_pad": counts, **geometry}
        yield microsoft("QLinearAveragePool", whole(U8, *shape), *parameters, **how)


def signed_scales():
    """Negative ones, and zeros for what is all zeros, as ONNX Runtime's quantizers write them."""

    def signed(*shape):
        return stored(scales(*shape).array * np.resize([-1, 0, 1], shape))

    x, q = floats(2, 5, 4), whole(I8, 2, 5, 4)
    for shape, attributes in [((), {}), ((5,), {}), ((2, 3, 4), {"block_size": 2})]:
        zero_point, negative = Weight(small(I8, *shape)), stored(-scales(*shape).array)
        yield Case("DequantizeLinear", q, signed(*shape), zero_point, **attributes)
        yield Case("QuantizeLinear", x, negative, zero_point, **attributes)
    source = whole(U8, 1, 3, 4, 4), scales(), stored(121, U8)
    result = stored(-0.1), stored(127, U8)
    filters, matrix, zero = Weight(small(I8, 5, 3, 2, 2)), Weight(small(I8, 4, 5)), stored(0, I8)
    yield Case("QLinearConv", *source, filters, signed(5), zero, *result)
    yield Case("QLinearMatMul", *source, matrix, signed(5), stored([0] * 5, I8), *result)
    yield microsoft("QLinearAdd", *source, whole(U8, 4), signed(), stored(9, U8), *result)
    yield microsoft("DynamicQuantizeMatMul", floats(3, 4), matrix, signed(5))


def recurrent_layers():
    def matrix(ways, depth, by_channel, dtype):
        shape = (ways, 16) if by_channel else (ways,)
        zero_point = stored(np.full(shape, 31 * (dtype is U8)), dtype)
        return Weight(small(dtype, ways, depth, 16)), stored(scales(*shape).array / 4), zero_point

    for ways, by_channel, dtype in ((1, False, I8), (2, True, I8), (1, False, U8)):
        (w, *of_w), (r, *of_r) = (matrix(ways, depth, by_channel, dtype) for depth in (6, 4))
        states = [floats(ways, 1, 4) / 3 for _ in "hc"]
        further = [weights(2, 32), None, *states, weights(2, 12)] if ways == 2 else [None] * 5
        how = {"direction": "bidirectional" if ways == 2 else "forward", "hidden_size": 4}
        operands = floats(5, 1, 6), w, r, *further, *of_w, *of_r
        yield microsoft("DynamicQuantizeLSTM", *operands, outputs=3, **how)


def transformer_layers():
    x, matrix, bias = whole(U8, 2, 3, 8), Weight(small(I8, 8, 24)), weights(24)
    attention = partial(microsoft, "QAttention", x, matrix, bias, stored(0.004), num_heads=2)
    yield attention(scales())
    yield attention(scales(24), np.array([3, 2], I32), whole(U8), stored([0] * 24, I8))
    past = floats(2, 2, 2, 4, 4)
    yield attention(scales(), None, whole(U8), stored(3, I8), past, unidirectional=1, outputs=2)

    tokens, mask = whole(U8, 2, 3).astype(I32) % 5, np.array([[1, 1, 0], [1, 1, 1]], I32)
    tables = [Weight(whole(U8, *shape)) for shape in ((5, 8), (4, 8), (2, 8), (8,), (8,))]
    parameters = [*(scales() for _ in tables), *(Weight(whole(U8)) for _ in tables)]
    operands = [tokens, tokens % 2, *tables, mask, *parameters]
    yield microsoft("QEmbedLayerNormalization", *operands, outputs=2, epsilon=1e-5)
    operands = [None if n in (1, 4, 7, 10, 15) else each for n, each in enumerate(operands)]
    yield microsoft("QEmbedLayerNormalization", *operands, outputs=2, epsilon=1e-5)


def blocked_weights():
    def product(rows, depth, bits=4, block=32, zero=None, dtype=np.float32, more=(), **attributes):
        blocks, held = -(-depth // block), attributes.pop("held", Weight)
        zero_points = {
            None: None,
            "packed": held(whole(U8, 19, -(-blocks * bits // 8))),
            "float": held(_random.uniform(0, 2**bits, 19 * blocks).astype(dtype)),
        }[zero]
        matrix = held(whole(U8, 19, blocks, block * bits // 8))
        table = held(_random.uniform(-0.05, 0.05, (19, blocks)).astype(dtype))
        operands = floats(*rows, depth).astype(dtype), matrix, table, zero_points, *more
        sizes = {"K": depth, "N": 19, "bits": bits, "block_size": block}
        return microsoft("MatMulNBits", *operands, **sizes, **attributes)

    for level in (0, 4):
        yield product((2, 3), 96, accuracy_level=level)
        yield product((1,), 70, 4, 16, "packed", more=(None, weights(19)), accuracy_level=level)
        yield product((3,), 300, 4, 256, "packed", accuracy_level=level)
        yield product((3,), 40, 4, 128, accuracy_level=level)
        yield product((3,), 64, 4, 32, "float", accuracy_level=level)
    yield product((5,), 192, 8, 64, "packed", accuracy_level=4)
    yield product((), 48, 8, 16, accuracy_level=4)
    yield product((2,), 80, 2, 16, "packed")
    yield product((2,), 64, 2, 32)
    yield product((2,), 70, 4, 16, "packed", held=np.asarray)
    for groups in (np.arange(64) // 16, _random.permutation(64) // 16):
        yield product((2,), 64, 4, 16, "float", more=[stored(groups, I32)])

    lookup, indices = partial(microsoft, "GatherBlockQuantized"), np.array([[4, -5, 0], [5, 2, -6]])
    for bits in (2, 4, 8):
        data, form = Weight(whole(U8, 5, 10 * bits)), {"bits": bits, "block_size": 16}
        yield lookup(data, indices, scales(5, 5), **form)
        yield lookup(data, indices, scales(5, 5), Weight(whole(U8, 5, -(-5 * bits // 8))), **form)
    yield lookup(Weight(whole(U8, 5, 9)), indices.astype(I32), scales(5, 1))
    yield lookup(Weight(whole(U8, 5, 2, 16)), indices, scales(5, 2, 1), quantize_axis=2)
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        data, zero_points = (Weight(whole(I8, 5, n).astype(dtype)) for n in (40, 3))
        yield lookup(data, indices, scales(5, 3), block_size=16)
        yield lookup(data, indices, scales(5, 3), zero_points, block_size=16)
        yield lookup(data, indices, scales(5, 3), zero_points, block_size=16, gather_axis=1)


CASES = [*conversions(), *convolutions(), *products(), *layers()]
CASES += [*overhanging_pools(), *signed_scales(), *recurrent_layers(), *transformer_layers()]
CASES += blocked_weights()
