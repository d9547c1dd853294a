"""The node tests that come with the onnx package. A case passes, or is refused."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from sartor import UnsupportedError, onnx_backend

CHUNKS = 8
LEFT_OUT_DOMAINS = {"ai.onnx.preview.training"}
LEFT_OUT_WORDS = ("Bernoulli", "ImageDecoder", "Optional", "Random")


def is_counted(case):
    graph = case.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    operators = {each.op_type for each in graph.node}
    return not (
        types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}
        or {each.domain for each in graph.node} & LEFT_OUT_DOMAINS
        or any(word in name for name in operators for word in LEFT_OUT_WORDS)
        or "training" in case.name
    )


def arrays(tensors):
    convert = numpy_helper.to_array
    return [convert(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in tensors]


def check(case):
    prepared = onnx_backend.prepare(case.model, backends=["cpu", "reference"], threads=1)
    for inputs, outputs in case.data_sets:
        results = prepared.run(arrays(inputs))
        Runner.assert_similar_outputs(arrays(outputs), results, case.rtol, case.atol)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their expected values overflow on purpose
        every = load_model_tests(kind="node")
    return sorted(filter(is_counted, every), key=lambda case: case.name)


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_nine_in_ten_pass_and_none_is_wrong(cases, chunk):
    share, refused, wrong = cases[chunk::CHUNKS], [], {}
    for case in share:
        try:
            check(case)
        except UnsupportedError:
            refused.append(case.name)
        except Exception as error:  # noqa: BLE001
            wrong[case.name] = error
    assert not wrong
    assert len(refused) <= len(share) / 10 and len(share) > 100, refused
