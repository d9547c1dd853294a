"""ONNX's sparse initializers and sparse constants."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import sartor
from sartor import LimitError, ModelError, UnsupportedError
from tests.frontends.harness import assert_same, floats, run_onnxruntime, run_sartor
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.serialized.helpers import convert, edited
from tests.frontends.serialized.samples import INPUTS


def sparse_file(indices, values=(1.5, -2, 7), shape=(2, 3), as_constant=False):
    parts = numpy_helper.from_array(np.float32(values), "w"), numpy_helper.from_array(indices)
    tensor = helper.make_sparse_tensor(*parts, shape)
    nodes = [helper.make_node("Constant", [], ["w"], sparse_value=tensor)] * as_constant
    model = onnx_model([*nodes, helper.make_node("Add", ["x", "w"], ["y"])], {"x": (3,)})
    model.graph.sparse_initializer.extend([] if as_constant else [tensor])
    return model.SerializeToString()


@pytest.mark.parametrize("as_constant", [False, True])
@pytest.mark.parametrize("indices", [[1, 3, 5], [[0, 1], [1, 0], [1, 2]], []], ids=str)
def test_agrees_with_onnx_runtime_also_when_converted(indices, as_constant):
    values, x = (1.5, -2, 7)[: len(indices)], floats(3)
    data = sparse_file(np.array(indices, np.int64), values, as_constant=as_constant)
    for each in (data, convert(data)):
        assert_same(run_sartor(each, [x]), run_onnxruntime(data, [x]))


@pytest.mark.parametrize(
    ("indices", "cause"),
    [
        ([1, 3, 6], "an index outside"),
        ([-1, 3, 5], "an index outside"),
        ([[0, 1], [0, 3], [1, 2]], "an index outside"),
        ([1, 3], r"3 value\(s\), but indices of shape \[2\]"),
        ([1, 1, 5], "two values for one element"),
        ([1.0, 3.0, 5.0], "not integers"),
    ],
    ids=str,
)
def test_damaged_indices(indices, cause):
    with pytest.raises(ModelError, match=f"sparse tensor 'w'.* {cause}"):
        sartor.load(sparse_file(np.array(indices)))


def test_the_dense_size_is_held_against_the_limits():
    with pytest.raises(LimitError, match=r"sparse tensor 'w'.*tensor_bytes"):
        sartor.load(sparse_file(np.array([1, 3, 5]), shape=(2**40, 3)))


def test_a_file_that_stored_one_as_omitted_still_opens():
    """The first release kept only the name of a sparse initializer, which no output needed."""
    data = edited("onnx", lambda graph: graph.setdefault("omitted", {}).update(w="sparse tensors"))
    assert_same(run_sartor(data, INPUTS["onnx"]), run_sartor(edited("onnx"), INPUTS["onnx"]))
    with pytest.raises(UnsupportedError, match="an output with sparse tensors"):
        sartor.load(data, outputs=["w"])
