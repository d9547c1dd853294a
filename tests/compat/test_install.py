"""`install()` changes a whole process, so these tests start their own."""

import os
import subprocess
import sys

import pytest

from sartor import InputError, compat
from tests.compat.test_litert import dense
from tests.compat.test_onnxruntime import sum_of

NAMES = """
import importlib.metadata, importlib.util, sys
import sartor.compat

sartor.compat.install("pyarmnn")
assert "sartor" not in importlib.util.find_spec("onnxruntime").origin
sartor.compat.install()
packages = ["ai_edge_litert", "tflite_runtime", "onnxruntime", "pyarmnn"]
assert all("sartor" in importlib.util.find_spec(name).origin for name in packages)
assert not {"sartor.compat.litert", "sartor.compat.onnxruntime"} & set(sys.modules)

import onnxruntime, pyarmnn, tflite_runtime.interpreter
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert Interpreter is tflite_runtime.interpreter.Interpreter is sartor.compat.litert.Interpreter
assert TypeHelper.__module__.startswith("sartor.") and "torch" not in sys.modules
assert InferenceSession is onnxruntime.InferenceSession
assert onnxruntime is sartor.compat.onnxruntime and pyarmnn is sartor.compat.pyarmnn
assert NoSuchFile is _pybind_state.NoSuchFile is onnxruntime.errors.NoSuchFile
assert all(map(importlib.util.find_spec, [*packages, "tflite_runtime.interpreter"]))
assert importlib.util.find_spec("onnxruntime.quantization") is None
assert importlib.metadata.version("pyarmnn") == pyarmnn.__version__
assert importlib.metadata.version("tflite-runtime") == tflite_runtime.__version__
sartor.compat.install()
"""

START = """
import sys
import numpy as np
import sartor.compat

sartor.compat.install()
import onnxruntime
from tflite_runtime.interpreter import Interpreter

print(Interpreter("model.tflite").get_signature_runner()(x=np.zeros((1, 4), "f"))["y"].tolist())
print("onnx" in sys.modules)
session, ones = onnxruntime.InferenceSession("model.onnx"), np.ones(2, "f")
print(session.get_modelmeta().graph_name, session.run(None, {"a": ones, "b": ones})[0].tolist())
print("onnx" in sys.modules)
"""


def printed(script, **keywords):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, **keywords
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_originals_names_lead_to_the_stand_ins():
    assert printed(NAMES) == []


def test_no_start_imports_onnx(tmp_path):
    (tmp_path / "model.tflite").write_bytes(dense())
    (tmp_path / "model.onnx").write_bytes(sum_of(("n",), ("n",)))
    environment = os.environ | {"SARTOR_CACHE": str(tmp_path / "cache")}
    for _ in ("cold", "warm"):
        lines = printed(START, cwd=tmp_path, env=environment)
        assert lines == ["[[0.0, 0.0, 0.0]]", "False", "graph [2.0, 2.0]", "False"]


def test_nothing_is_installed_beside_an_original_that_is_imported():
    finders = list(sys.meta_path)
    with pytest.raises(InputError, match="the real onnxruntime is imported already"):
        compat.install("pyarmnn", "onnxruntime")
    with pytest.raises(InputError, match="no stand-in for 'torch'"):
        compat.install("torch")
    assert sys.meta_path == finders
