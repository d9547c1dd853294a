"""The same scripts on ONNX Runtime and on its stand-in, and what the stand-in does differently."""

import json
import os
import pickle
import queue
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as original
import pytest
from onnx import TensorProto, helper

from sartor.compat import onnxruntime as ort
from sartor.compat.onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from sartor.compat.onnxruntime.transformers import io_binding_helper
from tests.compat.comparing import assert_same_run, attempt, floats
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.serialized.helpers import FIRST_VERSION
from tests.targets import start_or_skip

node = helper.make_node
METADATA = (
    *("producer_name", "graph_name", "domain", "description", "graph_description", "version"),
    "custom_metadata_map",
)


def dense():
    nodes = [node("MatMul", ["x", "w"], ["sums"]), node("Tanh", ["sums"], ["y"])]
    nodes.append(node("ArgMax", ["sums"], ["best"], axis=1, keepdims=0))
    model = onnx_model(nodes, {"x": ("batch", 4)}, ("y", "best"), {"w": floats(4, 3)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["rows", "classes"]))
    model.graph.output[1].CopyFrom(helper.make_tensor_value_info("best", TensorProto.INT64, None))
    return model


def sum_of(first, second):
    model = onnx_model([node("Add", ["a", "b"], ["y"])], {"a": first, "b": second})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, None))
    return model.SerializeToString()


DENSE = dense().SerializeToString()


def described(session):
    return [(each.name, each.type, each.shape) for each in session.get_inputs()], [
        str(each) for each in session.get_outputs()
    ]


def metadata(api, folder):
    model = dense()
    yield [getattr(api.InferenceSession(DENSE).get_modelmeta(), name) for name in METADATA]
    model.producer_name, model.domain, model.model_version = "maker", "org.example", -3
    model.doc_string, model.graph.doc_string = "à propos", "g" * 200
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (4, 3)))
    helper.set_model_props(model, {"characters": "一\n二"})
    path = folder / f"{api.__name__}.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    session = api.InferenceSession(path, providers=[("CPUExecutionProvider", {})])
    session.get_inputs()[0].shape[0] = 1
    session.get_modelmeta().custom_metadata_map.clear()
    yield [getattr(session.get_modelmeta(), name) for name in METADATA], described(session)
    yield session.get_providers(), session.get_provider_options(), session._model_path == str(path)
    yield session.run(None, {"x": floats(1, 4)}), api.get_device(), session.end_profiling()


def running(api, folder):
    session = api.InferenceSession(DENSE)
    results = [session.run(None, {"x": floats(batch, 4)}) for batch in (1, 5, 0, 1)]
    yield results, session.run(("best", "y", "best"), {"x": floats(4, 2).T})
    yield session.run([], {"x": [[1, 2, 3, 4]]}), session.run(["y"], {"x": [np.ones(4)]})
    answers = queue.Queue()
    options = api.SessionOptions()
    options.intra_op_num_threads = 2
    session = api.InferenceSession(DENSE, options)
    for x in (floats(2, 4), floats(2, 5)):
        session.run_async(["y"], {"x": x}, lambda *answer: answers.put(answer), "mine")
        results, mine, message = answers.get(timeout=60)
        yield results, mine, bool(message)


def any_rank(api, folder):
    for shape in (None, ()):
        session = api.InferenceSession(sum_of(shape, shape))
        yield described(session)
        for a, b in (((), ()), ((2, 3), (1,)), ((4, 3), (3,)), ((), ())):
            yield session.run(None, {"a": floats(*a), "b": floats(*b)})


def tuning(api, folder):
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(api, kind).__members__
        yield {name: (int(each), str(each)) for name, each in members.items()}
    for kind in ("SessionOptions", "RunOptions"):
        fields = [k for k, v in vars(getattr(original, kind)).items() if isinstance(v, property)]
        yield {name: str(getattr(getattr(api, kind)(), name)) for name in fields}
    options = api.SessionOptions()
    options.graph_optimization_level = api.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = api.ExecutionMode.ORT_PARALLEL
    options.inter_op_num_threads, options.intra_op_num_threads = np.int64(1), -1
    options.enable_cpu_mem_arena, options.log_severity_level = 0, 4
    options.optimized_model_filepath = str(folder / f"{api.__name__}.onnx")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    session, run = api.InferenceSession(DENSE, sess_options=options), api.RunOptions()
    run.add_run_config_entry("note", "1")
    session.set_providers(["CPUExecutionProvider"])
    yield described(session), session.run(None, {"x": floats(2, 4)}, run)
    yield attempt(session.run, None, {"x": floats(3, 4)})
    yield session.get_session_options().get_session_config_entry("session.set_denormal_as_zero")
    yield api.InferenceSession(options.optimized_model_filepath).run(None, {"x": floats(2, 4)})
    yield attempt(options.get_session_config_entry, "a"), attempt(run.get_run_config_entry, "a")
    for name, value in (("threads", 1), ("intra_op_num_threads", "1"), ("execution_mode", 1)):
        yield attempt(setattr, options, name, value)
    run.terminate = True
    yield attempt(session.run, None, {"x": floats(2, 4)}, run)
    yield attempt(api.set_default_logger_severity, 5)


def profiling(api, folder):
    options = api.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / api.__name__)
    session = api.InferenceSession(DENSE, options)
    for _ in range(2):
        session.run(None, {"x": floats(2, 4)})
    events = json.loads(Path(session.end_profiling()).read_text())
    yield sum(each["name"] == "model_run" for each in events)
    layers = [each for each in events if each["name"].endswith("_kernel_time")]
    yield {(each["cat"], each["ph"], type(each["dur"])) for each in layers}
    yield "MatMul" in {each["args"]["op_name"] for each in layers}


def subclassing(api, folder):
    class Doubling(api.InferenceSession):
        def __init__(self, source):
            self._model = self.model = self._engine = "the subclass's own"
            super().__init__(source, providers=["CPUExecutionProvider"])

        def run(self, x):
            return 2 * super().run(None, {self.get_inputs()[0].name: x})[0]

    session = Doubling(DENSE)
    yield session.run(floats(2, 4)), session._model, session.model, session._engine


def values(api, folder):
    x, session = floats(2, 4), api.InferenceSession(DENSE)
    value = api.OrtValue.ortvalue_from_numpy(x)
    yield value.shape(), value.data_type(), value.element_type(), value.device_name()
    yield value.is_tensor(), value.data_ptr() == x.ctypes.data, value.tensor_size_in_bytes()
    value.update_inplace(floats(2, 4, seed=1))
    yield x, np.asarray(value), session.run(None, {"x": value})
    results = session.run_with_ort_values(None, {"x": value})
    yield [(each.data_type(), each.numpy().copy()) for each in results]
    yield api.OrtValue.ortvalue_from_shape_and_type([2, 3], TensorProto.INT8).data_type()
    yield attempt(value.update_inplace, x[0]), attempt(api.OrtValue.ortvalue_from_numpy, x, "cuda")


def binding(api, folder):
    x, y, session = floats(2, 4), floats(2, 3), api.InferenceSession(DENSE)
    bound = session.io_binding()
    yield attempt(bound.bind_cpu_input, "z", x), attempt(session.run_with_iobinding, bound)
    bound.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    bound.bind_output("best")
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x *= -1
        session.run_with_iobinding(bound)
        yield y.copy(), bound.copy_outputs_to_cpu(), [v.shape() for v in bound.get_outputs()]
    bound.bind_cpu_input("x", floats(3, 4))
    yield attempt(session.run_with_iobinding, bound)
    yield attempt(api.InferenceSession(DENSE).run_with_iobinding, bound)
    bound.clear_binding_inputs()
    yield attempt(session.run_with_iobinding, bound)

    session = api.InferenceSession(sum_of((3,), (3,)))
    bound, total = session.io_binding(), api.OrtValue.ortvalue_from_numpy(floats(3))
    bound.bind_ortvalue_input("a", total)
    bound.bind_cpu_input("b", floats(3, seed=1))
    bound.bind_ortvalue_output("y", total)
    for _ in range(2):
        session.run_with_iobinding(bound)
        yield total.numpy().copy()


def held_outputs(api, folder):
    """A value from `get_outputs` and its array follow later runs, until it is bound anew."""
    session, x = api.InferenceSession(DENSE), floats(2, 4)
    bound = session.io_binding()
    bound.bind_cpu_input("x", x)
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    (held,), (copied,) = bound.get_outputs(), bound.copy_outputs_to_cpu()
    array = held.numpy()
    for _ in range(2):
        x *= -0.5
        session.run_with_iobinding(bound)
        yield held.numpy().copy(), array.copy(), copied, bound.copy_outputs_to_cpu()
        bound.bind_output("y")


def mistakes(api, folder):
    make, x = api.InferenceSession, floats(2, 4)
    for source in (folder / "none.onnx", folder, b"", b"plain text.", DENSE[:40], 3):
        yield attempt(make, source)
    yield attempt(make, sum_of((2,), (3,))), attempt(make, DENSE, "options")
    run = make(DENSE).run
    for feed in ({}, {"z": x}, {"x": x, "z": x}, {"x": x[0]}, {"x": x.T}, {"x": x.astype(float)}):
        yield attempt(run, None, feed)
    yield attempt(run, ["sums"], {"x": x}), attempt(run, "y", {"x": x})
    yield attempt(make(sum_of(("n",), ("m",))).run, None, {"a": floats(2), "b": floats(3)})
    yield attempt(api.SessionOptions().register_custom_ops_library, str(folder / "none.so"))
    errors = api.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.InvalidArgument) as caught:
        run(None, {"x": x.T})
    yield str(pickle.loads(pickle.dumps(caught.value))).split(" : ")[:3]


SCRIPTS = (metadata, running, any_rank, tuning, profiling, subclassing, values, binding)
SCRIPTS += (held_outputs, mistakes)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_observes_the_same(script, tmp_path):
    assert_same_run(script, ort, original, tmp_path)


def test_threads_and_spinning_reach_the_model(loaded):
    options = ort.SessionOptions()
    ort.InferenceSession(DENSE, options)
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.InferenceSession(DENSE, options)
    assert [(each["threads"], each["spin"]) for each, _ in loaded] == [(None, True), (2, False)]


def test_the_settings_of_the_process_reach_later_sessions(loaded, monkeypatch):
    monkeypatch.setattr(ort.options, "_PROCESS", ort.options._Process())
    ort.set_seed(7)
    ort.set_global_thread_pool_sizes(3, 1)
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    ort.InferenceSession(DENSE, options)
    assert [(each["threads"], each["seed"]) for each, _ in loaded] == [(3, 7)]


def test_the_environment_moves_a_session_to_opencl(loaded, monkeypatch):
    start_or_skip("opencl")
    monkeypatch.setenv("SARTOR_BACKENDS", "opencl,cpu")
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not used"):
        session = ort.InferenceSession(sum_of((3,), (3,)), providers=["CUDAExecutionProvider"])
    (y,) = session.run(None, {"a": floats(3), "b": floats(3)})
    np.testing.assert_array_equal(y, 2 * floats(3))
    assert {each.backend for each in loaded[0][1].placement} == {"opencl"}


def test_what_would_change_the_results_is_refused():
    lacking = ort.capi.onnxruntime_pybind11_state.NotImplemented
    with pytest.raises(lacking, match="Unheard"):
        ort.InferenceSession(
            onnx_model([node("Unheard", ["x"], ["y"])], {"x": (1,)}).SerializeToString()
        )
    with pytest.raises(lacking, match="only from its files"):
        ort.SessionOptions().add_initializer("w", ort.OrtValue.ortvalue_from_numpy(floats(4, 3)))
    with pytest.raises(InvalidArgument, match="no input 'w'"):
        ort.InferenceSession(DENSE).run(None, {"x": floats(1, 4), "w": floats(4, 3)})


def test_a_new_rank_does_not_load_another_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(sum_of(None, None))
    session = ort.InferenceSession(path)
    path.write_bytes(DENSE)
    with pytest.raises(Fail, match="has changed or gone"):
        session.run(None, {"a": floats(3), "b": floats(3)})


def test_a_held_output_follows_a_run_with_another_shape():
    session = ort.InferenceSession(DENSE)
    bound = session.io_binding()
    bound.bind_output("y")
    bound.bind_cpu_input("x", floats(2, 4))
    session.run_with_iobinding(bound)
    (held,) = bound.get_outputs()
    bound.bind_cpu_input("x", x := floats(3, 4))
    session.run_with_iobinding(bound)
    np.testing.assert_array_equal(held.numpy(), session.run(["y"], {"x": x})[0])


def test_a_warm_start_reads_the_file_once_and_does_not_parse_it(tmp_path):
    model = dense()
    model.producer_name = "maker"
    onnx.save(model, path := tmp_path / "model.onnx")
    script = f"""
import sys
import sartor.compat.onnxruntime as ort
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
session = ort.InferenceSession({str(path)!r})
print(session.get_modelmeta().producer_name, session.get_inputs()[0].shape)
print(opened.count({str(path)!r}), "onnx" in sys.modules, "google.protobuf" in sys.modules)
"""
    environment = os.environ | {"SARTOR_CACHE": str(tmp_path / "cache")}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        for _ in range(2)
    )
    assert cold == "maker ['batch', 4]\n1 False True\n"
    assert warm == "maker ['batch', 4]\n1 False False\n"


def test_a_model_of_another_format_is_an_invalid_protobuf():
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidProtobuf, match="no ONNX model"):
        ort.InferenceSession(FIRST_VERSION / "onnx.sartor")


def test_the_type_helper_answers_as_the_original_does(monkeypatch):
    """The original imports PyTorch, so both get a module with only the names of its types."""

    class Torch(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return f"torch.{name}"

    monkeypatch.setitem(sys.modules, "torch", Torch("torch"))
    path = Path(original.__file__).parent / "transformers/io_binding_helper.py"
    theirs, ours = runpy.run_path(path)["TypeHelper"], io_binding_helper.TypeHelper
    for name in ("float", "float16", "double", "bool", "int8", "uint8", "int32", "int64"):
        for method in ("ort_type_to_numpy_type", "ort_type_to_torch_type", "ort_type_to_onnx_type"):
            own, expected = (getattr(each, method)(f"tensor({name})") for each in (ours, theirs))
            assert own == expected
        kind = theirs.ort_type_to_numpy_type(f"tensor({name})")
        assert (found := ours.numpy_type_to_torch_type(kind)) == theirs.numpy_type_to_torch_type(
            kind
        )
        assert ours.torch_type_to_numpy_type(found) is theirs.torch_type_to_numpy_type(found)
    session = ort.InferenceSession(sum_of(("n",), ("n",)))
    assert ours.get_io_numpy_type_map(session) == theirs.get_io_numpy_type_map(session)
    assert ours.get_input_type(session, "a") == "tensor(float)"
    for each in (ours, theirs):
        with pytest.raises(ValueError, match="string"):
            each.ort_type_to_numpy_type("tensor(string)")
        with pytest.raises(ValueError, match="missing"):
            each.get_output_type(session, "missing")
