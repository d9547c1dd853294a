"""Each TFLite operator, held against LiteRT's reference kernels."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import tflite

from sartor.frontends.tflite.operators import operator
from sartor.frontends.tflite.table import BLOCKWISE, COMPLEX, QUANTIZED
from tests.frontends.harness import (
    Weight,
    assert_same,
    bools,
    floats,
    ints,
    positive,
    run_litert,
    run_sartor,
    stored,
    weights,
)
from tests.frontends.test_heavy_layers import TFLITE_NAMES
from tests.frontends.tflite.test_indexing import PLAIN_NAMES as INDEXING
from tests.frontends.tflite.writer import Options, Writer

listed = partial(stored, dtype=np.int32)
F32, I32, I64 = np.float32, np.int32, np.int64


@dataclass
class Case:
    name: str
    operands: list  # None is an input that is left out
    options: Options | None = None
    outputs: tuple = ()  # their types; by default one, of the first operand's
    version: int = 1

    def write(self):
        writer, arrays, inputs = Writer(), [], []
        for number, operand in enumerate(self.operands):
            if isinstance(operand, np.ndarray):
                inputs.append(writer.input(f"x{number}", operand.shape, operand.dtype))
                arrays.append(operand)
            else:
                inputs.append(-1 if operand is None else writer.constant(operand.array))
        first = self.operands[0]
        types = self.outputs or [(first.array if isinstance(first, Weight) else first).dtype]
        return writer.finish(
            writer.operator(self.name, inputs, types, self.options, self.version)
        ), arrays


def elementwise():
    for name in ("EXP", "LOGISTIC", "TANH", "ELU", "HARD_SWISH", "FLOOR", "CEIL", "SQUARE"):
        yield Case(name, [floats(2, 7)])
    for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
        yield Case(name, [floats(8, 9)])
    for name in ("ABS", "NEG", "SIGN"):
        yield Case(name, [floats(5)])
        yield Case(name, [ints(5)])
    for name in ("LOG", "SQRT", "RSQRT"):
        yield Case(name, [positive(2, 3)])
    yield Case("ROUND", [np.array([-2.5, -1.5, -0.4, 0.5, 1.5, 2.6], F32)])
    yield Case("LEAKY_RELU", [floats(9)], Options("LeakyRelu", alpha=0.3))
    for approximate in (False, True):
        yield Case("GELU", [floats(20)], Options("Gelu", approximate=approximate))
    yield Case("PRELU", [floats(1, 2, 3, 4), weights(1, 1, 4)])

    for make in (floats, ints):
        for name, activation in itertools.product(("Add", "Sub", "Mul", "Div"), ("NONE", "RELU6")):
            options = Options(name, fused_activation_function=activation)
            yield Case(name.upper(), [make(3, 1, 4), make(5, 1)], options)
        for name in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
            yield Case(name, [make(6, 4), make(4)])
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield Case(name, [ints(20, 1), ints(20)], outputs=[bool])
    yield Case("POW", [positive(3, 4), floats(4)])
    yield Case("ADD_N", [floats(2, 3), floats(2, 3), floats(2, 3)])
    yield Case("BITWISE_XOR", [ints(6), ints(6)])
    yield Case("LOGICAL_NOT", [bools(8)])
    yield Case("LOGICAL_AND", [bools(4, 8), bools(8)])
    yield Case("LOGICAL_OR", [bools(4, 8), bools(8)])
    yield Case("SELECT", [bools(4, 4), floats(4, 4), floats(4, 4)], outputs=[F32])
    yield Case("SELECT", [np.arange(4) % 3 == 0, floats(4, 4), floats(4, 4)], outputs=[F32])
    yield Case("SELECT_V2", [np.arange(4) % 3 == 0, floats(4, 4), floats()], outputs=[F32])
    for operand, target in ((floats(9), I32), (ints(9), F32), (bools(9), I64), (ints(9), bool)):
        yield Case("CAST", [operand], outputs=[target])
    yield Case("DEQUANTIZE", [Weight(floats(9, 9).astype(np.float16))], outputs=[F32])


def layers():
    image = floats(2, 9, 8, 4)
    for padding, stride, gap in itertools.product(("SAME", "VALID"), (1, 2), (1, 2)):
        window = {"padding": padding, "stride_h": stride, "stride_w": 3 - stride}
        gaps = {"dilation_h_factor": gap, "dilation_w_factor": 3 - gap}
        activation = {"fused_activation_function": "RELU" if gap > 1 else "NONE"}
        options = Options("Conv2D", **window, **gaps, **activation)
        yield Case("CONV_2D", [image, weights(5, 3, 2, 4), weights(5)], options)
        options = Options("DepthwiseConv2D", depth_multiplier=gap, **window, **gaps, **activation)
        yield Case(
            "DEPTHWISE_CONV_2D", [image, weights(1, 3, 2, 4 * gap), weights(4 * gap)], options
        )
        options = Options("Conv3D", stride_d=2, **window, **gaps, **activation)
        yield Case("CONV_3D", [floats(1, 4, 6, 7, 2), weights(2, 3, 2, 2, 3), weights(3)], options)
        options = Options("Pool2D", filter_height=gap + 1, filter_width=4, **window, **activation)
        for name in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"):
            yield Case(name, [image], options)
    plain = {"stride_h": 1, "stride_w": 1}
    yield Case("CONV_2D", [image, weights(6, 3, 3, 2), weights(6)], Options("Conv2D", **plain))
    yield Case("CONV_2D", [image, floats(3, 1, 1, 4), floats(3)], Options("Conv2D", **plain))

    for shape, keep in itertools.product([(6,), (2, 6), (2, 3, 6)], (False, True)):
        options = Options("FullyConnected", keep_num_dims=keep, fused_activation_function="RELU")
        yield Case("FULLY_CONNECTED", [floats(*shape), weights(5, 6), weights(5)], options)
    yield Case("FULLY_CONNECTED", [floats(2, 2, 3), weights(5, 6), None], Options("FullyConnected"))
    for left, right in itertools.product((False, True), repeat=2):
        a, b = (
            floats(2, 1, *((4, 3) if left else (3, 4))),
            floats(3, *((5, 4) if right else (4, 5))),
        )
        yield Case("BATCH_MATMUL", [a, b], Options("BatchMatMul", adj_x=left, adj_y=right))

    resizes = {
        "RESIZE_BILINEAR": "ResizeBilinear",
        "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    }
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    for name, mode, size in itertools.product(resizes, modes, [(17, 20), (6, 3), (1, 8)]):
        yield Case(name, [image, listed(size)], Options(resizes[name], **mode))


def reductions():
    for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        for axes, keep in (([1, 2], True), ([-1, 0, 3], False), (1, False)):
            yield Case(name, [floats(2, 3, 2, 4), listed(axes)], Options("Reducer", keep_dims=keep))
        yield Case(name, [ints(4, 3), listed([1])], Options("Reducer"))
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        yield Case(name, [bools(16, 2), listed([1])], Options("Reducer"))
    for name, table in (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin")):
        options = Options(table, output_type=tflite.TensorType.INT32)
        yield Case(name, [ints(3, 40), listed(-1)], options, [I32])
        yield Case(name, [bools(9, 4), listed(1)], options, [I32])
        options = Options(table, output_type=tflite.TensorType.INT64)
        yield Case(name, [floats(3, 4, 5), listed([1])], options, [I64])
    yield Case("SOFTMAX", [floats(2, 3, 5)], Options("Softmax", beta=0.7))
    yield Case("LOG_SOFTMAX", [floats(2, 3, 5)])
    yield Case("L2_NORMALIZATION", [floats(3, 4) * F32([[1], [1e-8], [0]])], Options("L2Norm"))


def slices():
    x = floats(4, 5, 6)
    yield Case("SLICE", [x, listed([1, 0, 2]), listed([2, -1, -1])])
    for start, end, strides, masks in [
        ([1, 0, -4], [3, 99, -1], [1, 2, 1], {}),
        ([3, -1, 99], [0, -99, 1], [-1, -2, -3], {}),
        ([2, 2, 2], [3, 3, 3], [1, -1, -1], {"begin_mask": 0b011, "end_mask": 0b101}),
        ([1, -1, 0], [2, 0, 4], [1, 1, 1], {"shrink_axis_mask": 0b011}),
        ([1], [3], [1], {}),
        ([3, 0, 0], [1, 5, 6], [1, 1, 1], {}),
        ([0, 2], [0, 4], [1, 1], {"ellipsis_mask": 0b01}),
        ([0, 1, 0], [0, 3, 0], [1, 1, 1], {"new_axis_mask": 0b101}),
        (
            [0, 0, 1],
            [0, 0, 2],
            [1] * 3,
            {"ellipsis_mask": 1, "new_axis_mask": 2, "shrink_axis_mask": 4},
        ),
        ([1, -3, 4], [2, 2, -3], [1, 1, -1], {"offset": True}),
    ]:
        operands = [x, listed(start), listed(end), listed(strides)]
        yield Case("STRIDED_SLICE", operands, Options("StridedSlice", **masks))
    yield Case("REVERSE_V2", [x, listed([-2])])
    yield Case("SPLIT", [listed(-1), x], Options("Split", num_splits=3), [F32] * 3)
    options = Options("SplitV", num_splits=3)
    yield Case("SPLIT_V", [x, listed([1, -1, 2]), listed(2)], options, [F32] * 3)
    yield Case("UNPACK", [x], Options("Unpack", num=5, axis=-2), [F32] * 5)
    yield Case("GATHER", [x, np.array([[4, 0], [1, 1]], I32)], Options("Gather", axis=-2))
    yield Case("GATHER", [x, listed(2)], Options("Gather"))
    yield Case("GATHER_ND", [floats(3, 4, 2), np.array([[[2, 0]], [[1, 3]]], I32)])
    yield Case("GATHER_ND", [ints(3, 4), listed([2, 1])])
    yield Case("EMBEDDING_LOOKUP", [np.array([3, 0, 3], I32), weights(4, 5)], outputs=[F32])


def shapes():
    x = floats(2, 3, 4)
    yield Case("RESHAPE", [x, listed([-1, 2, 2])])
    yield Case("RESHAPE", [x], Options("Reshape", new_shape=[6, -1]))
    yield Case("RESHAPE", [floats(1, 1)], Options("Reshape", new_shape=[0]))
    yield Case("RESHAPE", [floats(1, 1), listed([])])
    for axes in ([], [-2], [0, 2]):
        yield Case("SQUEEZE", [floats(1, 3, 1, 2)], Options("Squeeze", squeeze_dims=axes))
    yield Case("EXPAND_DIMS", [x, listed(-1)])
    yield Case("TRANSPOSE", [x, listed([-1, 0, 1])])
    yield Case("TILE", [x, listed([2, 1, 3])])
    yield Case("BROADCAST_TO", [floats(3, 1), listed([2, 3, 4])], version=2)
    yield Case("PACK", [x, floats(2, 3, 4)], Options("Pack", values_count=2, axis=-2))
    yield Case("CONCATENATION", [x, weights(2, 1, 4), x], Options("Concatenation", axis=-2))
    padding = listed([[0, 1], [2, 0], [1, 3]])
    yield Case("PAD", [x, padding])
    yield Case("PADV2", [x, padding, stored(1.5)])
    for mode in ("REFLECT", "SYMMETRIC"):
        yield Case("MIRROR_PAD", [x, padding], Options("MirrorPad", mode=mode))
    yield Case("DEPTH_TO_SPACE", [floats(2, 2, 3, 12)], Options("DepthToSpace", block_size=2))
    yield Case("SPACE_TO_DEPTH", [floats(2, 4, 6, 3)], Options("SpaceToDepth", block_size=2))
    blocks, margins = listed([2, 3]), listed([[1, 0], [0, 2]])
    yield Case("SPACE_TO_BATCH_ND", [floats(2, 5, 4, 3), blocks, margins])
    yield Case("BATCH_TO_SPACE_ND", [floats(12, 3, 2, 3), blocks, margins])
    yield Case("SPACE_TO_BATCH_ND", [floats(2, 5, 3), listed([2]), listed([[0, 1]])])
    yield Case("BATCH_TO_SPACE_ND", [floats(4, 3, 3), listed([2]), listed([[0, 1]])])

    yield Case("SHAPE", [x], Options("Shape", out_type=tflite.TensorType.INT32), [I32])
    yield Case("SHAPE", [x], Options("Shape", out_type=tflite.TensorType.INT64), [I64])
    yield Case("RANK", [x], outputs=[I32])
    yield Case("ZEROS_LIKE", [x])
    yield Case("FILL", [listed([2, 3]), floats()], outputs=[F32])
    yield Case("RANGE", [listed(9), listed(-3), listed(-4)])
    yield Case("RANGE", [stored(0), stored(0.3), stored(0.1)])


CASES = [*elementwise(), *layers(), *reductions(), *slices(), *shapes()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}({case.options or ''})")
def test_agrees_with_litert(case):
    data, arrays = case.write()
    assert_same(run_sartor(data, arrays), run_litert(data, arrays))


# Control flow, shapes that depend on data and randomness have their tests in tests/runtime.
WITH_OWN_TESTS = {"DENSIFY", "LOCAL_RESPONSE_NORMALIZATION"}  # in test_storage and test_layers
AT_RUN_TIME = {"IF", "STABLEHLO_COMPOSITE", "UNIQUE", "WHILE"}
RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}
SELECTING = {"NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "WHERE"}


def test_every_operator_has_a_case():
    assert {
        case.name for case in CASES
    } | AT_RUN_TIME | RANDOM | SELECTING | INDEXING | WITH_OWN_TESTS | TFLITE_NAMES == {
        name
        for name in operator
        if not name.startswith((QUANTIZED, BLOCKWISE, COMPLEX, "CAST to", "custom"))
    }
