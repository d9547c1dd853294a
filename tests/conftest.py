"""Settings and fixtures that all tests share."""

import itertools
import os
import sys
import weakref
from pathlib import Path

import pytest

from sartor.backends.cpu.runner import thread_pool
from sartor.runtime.execution import background
from tests.targets import start_or_skip

# ONNX Runtime and OpenVINO report usage over the network unless they are stopped before import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# Tests that need a cache make their own.
os.environ["SARTOR_CACHE"] = "off"

pytest.register_assert_rewrite("tests.graphs", "tests.ops.harness", "tests.compiler.passes.checks")


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run every n-th case of each test")
    parser.addoption("--thin", action="store_true", help="a part of the slowest repetitions")
    parser.addoption(
        "--whole-table", action="store_true", help="on each variant of OpenCL's kernels"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    tests = itertools.groupby(items, lambda item: (item.path, item.originalname))
    items[:] = [item for _, cases in tests for item in list(cases)[:: config.getoption("every")]]
    if config.getoption("thin"):
        groups = itertools.groupby(items, lambda item: (item.path, item.originalname))
        items[:] = [item for _, cases in groups for item in _thinned(list(cases))]


def _thinned(cases):
    """Half of ONNX's node tests, and a third of what repeats the operator table on OpenCL."""
    if cases[0].path.name == "test_node_tests.py":
        return cases[::2]
    if not {"frontends", "runtime"} & set(cases[0].path.parts[-3:]):
        return cases
    left_out = [each for each in cases if "opencl" in each.name.partition("[")[2]]
    del left_out[::3]
    return [each for each in cases if each not in left_out]


@pytest.fixture(params=["reference", "cpu", "opencl"])
def backend_name(request):
    return start_or_skip(request.param).name


@pytest.fixture
def own_workers(monkeypatch):
    """Models that other tests have left open share no threads with this test's."""
    monkeypatch.setattr(thread_pool, "_pools", weakref.WeakValueDictionary())
    background._users.clear()


@pytest.fixture(scope="session")
def corpus():
    """The folder of published models: `index.json`, `models/` and `photos/`."""
    folder = os.environ.get("SARTOR_CORPUS")
    if not folder:
        pytest.skip("SARTOR_CORPUS does not name a folder of models")
    if not (Path(folder) / "index.json").is_file():
        pytest.fail(f"SARTOR_CORPUS names {folder}, which has no index.json")
    return Path(folder)
