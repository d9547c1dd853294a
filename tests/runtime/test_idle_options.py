"""An option that no listed back end can take is refused."""

import pytest
from onnx import helper

import sartor
from sartor import onnx_backend, workloads
from tests.frontends.onnx.writer import onnx_model

MODEL = onnx_model([helper.make_node("Neg", ["x"], ["y"])], {"x": (1,)})


@pytest.mark.parametrize("backends", [None, ["reference"]])
@pytest.mark.parametrize(
    "option", [{"device": "mali"}, {"device": 0}, {"tuning": "rapid"}], ids=str
)
def test_a_device_or_tuning_needs_opencl(option, backends):
    with pytest.raises(sartor.InputError, match=f"^{min(option)}=.* is for the opencl back end"):
        sartor.load(MODEL.SerializeToString(), backends=backends, **option)


def test_workloads_and_onnxs_test_runner_refuse_them_too():
    with pytest.raises(sartor.InputError, match="device=0 is for the opencl"):
        workloads.CompileContext("cpu", device=0)
    with pytest.raises(sartor.InputError, match="tuning='rapid' is for the opencl"):
        onnx_backend.prepare(MODEL, tuning="rapid")
