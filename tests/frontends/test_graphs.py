"""What the importers make of whole files: names, order, open sizes and shared weights."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import sartor
from sartor.frontends import parse
from sartor.ir import Constant, SymDim
from sartor.ir.symbolic import value_of
from tests.frontends.harness import assert_same, floats, run_litert, run_onnxruntime, run_sartor
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer
from tests.graphs import open_dimension

node = helper.make_node


def open_onnx():
    nodes = [
        node("Conv", ["x", "w"], ["a"], name="stem", auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Resize", ["a", "", "scales"], ["b"]),
        node("Slice", ["b", "one", "far", "two"], ["c"]),
        node("Shape", ["c"], ["shape"]),
        node("Gather", ["shape", "zero"], ["batch"]),
        node("Concat", ["batch", "rest"], ["target"], axis=0),
        node("Reshape", ["c", "target"], ["y"]),
    ]
    lists = {"zero": [0], "one": [1], "two": [2], "far": [2**63 - 1], "rest": [8, -1]}
    weights = {name: np.array(values) for name, values in lists.items()}
    weights |= {"w": floats(8, 3, 3, 3), "scales": np.array([1, 1, 2, 2], np.float32)}
    return onnx_model(nodes, {"x": ("n", 3, "h", 6)}, weights=weights).SerializeToString()


def open_tflite():
    writer = Writer()
    x = writer.input("x", (1, 5, 12), signature=(-1, 5, 12))
    (a,) = writer.operator("FULLY_CONNECTED", [x, writer.constant(floats(9, 12))], [np.float32])
    (shape,) = writer.operator("SHAPE", [x], [np.int32], Options("Shape", out_type=2))
    zero, one, rest = (writer.constant(np.array([each], np.int32)) for each in (0, 1, -1))
    options = Options("StridedSlice")
    (batch,) = writer.operator("STRIDED_SLICE", [shape, zero, one, one], [np.int32], options)
    (target,) = writer.operator(
        "CONCATENATION", [batch, rest], [np.int32], Options("Concatenation")
    )
    y = writer.tensor(np.float32, (7, 7, 7), "y")
    return writer.finish(writer.operator("RESHAPE", [a, target], [y]))


def test_open_sizes_stay_open_through_onnx():
    batch, height = open_dimension(2, 0), open_dimension(10, 1)
    graph = parse(open_onnx()).build([(batch, 3, height, 6)], ["y"])
    shape = graph.outputs["y"].shape
    assert shape == (2, 8, 54)
    assert shape[0] is batch
    assert [value_of(shape[2], {height: each}) for each in (2, 34)] == [6, 33 * 6]


def test_open_sizes_stay_open_through_tflite():
    model = parse(open_tflite())
    assert (model.inputs[0].shape, model.default_shapes()) == ((None, 5, 12), [(1, 5, 12)])
    shape = model.build([(open_dimension(1, 0), 5, 12)], ["y"]).outputs["y"].shape
    assert (shape, [type(size) for size in shape]) == ((1, 45), [SymDim, int])


@pytest.mark.parametrize(
    ("write", "peer", "shapes"),
    [
        (open_onnx, run_onnxruntime, [(1, 3, 4, 6), (3, 3, 9, 6)]),
        (open_tflite, run_litert, [(1, 5, 12), (4, 5, 12)]),
    ],
)
def test_an_open_model_runs_at_each_size(write, peer, shapes):
    data = write()
    model = sartor.load(data, backends=["reference"])
    for arrays in ([floats(*shape)] for shape in shapes):
        assert_same(model.run(arrays).values(), peer(data, arrays))


@pytest.mark.parametrize(("write", "shape"), [(open_onnx, (1, 3, 8, 6)), (open_tflite, (1, 5, 12))])
def test_builds_share_their_weights_and_never_read_them(monkeypatch, write, shape):
    model, read, sizes = parse(write()), Constant.array, []
    monkeypatch.setattr(Constant, "array", lambda self: sizes.append(read(self).size) or read(self))

    def constants():
        layers = model.build([shape], ["y"]).layers()
        return [each.constant for layer in layers for each in layer.inputs if each.constant]

    assert constants() == constants() != []
    assert max(sizes) <= 4


def test_tflite_weights_are_views_of_the_file():
    writer = Writer()
    data = writer.finish([writer.constant(floats(10, 10), name="w")])
    weights = parse(data).build([], ["w"]).outputs["w"].constant.array()
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))


def test_layers_have_the_name_of_their_node_or_its_output():
    layers = parse(open_onnx()).build([(1, 3, 8, 6)], ["y"]).layers()
    assert [(layer.op.name, layer.name) for layer in layers] == [
        ("Transpose", "stem"),
        ("Conv", "stem"),
        ("Transpose", "stem"),
        ("Resize", "b"),
        ("Slice", "c"),
        ("Reshape", "y"),
    ]


def test_tflite_tensors_with_one_name_stay_apart():
    writer = Writer()
    inputs = [writer.input(name, (2,)) for name in ("x", "x", "")]
    (inner,) = writer.operator("SUB", inputs[:2], [writer.tensor(np.float32, name="y")])
    outputs = writer.operator("MUL", [inner, inputs[2]], [writer.tensor(np.float32, name="y")])
    model = sartor.load(writer.finish(outputs), backends=["reference"])
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["x", "x#1", "#2", "y"]
    a, b, c = floats(3, 2)
    assert_same(model.run([a, b, c]).values(), [(a - b) * c])


def test_onnx_inputs_are_those_without_an_initializer():
    inputs = {"w": (2,), "x": ("n", None, -1, 2)}
    model = onnx_model([node("Add", ["x", "w"], ["y"])], inputs, weights={"w": floats(2)})
    (only,) = parse(model.SerializeToString()).inputs
    assert (only.name, only.shape) == ("x", ("n", None, None, 2))


def test_nodes_may_come_in_any_order_and_declared_shapes_be_wrong():
    model = onnx_model([node("Neg", ["a"], ["y"]), node("Abs", ["x"], ["a"])], {"x": (3,)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, (9, 9)))
    x = floats(3)
    assert_same(run_sartor(model.SerializeToString(), [x]), [-np.abs(x)])


def test_an_unknown_output_gets_the_closest_names():
    with pytest.raises(sartor.InputError, match="no tensor 'targit'; the closest are 'target'"):
        parse(open_onnx()).build([(1, 3, 8, 6)], ["targit"])


@pytest.mark.parametrize(("write", "imported"), [(open_onnx, "onnx"), (open_tflite, "tflite")])
def test_only_the_files_own_format_is_imported(write, imported):
    script = (
        "import sys, sartor.frontends; sartor.frontends.parse(sys.stdin.buffer.read());"
        "print(*{'onnx', 'tflite'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=write())
    assert set(printed.decode().split()) <= {imported}
