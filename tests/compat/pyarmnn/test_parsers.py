"""The script that PyArmNN's users have, with only its import changed."""

import json

import numpy as np
import onnx
import pytest

import sartor.compat.pyarmnn as ann
from benchmarks.engines import Job, expected_outputs, relative_error

SCRIPT = """
import pyarmnn as ann

parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile(path)
graph = parser.GetSubgraphCount() - 1
source = parser.GetNetworkInputBindingInfo(graph, parser.GetSubgraphInputTensorNames(graph)[0])
names = parser.GetSubgraphOutputTensorNames(graph)
targets = [parser.GetNetworkOutputBindingInfo(graph, name) for name in names]

runtime = ann.IRuntime(ann.CreationOptions())
backends = [ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
optimised, _ = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
runtime.LoadNetwork(optimised)

outputs = ann.make_output_tensors(targets)
runtime.EnqueueWorkload(0, ann.make_input_tensors([source], [image]), outputs)
results = ann.workload_tensors_to_ndarray(outputs)
"""


@pytest.mark.sampled(8)
def test_the_usual_script_runs_the_float_tflite_models(corpus, subtests):
    index = json.loads((corpus / "index.json").read_text())
    records = [r for r in index if r["group"] == "float" and r["file"].endswith(".tflite")]
    assert records
    for record in records:
        with subtests.test(record["name"]):
            path, (given,) = corpus / "models" / record["file"], record["inputs"]
            batch = (
                np.random.default_rng(0).uniform(*given["range"], given["shapes"][0]).astype("f4")
            )
            names = {"path": str(path), "image": batch[0]}
            exec(SCRIPT.replace("import pyarmnn", "import sartor.compat.pyarmnn"), names)
            expected = expected_outputs(Job(path, [batch]))
            assert relative_error(names["results"], expected) <= record["tolerance"]


NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[N, 3] x, int64[1] n) => (float y, int64[1] square) {
    y = ReduceSum<keepdims = 0>(x)
    square = Mul(n, n)
}
"""


def test_the_onnx_parser_shows_open_sizes_and_scalars_as_1_and_int64_as_signed32(tmp_path):
    onnx.save(onnx.parser.parse_model(NETWORK), tmp_path / "tiny.onnx")
    parser, runtime = ann.IOnnxParser(), ann.IRuntime(ann.CreationOptions())
    network = parser.CreateNetworkFromBinaryFile(str(tmp_path / "tiny.onnx"))
    sources = [parser.GetNetworkInputBindingInfo(name) for name in ("x", "n")]
    outputs = ann.make_output_tensors(
        [parser.GetNetworkOutputBindingInfo(n) for n in ("y", "square")]
    )
    runtime.LoadNetwork(
        ann.Optimize(network, [ann.BackendId("CpuAcc")], runtime.GetDeviceSpec())[0]
    )

    def run(number):
        arrays = [np.array([1, 2, 3], "f4"), np.array([number], "i4")]
        runtime.EnqueueWorkload(0, ann.make_input_tensors(sources, arrays), outputs)
        return [each.tolist() for each in ann.workload_tensors_to_ndarray(outputs)]

    assert tuple(sources[0][1].GetShape()) == (1, 3)
    assert run(7) == [[6], [49]]
    with pytest.raises(RuntimeError, match="does not fit Signed32"):
        run(2**20)
    with pytest.raises(RuntimeError, match="no input 'z'; it has 'x', 'n'"):
        parser.GetNetworkInputBindingInfo("z")
    with pytest.raises(RuntimeError, match="takes no further layers"):
        network.AddFloorLayer()
