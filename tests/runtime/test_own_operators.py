"""Operators that users give as Python functions."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from onnx import helper, numpy_helper

import sartor
from sartor import InputError, Operator, Quantization, UnsupportedError
from tests.frontends.harness import assert_same, floats
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Writer
from tests.runtime.probes import one_node

node = helper.make_node
F32 = np.float32


def onnx_file():
    offset = numpy_helper.from_array(np.array(1, F32))
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Stack", ["a", "", "x"], ["b", "size"], domain="my", times=2, offset=offset),
        node("Relu", ["b"], ["y"]),
    ]
    return onnx_model(nodes, {"x": ("n",)}, ["y", "size"]).SerializeToString()


def stack(a, nothing, x, *, times, offset):
    assert nothing is None
    x += offset
    return np.tile(np.concatenate([a, x]), times), len(x)


def stack_outputs(a, nothing, x, *, times, offset):
    return [((2 * times * a.shape[0],), a.dtype), ((), np.int32)]


def test_an_onnx_operator_with_attributes_and_open_sizes(backend_name):
    operators = {"my.Stack": Operator(stack, stack_outputs)}
    model = sartor.load(onnx_file(), backends=[backend_name, "reference"], operators=operators)
    assert [info.shape for info in model.outputs] == [(None,), ()]
    for x in (floats(3), floats(5)):
        expected = np.maximum(np.tile(np.concatenate([-x, x + 1]), 2), 0)
        assert_same(model.run(x).values(), [expected, np.int32(len(x))])
    assert ("my.Stack", "reference") in {(each.op, each.backend) for each in model.placement}
    with pytest.raises(UnsupportedError, match=r"my\.Stack"):
        sartor.load(onnx_file())


def tflite_file():
    writer, scaled = Writer(), Quantization((0.5,), (1,))
    x = writer.input("x", (3,), np.int8, quantization=scaled)
    y = writer.tensor(np.int8, (3,), "y", quantization=scaled)
    return writer.finish(writer.operator("Roll", [x], [y], {"by": 1}))


def test_a_tflite_operator_with_options_and_declared_outputs():
    def roll(x, options):
        return np.roll(x, flexbuffers.Loads(options)["by"])

    model = sartor.load(tflite_file(), operators={"Roll": Operator(roll, [((3,), np.int8)])})
    assert model.outputs[0].quantization == model.inputs[0].quantization
    assert model.run([[1, 2, 3]])["y"].tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        (np.roll, "must be a dict of sartor.Operator"),
        (Operator(np.roll, [(3, np.int8)]), "must list a shape and a numeric type"),
        (Operator(np.roll, [((3,), str)]), "must list a shape and a numeric type"),
        (Operator(lambda x, options: x[:2], [((3,), np.int8)]), r"gave int8\[2\], not int8\[3\]"),
        (Operator(lambda x, options: x / 2, [((3,), np.int8)]), r"gave float64\[3\]"),
        (Operator(lambda x, options: x * np.int64(50), [((3,), np.int8)]), "150 does not fit int8"),
        (
            Operator(lambda x, options: x * 4e4, [((3,), np.float16)]),
            "80000.0 does not fit float16",
        ),
    ],
)
def test_misuse_is_named(operator, cause):
    with pytest.raises(InputError, match=cause):
        sartor.load(tflite_file(), operators={"Roll": operator}).run([[1, 2, 3]])


@pytest.mark.parametrize(
    "length, builds",
    [
        (lambda n: 2 * n + 1, 1),
        (lambda n: n.bit_length(), 4),
        (lambda n: n if isinstance(n, int) else 1, 4),
        (lambda n: {2: 7}.get(n, 3), 2),
    ],
)
def test_the_rule_for_the_outputs_may_take_open_sizes_for_ints(length, builds):
    mine = sartor.Operator(
        lambda x: np.ones(length(len(x)), x.dtype), lambda x: [((length(*x.shape),), x.dtype)]
    )
    model = sartor.load(one_node("Mine", ("n",)), operators={"Mine": mine})
    for size in (5, 2, 0, 9, 2):
        assert model.run(np.zeros(size, np.float32))["y"].shape == (length(size),)
    assert model._engine.variants.builds == builds
