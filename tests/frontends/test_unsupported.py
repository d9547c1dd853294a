"""What Sartor lacks is refused, all at once, and only where the outputs need it."""

import numpy as np
import pytest
import tflite
from onnx import TensorProto, helper

import sartor
from sartor import Quantization, UnsupportedError
from sartor.frontends import parse
from tests.frontends.harness import assert_same, floats, positive, run_sartor
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer

node = helper.make_node


def refusals(data):
    with pytest.raises(UnsupportedError) as caught:
        sartor.load(data, backends=["reference"])
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_onnx_lists_operators_attributes_and_types_at_once():
    nodes = [
        node("Reshape", ["x", "shape"], ["a"]),
        node("Invented", ["a"], ["b"], name="first"),
        node("Invented", ["b"], ["c"]),
        node("Relu", ["c"], ["d"], domain="elsewhere"),
        node("Relu", ["d"], ["e"], slope=2),
        node("Gelu", ["e"], ["f"], approximate="guess"),
        node("Cast", ["f"], ["g"], to=TensorProto.STRING),
        node("Equal", ["g", "words"], ["y"]),
    ]
    inputs = {"x": (2, 2), "shape": np.array([4])}
    model = onnx_model(nodes, inputs, weights={"words": np.array(["a"], object)})
    assert refusals(model.SerializeToString()) == [
        "Invented (at 'first' and 1 more)",
        "elsewhere.Relu (at 'd')",
        "Relu with attribute 'slope' (at 'e')",
        "Gelu with approximate='guess' (at 'f')",
        "Cast with to='string' (at 'g')",
        "Equal with string tensors (at 'y')",
    ]


def test_tflite_lists_operators_options_and_types_at_once():
    writer = Writer()
    x = writer.input("x", (2, 2))
    (x,) = writer.operator("SKIP_GRAM", [x], [np.float32])
    (x,) = writer.operator("Invented", [x], [np.float32])
    options = Options("Add", fused_activation_function="SIGN_BIT")
    (x,) = writer.operator("ADD", [x, x], [np.float32], options)
    (x,) = writer.operator("CAST", [x], ["STRING"])
    assert refusals(writer.finish([x])) == [
        "SKIP_GRAM (at 't1')",
        "custom operator 'Invented' (at 't2')",
        "ADD with fused_activation_function='SIGN_BIT' (at 't3')",
        "CAST with string tensors (at 't4')",
    ]


def test_a_tflite_option_newer_than_the_schema(monkeypatch):
    writer = Writer()
    options = Options("Softmax", beta=1.0, newer=7)
    outputs = writer.operator("SOFTMAX", [writer.input("x", (2,))], [np.float32], options)
    with monkeypatch.context() as patch:
        patch.setattr(tflite, "SoftmaxOptionsStart", lambda builder: builder.StartObject(2))
        add = lambda builder, value: builder.PrependInt32Slot(1, value, 0)  # noqa: E731
        patch.setattr(tflite, "SoftmaxOptionsAddNewer", add, raising=False)
        data = writer.finish(outputs)
    assert refusals(data) == ["SOFTMAX with attribute 'field 1' (at 't1')"]


def test_an_operator_without_a_quantized_form_is_refused():
    by_tensor, by_axis = Quantization((0.5,), (3,)), Quantization((0.25, 2.0), (0, 0), axis=1)
    writer = Writer()
    x = writer.input("x", (1, 2), np.int8, quantization=by_tensor)
    y = writer.tensor(np.int8, (1, 2), "y", quantization=by_axis)
    data = writer.finish(writer.operator("CEIL", [x], [y]))
    model = parse(data)
    assert (model.inputs[0].quantization, model.outputs[0].quantization) == (by_tensor, by_axis)
    assert "quantized CEIL (at 'y')" in refusals(data)


def test_only_what_the_outputs_need_counts():
    nodes = [node("Neg", ["x"], ["inner"]), node("Invented", ["inner"], ["y"])]
    data, x = onnx_model(nodes, {"x": (3,)}).SerializeToString(), floats(3)
    assert_same(run_sartor(data, [x], outputs=["inner"]), [-x])


def test_operators_are_named_although_no_trial_shape_fits():
    nodes = [node("Reshape", ["x", "shape"], ["a"]), node("Invented", ["a"], ["y"])]
    model = onnx_model(nodes, {"x": ("n",)}, weights={"shape": np.array([13, 13])})
    assert refusals(model.SerializeToString()) == ["Invented (at 'y')"]


@pytest.mark.parametrize(
    ("cause", "only"),
    [
        ("2 outputs", node("AveragePool", ["x"], ["a", "y"], kernel_shape=[2])),
        ("training mode", node("BatchNormalization", ["x", *["one"] * 4], ["y", "mean"])),
        (
            "overhanging",
            node(
                "AveragePool",
                ["x"],
                ["y"],
                kernel_shape=[2],
                strides=[2],
                dilations=[2],
                ceil_mode=1,
                count_include_pad=1,
            ),
        ),
    ],
)
def test_onnx_uses_that_are_refused(cause, only):
    weights = {"one": positive(1)}
    model = onnx_model([only], {"x": (1, 1, 4)}, weights=weights)
    (refusal,) = refusals(model.SerializeToString())
    assert cause in refusal


@pytest.mark.parametrize("opset", [6, 999])
def test_an_opset_that_is_too_old_or_too_new(opset):
    model = onnx_model([node("Neg", ["x"], ["y"])], {"x": (3,)}, opset=opset)
    with pytest.raises(UnsupportedError, match=f"opset {opset};"):
        parse(model.SerializeToString())


def test_an_input_without_a_rank_needs_its_shape_given():
    data = onnx_model([node("Neg", ["x"], ["y"])], {"x": None}).SerializeToString()
    assert refusals(data) == ["an input of unknown rank, unless `shapes=` gives it (at 'x')"]
    x = floats(2, 3)
    assert_same(run_sartor(data, [x], shapes={"x": (2, 3)}), [-x])
    assert sartor.load(data, shapes={"x": ()}).run(2.0)["y"] == -2
