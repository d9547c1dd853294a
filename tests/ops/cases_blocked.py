"""Products and lookups of weights in blocks, for each width, table format and edge of a tile."""

import itertools

import numpy as np

from sartor.frontends.importer.compose.arithmetic import binary, cast
from sartor.frontends.importer.compose.blocked import PackedMatrix
from sartor.ir import apply, apply_all, constant
from sartor.ops import BinaryFunction, Clamp, MatMul, QuantizeBlocks
from tests.graphs import exactly, fixed, given, opened
from tests.ops.harness import Storage, case

F32 = np.dtype(np.float32)
SCALES = {
    "float32": lambda x: x,
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: (x.view(np.uint32) & 0xFFFF0000).view(F32),
}


def matrix(channels, depth, bits=4, block=32, scales="float32", zero="middle", fill=None, **more):
    random, counts = np.random.default_rng(depth), (channels, -(-depth // block))
    weights = random.integers(0, 2**bits, (channels, depth), np.uint8)
    weights[...] = weights if fill is None else fill
    table = SCALES[scales](random.uniform(-0.2, 0.2, counts).astype(F32))
    points = {
        "middle": 2 ** (bits - 1),
        "half": 1.5,
        "whole": constant(random.integers(0, 2**bits, counts, np.uint8)),
        "float": constant(random.uniform(0, 2**bits, counts).astype(F32)),
    }[zero]
    return PackedMatrix.of(
        constant(weights), constant(table), points, bits=bits, block=block, **more
    )


def product(name, rows, channels, depth, rounds=True, **form):
    def wire(x):
        weights = matrix(channels, depth, **form)
        return weights.rounded_product(x) if rounds else weights.product(x)

    kind = "rounded" if rounds else "float"
    return case(f"blocked-{kind}-{name}", wire, given((*rows, depth)))


def asymmetric(name, rows, channels, depth, steps=None, **form):
    """A source of int8 with a scale and a zero point for each row."""

    def wire(x, scale, zero_point):
        weights = matrix(channels, depth, **form)
        zero_point = cast(zero_point, F32)
        sums = weights.run_sums(binary(BinaryFunction.SUB, cast(x, F32), zero_point))
        return weights.product(x, scale, sums, zero_point)

    x = given((rows, depth), np.int8, -128, 127) if steps is None else exactly(steps, np.int8)
    zero_points = given((rows, 1), np.int8, -128, 127)
    return case(f"blocked-asymmetric-{name}", wire, x, given((rows, 1)), zero_points)


def with_epilogue(x, bias, residual):
    sums = binary(BinaryFunction.ADD, matrix(40, 64).rounded_product(x), bias)
    return binary(BinaryFunction.MUL, apply(Clamp(), sums), residual)


def lookup(name, indices, channels, depth, **form):
    def wire(picks):
        return matrix(channels, depth, **form).lookup(picks)

    return case(f"blocked-lookup-{name}", wire, exactly(indices, np.int64))


def rounding(name, block, x):
    return case(
        f"blocked-rounding-{name}", lambda x: apply_all(QuantizeBlocks(block), x), x, ulps=0
    )


def half_weights(form, rows):
    """Float32 weights that 16 bits hold exactly, and that the cpu back end packs in as many."""
    weights = SCALES[form](np.random.default_rng(0).uniform(-1, 1, (130, 201)).astype(F32))
    operands = given(opened((rows, 130), 0)), exactly(weights, is_constant=True)
    return case(f"matmul-{form}-weights-{rows}", MatMul(), *operands)


def cases():
    for form, rows in itertools.product(("float16", "bfloat16"), (1, 13)):
        yield half_weights(form, rows)
    for rounds in (True, False):
        for rows, channels in ((1, 33), (2, 15), (7, 16), (8, 17), (13, 70)):
            yield product(f"{rows}x{channels}", (rows,), channels, 96, rounds, scales="bfloat16")
        for rows in (1, 9):
            shape = (rows,), 20
            yield product(f"2-bits-{rows}", *shape, 41, rounds, bits=2, block=16, zero="whole")
            yield product(f"8-bits-{rows}", *shape, 128, rounds, bits=8, block=64)
            yield product(f"8-bits-short-{rows}", *shape, 7, rounds, bits=8, block=4, zero="whole")
            yield product(f"long-{rows}", *shape, 300, rounds, block=256, zero="float")
            yield product(
                f"halves-{rows}", *shape, 48, rounds, block=24, scales="float16", zero="half"
            )
        yield product("vector", (), 1, 32, rounds)
        yield from product("batch", (2, 5), 18, 64, rounds).stored(Storage.INSET, Storage.STEPPED)
        for rows in (1, 11):
            yield product(f"open-{rows}", opened((1, rows), 0, 1), 24, 64, rounds)
    yield product("streams", (1,), 16 * 41 + 3, 32)
    yield product("bands", (150,), 35, 2048)
    for rows in (1, 7):
        yield product(f"half-{rows}", (rows,), 17, 64, False, zero="whole", is_half=True)
        yield asymmetric(f"4-bits-{rows}", rows, 19, 70)
        yield asymmetric(f"8-bits-{rows}", rows, 19, 37, bits=8, block=16, zero="whole")
        for bits in (4, 8):
            steps = np.resize([[-128] * 64, [127] * 64], (rows, 64))
            yield asymmetric(
                f"ends-{bits}-{rows}", rows, 16, 64, steps, bits=bits, fill=2**bits - 1
            )
    operands = given((3, 3, 64)), fixed((40,)), given((3, 1, 40))
    yield case("blocked-epilogue", with_epilogue, *operands)
    yield lookup("4-bits", [[0, 36, -1], [17, -37, 16]], 37, 70, scales="bfloat16")
    yield lookup("2-bits", 5, 20, 33, bits=2, block=16, scales="float16", zero="whole")
    yield lookup("half", [1], 2, 64, is_half=True)
    yield lookup("8-bits", [2, 0], 3, 5, bits=8, block=4, zero="float")
    odd = [
        [0] * 4,
        [127, 0.5, 1.5, -2.5],
        [1, np.inf, 2, 3],
        [1, 2, np.nan, 3],
        [3e38, -3e38, 1, 0],
    ]
    yield rounding("odd", 16, exactly(np.tile(odd, 5)))
    yield rounding("runs", 128, given((2, 3, 256)))


CASES = list(cases())
