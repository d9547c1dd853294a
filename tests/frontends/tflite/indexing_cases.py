"""TFLite's operators that index, scatter, reread bits or come from StableHLO."""

import itertools

import numpy as np
import tflite

from tests.frontends.harness import bools, floats, ints, positive
from tests.frontends.tflite.quantized_writer import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    Case,
    Tensor,
    noise,
    on_grid,
    plain,
)
from tests.frontends.tflite.writer import Options


class Shaped(Tensor):
    declared_shape = property(lambda self: self.array.shape)


def case(name, *operands, options=None, outputs=None):
    """An array is an input, and a list or a number is stored as int32.

    By default there is one output, of the first operand's type.
    """
    kinds = {np.ndarray: Tensor, Tensor: lambda each: each}
    given = [kinds.get(type(each), plain)(each) for each in operands]
    first = given[0]
    outputs = [each if isinstance(each, Tensor) else plain(0, each) for each in outputs or [first]]
    return Case(name, given, outputs, options)


def indices(values, dtype=I32):
    return np.array(values, dtype)


def arithmetic():
    yield case("SIN", floats(3, 9))
    yield case("COS", floats(3, 9))
    yield case("ATAN2", floats(30), floats(30))
    for dtype in (I8, np.uint16, I32):
        yield case("RIGHT_SHIFT", noise(dtype, 2, 6), np.array([-3, 0, 1, 7, 9, 40]).astype(dtype))
    for x, dtype in (
        (floats(2, 9), I32),
        (floats(2, 9).view(np.uint32), F32),
        (on_grid(I8, 4, 9, (5,)), U8),
        (floats(2, 9), I16),
        (noise(I64, 3), U8),
        (floats(2, 9, 1).view(I8), F32),
        (noise(I16, 3, 2), I32),
    ):
        yield case("BITCAST", x, outputs=[dtype])
    buckets = Options("Bucketize", boundaries=F32([-2, 0, 0.5, 3]))
    for x in (ints(3, 9), np.append(floats(9), F32([0.5, np.nan, np.inf]))):
        yield case("BUCKETIZE", x, options=buckets, outputs=[I32])
    for low, high, bits in ((-3.1, 2.7, 8), (0.4, 5, 4), (-6, -1, 16), (-1, 14, 4)):
        x = np.append(floats(50), F32([0.5, 1.5, 2.5]))
        yield case("FAKE_QUANT", x, options=Options("FakeQuant", min=low, max=high, num_bits=bits))
    x = on_grid(I8, 3, 7, (2, 30))
    yield case("NEG", x)
    for name in ("FLOOR_DIV", "FLOOR_MOD"):
        yield case(name, x, x.holding(ints(30)))
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        options = Options("Cumsum", exclusive=exclusive, reverse=reverse)
        yield case("CUMSUM", (floats, ints)[reverse](2, 5, 3), -2, options=options)
    for dtype, span, axes, keep in ((I8, 3, [0, -1], False), (I16, 2.2, [1], True), (I8, 4, [], 0)):
        x, y = on_grid(dtype, span, 7, (2, 30, 2)), on_grid(dtype, 5, -9)
        x = x.shaped(10, 3, 4) if axes == [1] else x
        options = Options("Reducer", keep_dims=bool(keep))
        yield case("REDUCE_PROD", x, axes, options=options, outputs=[y])


def picking():
    x = floats(2, 3, 4, 5)
    for axis, batch, shape in (
        (1, 1, (2, 2, 3)),
        (2, 1, (2, 6)),
        (-1, 2, (2, 3)),
        (2, -1, (2, 3, 2)),
    ):
        options = Options("Gather", axis=axis, batch_dims=batch)
        yield case("GATHER", x, np.abs(ints(*shape)) % 3, options=options)
    for axis, dtype in ((-1, F32), (0, I64), (1, bool)):
        on, off, options = plain(3, dtype), plain(0, dtype), Options("OneHot", axis=axis)
        yield case("ONE_HOT", ints(2, 9), 5, on, off, options=options, outputs=[dtype])
    for x in (floats(3, 4, 2), on_grid(U8, 4, 9, (3, 4, 2))):
        for along, batch, lengths in ((1, 0, [4, 0, 3]), (0, 2, [2, 3])):
            options = Options("ReverseSequence", seq_dim=along, batch_dim=batch)
            yield case("REVERSE_SEQUENCE", x, indices(lengths), options=options)
    for x in (Tensor(floats(2, 3, 9)), Tensor(ints(40)), on_grid(I8, 4, 9, (2, 40))):
        yield case("TOPK_V2", x, 6, outputs=[x, I32])
    yield case("TOPK_V2", floats(9), 9, outputs=[F32, I16])
    wanted, keys = indices([7, 3, -5, 90]), [-5, 2, 7]
    yield case("HASHTABLE_LOOKUP", wanted, keys, floats(3, 2), outputs=[F32, U8])
    yield case("BROADCAST_ARGS", plain([3, 1, 0]), plain([2, 1, 5, 1]), outputs=[I32])


def writing():
    for make in (floats, ints, lambda *shape: on_grid(I8, 4, 9, shape)):
        x = make(2, 4)
        y = [x if isinstance(x, Tensor) else x.dtype]
        yield case("MATRIX_DIAG", x)
        for shape in ((2, 4, 5), (2, 6, 4)):
            yield case("MATRIX_SET_DIAG", make(*shape), x)
        yield case("SCATTER_ND", indices([[2, 1], [2, 1]]), x, [3, 2, 4], outputs=y)
        for starts in ([1, 2], [-4, 9]):
            yield case("DYNAMIC_UPDATE_SLICE", make(5, 7), x, indices(starts))
    yield case("DYNAMIC_UPDATE_SLICE", floats(2, 6, 3), floats(2, 1, 3), indices([0, 4, 0], I64))
    yield case("SCATTER_ND", indices([[[3]], [[0]]]), bools(2, 1), [5], outputs=[bool])
    sparse = {"options": Options("SparseToDense"), "outputs": [F32]}
    rows = indices([[0, 1], [2, 3]])
    yield case("SPARSE_TO_DENSE", rows, [3, 4], floats(2), floats(), **sparse)
    yield case("SPARSE_TO_DENSE", indices([1, 4]), [6], floats(), floats(), **sparse)
    yield case("SPARSE_TO_DENSE", indices(2), [6], floats(), floats(), **sparse)
    x = on_grid(I8, 4, 9, (2,))
    default = x.holding(9)
    yield case("SPARSE_TO_DENSE", rows, [3, 4], x, default, **sparse | {"outputs": [x]})


def segments():
    for make in (floats, ints):
        yield case("SEGMENT_SUM", make(5, 3), [0, 0, 1, 2, 2])
        for name in ("MAX", "MIN", "PROD", "SUM"):
            ids = indices([[3, 0, -1], [0, -7, 3]])
            yield case(f"UNSORTED_SEGMENT_{name}", make(2, 3, 4), ids, 5)
    ids, places = indices([1, 3, 0]), indices([[0, 0], [2, 0], [2, 1]])
    for combiner in range(3):
        options = Options("EmbeddingLookupSparse", combiner=combiner)
        operands = (ids, places, [3, 2], positive(3), floats(4, 3, 2))
        yield case("EMBEDDING_LOOKUP_SPARSE", *operands, options=options, outputs=[F32])


def long_lists(table, **fields):
    lists = {name: I64(value) for name, value in fields.items() if isinstance(value, list)}
    return Options(table, **fields | lists)


def stablehlo():
    for name in ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY"):
        yield case(f"STABLEHLO_{name}", floats(2, 5), floats(2, 5))
    yield case("STABLEHLO_AND", ints(9), ints(9))
    yield case("STABLEHLO_SHIFT_LEFT", ints(9), np.abs(ints(9)))
    yield case("DILATE", floats(2, 3, 4), [1, 3, 2], plain(0.5, F32))
    edges = {"edge_padding_low": [1, -2, 0], "edge_padding_high": [-1, 3, 2]}
    options = long_lists("StablehloPad", **edges, interior_padding=[0, 2, 1])
    yield case("STABLEHLO_PAD", floats(2, 3, 4), plain(0.5, F32), options=options)
    window = [plain(each, I64) for each in ([2, 3], [1, 2], [3, 1])]
    for name in ("ADD", "MUL", "MINIMUM", "MAXIMUM"):
        function = getattr(tflite.ReduceWindowFunction, name)
        options = Options("ReduceWindow", reduce_function=function)
        yield case("REDUCE_WINDOW", ints(6, 8), 2, *window, options=options)
    for starts, offsets, collapsed, indexed, vector, sizes in (
        ((2, 3, 2), [2, 3], [0], [1, 0], 2, [1, 2, 2]),
        ((2, 3), [0, 2, 3], [], [2, 0], 0, [2, 4, 3]),
        ((4, 1), [0, 2], [1], [1], 1, [3, 1, 5]),
    ):
        options = long_lists(
            "StablehloGather",
            offset_dims=offsets,
            collapsed_slice_dims=collapsed,
            start_index_map=indexed,
            index_vector_dim=vector,
            slice_sizes=sizes,
        )
        rank = len(starts) - 1 + len(offsets)  # LiteRT needs it declared
        operands, y = (floats(3, 4, 5), np.abs(ints(*starts)) % 5), Shaped(floats(*[1] * rank))
        yield case("STABLEHLO_GATHER", *operands, options=options, outputs=[y])


FAMILIES = (arithmetic, picking, writing, segments, stablehlo)
CASES = [each for family in FAMILIES for each in family()]
