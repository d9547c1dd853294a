"""Pools of integers, and float operators between a Dequantize and a Quantize."""

import itertools

import numpy as np

from sartor.ir import apply
from sartor.ops import Dequantize, Pool, Pooling, PRelu, Quantize, Ties
from tests.graphs import F16, F32, exactly, fixed, given, number, opened, sliding
from tests.ops.harness import Storage, case

I8, U8, I16, U16, I32 = map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32"))


def anything(shape, dtype):
    return given(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def pool(name, pooling, shape, window, dtype, zero_point, count_padding=False, **geometry):
    op = Pool(pooling, window, sliding(**geometry), count_padding, zero_point)
    return case(f"{pooling.value}-stored-{dtype}-{name}", op, anything(shape, dtype))


def pools():
    for pooling, (dtype, zero) in itertools.product(Pooling, [(U8, 100), (I8, -7)]):
        for channels in (1, 15, 65):
            yield pool(channels, pooling, (1, 5, 9, channels), (3, 2), dtype, zero, pad=1)
        overhanging = {"stride": 2, "pad": 1, "ceiling": True}
        yield pool("counted", pooling, (2, 6, 6, 16), (3, 3), dtype, zero, True, **overhanging)
        yield pool("only-padding", pooling, (1, 2, 3, 4), (2, 2), dtype, zero, pad=3)
    for pooling in Pooling:
        yield pool("wide", pooling, (1, 7, 8, 9), (4, 4), I16, 0, stride=2)
        yield pool("whole", pooling, (1, 40, 50, 3), (40, 50), U8, 255)
        yield pool("open", pooling, opened((1, 5, 6, 8), 1, 2), (2, 2), U8, 3, pad=1)
        yield from pool("3x3", pooling, (2, 4, 5, 9), (3, 3), I8, 5).stored(Storage.INSET)
    halves = np.array([[-3, -1, 1, 3, 127, -128], [0, 0, 0, 0, 126, -127]]).reshape(1, 2, 1, 6)
    yield case("AveragePool-stored-ties", Pool(Pooling.AVERAGE, (2, 1)), exactly(halves, I8))


def conversions():
    extremes = [np.nan, np.inf, -np.inf, 1e30, -1e30, 0.124999, 0.125, -0.125, 0.375, -0.0]
    for dtype, ties in itertools.product((I8, U8, I16, U16), Ties):
        parameters = exactly(0.25, is_constant=True), exactly(9, dtype, is_constant=True)
        name = f"Quantize-{dtype}-{ties.value}"
        yield case(name, Quantize(ties), given((3, 67), F32, -80, 80), *parameters)
        yield case(f"{name}-extremes", Quantize(ties), exactly(extremes), *parameters)
    by_row = fixed((3, 1), F32, 0.01, 0.1), fixed((3, 1), I8)
    yield case("Quantize-by-row", Quantize(Ties.AWAY), given((3, 33)), *by_row)
    yield case("Quantize-computed", Quantize(), given((17,)), exactly(0.0625), given((), U8))
    yield case("Quantize-float16", Quantize(), given((3, 17), F16), *by_row)
    for dtype in (I8, U8, I16, U16):
        parameters = exactly(0.03, is_constant=True), exactly(100, dtype, is_constant=True)
        x = anything((3, 67), dtype)
        yield case(f"Dequantize-{dtype}", Dequantize(), x, *parameters, ulps=0)
    sums, zero = given((3, 19), I32, -(2**30), 2**30), exactly(0, I32, is_constant=True)
    yield case("Dequantize-sums", Dequantize(), sums, fixed((19,)), zero, ulps=0)


def stored_prelu(x, alpha):
    """The scales are powers of two, so that every back end rounds the same products."""
    x, alpha = (apply(Dequantize(), each, number(1 / 64), number(90, U8)) for each in (x, alpha))
    return apply(Quantize(Ties.AWAY), apply(PRelu(), x, alpha), number(1 / 32), number(128, U8))


def chains():
    each = case("PRelu-stored", stored_prelu, anything((2, 5, 35), U8), anything((35,), U8))
    return [each, *each.stored(Storage.CHANNELS, Storage.TRANSPOSED)]


CASES = [*pools(), *conversions(), *chains()]
