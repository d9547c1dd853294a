"""Each ONNX operator, held against ONNX Runtime, or ONNX's own reference where that lacks it."""

import itertools
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, defs, helper, numpy_helper

from sartor.frontends.onnx.converters import CONVERTERS
from sartor.frontends.onnx.registry import operator
from tests.frontends.harness import (
    Weight,
    assert_same,
    bools,
    floats,
    ints,
    positive,
    run_reference,
    run_sartor,
    stored,
    weights,
)
from tests.frontends.onnx import composed_cases, ml_cases, quantized_cases
from tests.frontends.onnx.test_sequences import SEQUENCE_NAMES
from tests.frontends.onnx.writer import Case
from tests.frontends.test_heavy_layers import ONNX_NAMES

listed = partial(stored, dtype=np.int64)


def elementwise():
    for name in ("Ceil", "Erf", "Exp", "Floor", "Identity", "Relu", "Sigmoid", "Tanh"):
        yield Case(name, floats(3, 7))
    for name in ("Celu", "Elu", "LeakyRelu", "Selu", "HardSigmoid", "ThresholdedRelu"):
        yield Case(name, floats(3, 7))
        yield Case(name, floats(3, 7), alpha=0.4)
    for name in ("Gelu", "HardSwish", "Mish", "Shrink", "Softplus", "Softsign"):
        yield Case(name, floats(3, 7))
    for name in ("Abs", "Neg", "Sign"):
        yield Case(name, floats(6))
        yield Case(name, ints(6))
    for name in ("Log", "Reciprocal", "Sqrt"):
        yield Case(name, positive(2, 3))
    yield Case("Gelu", floats(20), approximate="tanh")
    yield Case("Shrink", floats(20), bias=0.5, lambd=2.0)
    yield Case("Swish", floats(20), alpha=1.7, opset=24, peer=run_reference)
    yield Case("Round", np.array([-2.5, -1.5, -0.4, 0.5, 1.5, 2.6], np.float32))
    yield Case("PRelu", floats(2, 3, 4, 5), weights(3, 1, 1))
    special = np.array([-np.inf, -1, np.nan, 0, np.inf], np.float32)
    yield Case("IsNaN", special)
    for negative, positives in itertools.product((0, 1), repeat=2):
        yield Case("IsInf", special, detect_negative=negative, detect_positive=positives)
    yield Case("Clip", floats(20), min=-1.0, opset=10)
    yield Case("Clip", floats(20), stored(-1), stored(2))
    yield Case("Clip", floats(20), stored(2), stored(-1))
    yield Case("Clip", ints(20), None, stored(2, np.int32))
    yield Case("Clip", floats(20), np.array(-1, np.float32), stored(2))
    yield Case("Dropout", floats(4), ratio=0.3, opset=10)
    yield Case("Dropout", floats(4), stored(0.3), stored(False, bool), outputs=2)

    for make in (floats, ints):
        for name in ("Add", "Sub", "Mul", "Div"):
            yield Case(name, make(3, 1, 4), make(5, 1))
        for name in ("Max", "Min"):
            yield Case(name, make(3, 4), make(4), make())
        yield Case("Mod", make(6, 4), make(4), fmod=1)
    yield Case("Mod", ints(6, 4), ints(4))
    for name in ("Sum", "Mean"):
        yield Case(name, floats(3, 4), floats(4), floats(3, 1))
        yield Case(name, floats(3))
    for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        yield Case(name, ints(20, 1), ints(20))
    for name in ("And", "Or", "Xor"):
        yield Case(name, bools(4, 8), bools(8))
        yield Case(f"Bitwise{name}", ints(4, 8), ints(8))
    yield Case("Not", bools(8))
    yield Case("BitwiseNot", ints(8))
    yield Case("Pow", positive(3, 4), floats(4))
    yield Case("Pow", floats(5), listed(3))
    yield Case("Pow", np.abs(ints(9)), stored(1.5))
    yield Case("Where", bools(4, 1), floats(4, 3), floats())
    for operand, target in [(floats(9), "INT64"), (floats(9), "FLOAT16"), (ints(9), "BOOL")]:
        yield Case("Cast", operand, to=getattr(TensorProto, target))
    yield Case("CastLike", ints(9), floats(2))


def layers():
    image = floats(2, 4, 9, 8)
    for window in [
        {},
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        {"pads": [1, 1, 0, 1], "dilations": [2, 3]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 1]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
        {"auto_pad": "VALID", "strides": [2, 3]},
    ]:
        yield Case("Conv", image, weights(5, 4, 3, 2), weights(5), **window)
        for name in ("MaxPool", "AveragePool", "LpPool"):
            yield Case(name, image, kernel_shape=[3, 2], **window)
        yield Case("AveragePool", image, kernel_shape=[3, 2], count_include_pad=1, **window)
    ceiling = {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1}
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield Case(name, image, **ceiling)
        yield Case(name, floats(1, 2, 7), kernel_shape=[3], strides=[2])
        yield Case(name, floats(1, 2, 4, 5, 3), kernel_shape=[2, 3, 2])
    yield Case("AveragePool", image, count_include_pad=1, **ceiling)
    yield Case("LpPool", image, kernel_shape=[2, 2], p=3)
    yield Case("MaxPool", ints(1, 2, 5, 5, dtype=np.int8), kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield Case(name, image)
    yield Case("Conv", image, weights(6, 2, 3, 3), group=2, kernel_shape=[3, 3])
    yield Case("Conv", image, weights(8, 1, 3, 3), weights(8), group=4)
    yield Case("Conv", floats(2, 3, 10), floats(4, 3, 3), floats(4), pads=[2, 0], strides=[2])
    yield Case("Conv", floats(1, 2, 4, 5, 6), weights(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1])

    for shape in [(), (5,), (1, 5), (3, 1), (3, 5)]:
        yield Case("Gemm", floats(3, 4), weights(4, 5), weights(*shape), alpha=0.5, beta=2.0)
    yield Case("Gemm", floats(4, 3), floats(5, 4), transA=1, transB=1, alpha=3.0)
    for shape in [(4,), (2, 3, 4)]:
        yield Case("Gemm", floats(*shape), weights(4, 5), weights(5), opset=29, peer=run_reference)
    for a, b in itertools.product([(4,), (3, 4), (2, 1, 3, 4)], [(4,), (4, 5), (3, 4, 5)]):
        yield Case("MatMul", floats(*a), floats(*b))

    def statistics(*shape):
        return weights(*shape), weights(*shape), weights(*shape), Weight(positive(*shape))

    yield Case("BatchNormalization", image, *statistics(4), epsilon=0.1, momentum=0.5)
    yield Case("BatchNormalization", floats(3, 4), *statistics(4))
    yield Case("BatchNormalization", image, *statistics(4, 9, 8), spatial=0, opset=7)


def reductions():
    x = positive(2, 3, 4)
    for kind in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    ):
        name = f"Reduce{kind}"
        yield Case(name, x if kind == "LogSum" else floats(2, 3, 4), axes=[-1, 0], opset=11)
        yield Case(name, x, listed([1]), keepdims=0)
        yield Case(name, x, keepdims=0)
        yield Case(name, x, listed([]), noop_with_empty_axes=1)
    yield Case("ReduceLogSumExp", 100 * x, listed([1]))
    yield Case("ReduceLogSumExp", np.zeros(70000, np.float16), peer=run_reference)
    yield Case("ReduceMean", ints(4, 3), listed([1]))
    for name in ("ArgMax", "ArgMin"):
        yield Case(name, x)
        yield Case(name, ints(3, 40), axis=-1, keepdims=0, select_last_index=1)
    for name, opset in itertools.product(("Softmax", "LogSoftmax"), (11, 13)):
        yield Case(name, x, opset=opset)
        yield Case(name, floats(2, 3, 1, 1), axis=1, opset=opset)
        for axis in (0, -2, 2):
            yield Case(name, x, axis=axis, opset=opset)
    yield Case("LogSoftmax", np.array([0.0, -40.0]), peer=run_reference)


def resizes():
    image = floats(1, 2, 5, 10)
    coordinates = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric")
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    for mode in [{"mode": "linear"}, *({"nearest_mode": each} for each in roundings)]:
        for kind in (*coordinates, "align_corners"):
            options = {**mode, "coordinate_transformation_mode": kind}
            scales = [1, 1, 2, 0.5] if kind == "align_corners" else [1, 1, 1.5, 0.7]
            yield Case("Resize", image, None, stored(scales), **options)
            yield Case("Resize", image, None, None, listed([1, 2, 8, 4]), **options)
    yield Case("Resize", image, stored([]), stored([]), listed([1, 2, 1, 20]), opset=11)
    yield Case("Resize", image, None, stored([2, 3]), axes=[3, 2], mode="linear")
    for policy in ("not_larger", "not_smaller"):
        options = {"axes": [2, 3], "keep_aspect_ratio_policy": policy}
        yield Case("Resize", image, None, None, listed([7, 9]), **options)
    for mode in ("nearest", "linear"):
        yield Case("Resize", image, stored([1, 1, 1.5, 0.6]), mode=mode, opset=10)
        yield Case("Upsample", image, stored([1, 1, 2, 1.5]), mode=mode, opset=9)
        yield Case("Upsample", image, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)


def shapes():
    x = floats(2, 3, 4)
    yield Case("Reshape", x, listed([0, -1, 2]))
    yield Case("Reshape", floats(0, 3), listed([3, 0]), allowzero=1)
    for axis in (0, -1, 3):
        yield Case("Flatten", x, axis=axis)
    yield Case("Squeeze", floats(1, 3, 1))
    yield Case("Squeeze", floats(1, 3, 1), listed([-1]))
    yield Case("Squeeze", floats(1, 3, 1), axes=[0], opset=11)
    yield Case("Unsqueeze", x, listed([-1, 1]))
    yield Case("Unsqueeze", x, axes=[3, 0], opset=11)
    yield Case("Transpose", x)
    yield Case("Transpose", x, perm=[1, 2, 0])
    yield Case("Expand", floats(3, 1), listed([2, 1, 4]))
    yield Case("Tile", x, listed([2, 1, 3]))
    yield Case("Slice", x, starts=[1, -2], ends=[9, -1], axes=[2, 1], opset=9)
    yield Case("Slice", x, listed([1, 2]), listed([2**63 - 1, 1]))
    yield Case(
        "Slice", x, listed([-1, 9]), listed([-(2**63), 0]), listed([-1, 1]), listed([-2, -1])
    )
    yield Case("Slice", x, listed([-9]), listed([-9]), listed([2]), listed([-1]))
    yield Case("Slice", x, listed([1]), listed([3]), None, listed([2**62]))
    yield Case("Split", x, axis=-1, outputs=2, opset=13)
    yield Case("Split", x, axis=1, split=[1, 2], outputs=2, opset=11)
    yield Case("Split", x, listed([3, 0, 1]), axis=2, outputs=3)
    yield Case("Split", floats(7), num_outputs=3, outputs=3)
    yield Case("Concat", x, weights(2, 1, 4), floats(2, 0, 4), axis=-2)
    yield Case("Gather", x, np.array([[-1, 0], [2, 2]]), axis=1)
    yield Case("Gather", x, listed(1))
    yield Case("Pad", x, pads=[0, 1, 2, 1, 0, 1], value=1.5, opset=10)
    yield Case("Pad", ints(3, 4), listed([1, 2]), stored(7, np.int32), listed([-1]))
    yield Case("Pad", floats(3), listed([-4, 2]), stored(5), peer=run_reference)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Case("Pad", x, listed([0, 1, 2, 1, 0, 1]), mode=mode)
        yield Case("Pad", x, listed([0, 0, -1, 0, 1, 2]), mode=mode)
    for mode in ("DCR", "CRD"):
        yield Case("DepthToSpace", floats(2, 12, 2, 3), blocksize=2, mode=mode)
    yield Case("SpaceToDepth", floats(2, 3, 4, 6), blocksize=2)
    yield Case(
        "SpaceToDepth", floats(2, 3, 4, 6), blocksize=2, mode="CRD", opset=28, peer=run_reference
    )


def constants():
    yield Case("Constant", value=numpy_helper.from_array(floats(9, 9)))
    yield Case("Constant", value=helper.make_tensor("", TensorProto.FLOAT16, [2], [1.5, -2]))
    yield Case("Constant", value_float=1.5)
    yield Case("Constant", value_floats=[1.5, 2.0])
    yield Case("Constant", value_int=-3)
    yield Case("Constant", value_ints=[1, 2**40])
    yield Case("ConstantOfShape", listed([2, 3]))
    yield Case("ConstantOfShape", listed([]), value=numpy_helper.from_array(ints(1)))
    yield Case("Shape", floats(2, 3, 4))
    yield Case("Shape", floats(2, 3, 4), start=-2, end=9)
    yield Case("Size", floats(2, 3, 4))
    yield Case("Size", floats())
    yield Case("Range", listed(9), listed(-3), listed(-4))
    yield Case("Range", listed(3), listed(1), listed(1))
    yield Case("Range", stored(1), stored(2.2), stored(0.25))


CASES = [*elementwise(), *layers(), *reductions(), *resizes(), *shapes(), *constants()]
CASES += quantized_cases.CASES + composed_cases.CASES + ml_cases.CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_its_peer(case):
    if case.opset > defs.onnx_opset_version():
        pytest.skip("the installed onnx is older than this opset")
    data, arrays = case.write()
    assert_same(run_sartor(data, arrays), case.peer(data, arrays))


# fmt: off
TESTED_ELSEWHERE = {
    # By the tests of the runtime.
    "Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique", "RandomNormal",
    "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli",
    # By the tests of sequences, which need several nodes.
    *SEQUENCE_NAMES,
    # By ONNX's node tests. They run through their bodies, so each release of ONNX may add some.
    *(set(CONVERTERS) - set(operator)),
}
# fmt: on


def test_every_operator_has_a_case():
    assert {case.name for case in CASES} | ONNX_NAMES | TESTED_ELSEWHERE == set(CONVERTERS)
