"""What the importer reports of an ONNX file's own declarations."""

import numpy as np
from onnx import TensorProto, helper

from sartor.frontends import parse
from tests.frontends.onnx.writer import onnx_model


def addition():
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    model = onnx_model(nodes, {"x": ("batch", None, 3)}, weights={"w": np.ones(3, np.float32)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, None))
    return model


def test_inputs_are_told_from_initializers_and_unknown_ranks_from_scalars():
    model = addition()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (3,)))
    model.graph.input.append(helper.make_tensor_value_info("unused", TensorProto.INT64, ()))
    metadata = parse(model.SerializeToString()).metadata
    assert metadata.inputs == (
        ("x", TensorProto.FLOAT, ("batch", None, 3)),
        ("unused", TensorProto.INT64, ()),
    )
    assert metadata.overridable_initializers == (("w", TensorProto.FLOAT, (3,)),)
    assert metadata.outputs == (("y", TensorProto.FLOAT, None),)


def test_a_version_of_zero_is_told_from_none():
    model = addition()
    assert parse(model.SerializeToString()).metadata.model_version is None
    model.model_version = 0
    assert parse(model.SerializeToString()).metadata.model_version == 0
