"""Back ends from other packages, with the one in examples/ installed for real."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sartor
from sartor import BackendError, UnsupportedError, ops, workloads
from sartor.ir import apply, constant
from sartor.runtime.pickling import Recipe
from tests.graphs import assert_close, relu, sliding
from tests.runtime.models import Wired, noise
from tests.runtime.standalone.helpers import executed, info

EXAMPLE = Path(__file__).parents[2] / "examples" / "blas_backend"
X = noise(2, 7, 6, 4)


def _wire(x):
    dense = ops.Conv(sliding(stride=2, pad=1))
    x = relu(apply(dense, x, constant(noise(3, 3, 4, 6)), constant(noise(6)), name="dense"))
    x = apply(ops.Conv(sliding(), groups=6), x, constant(noise(2, 2, 1, 6)), name="depthwise")
    x = apply(ops.Reshape((2, 36)), x)
    return {"y": apply(ops.MatMul(), x, constant(noise(36, 5)), name="classes")}


PARSED = Wired(_wire, x=X.shape)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, *offline, "--target", folder, EXAMPLE], check=True)
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("fallback", ["cpu", "reference"])
def test_the_example_runs_with_fallback(fallback):
    model = sartor.load(PARSED, backends=["blas", fallback])
    placed = {each.name: (each.backend, each.reason) for each in model.placement}
    assert placed["dense"] == placed["classes"] == ("blas", None)
    assert placed["depthwise"] == (fallback, "blas: it runs only plain 2-D convolutions")
    assert_close(model.run(X)["y"], *PARSED.expected(X))
    assert model.arenas[0].scratch_nbytes >= 4 * 2 * 4 * 3 * 36
    with pytest.raises(UnsupportedError, match="only Conv and MatMul"):
        sartor.load(PARSED, backends=["blas"])


@pytest.mark.usefixtures("installed")
def test_the_example_runs_a_standalone_workload_on_dense_handles():
    x, weights, context = noise(2, 3), noise(3, 4), workloads.CompileContext("blas")
    product = workloads.Workload(ops.MatMul(), [info(2, 3), weights], [info(2, 4)], context=context)
    assert_close(*executed(product, x), x @ weights)
    product.replace_input(0, -x)
    with pytest.raises(UnsupportedError, match="only dense tensors"):
        product.replace_input(0, noise(3, 2).T)
    product.execute()
    assert_close(product.manager.read(product.outputs[0]), -x @ weights)


def _offer(folder, package, target, source=""):
    """A package that offers the back end `mine`."""
    record = folder / f"{package}-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[sartor.backends]\nmine = {package}:{target}\n")
    (folder / f"{package}.py").write_text(source)


BASE = "from sartor.backends.reference import ReferenceBackend\nclass B(ReferenceBackend):\n"


@pytest.mark.parametrize(
    ("package", "source", "message"),
    [
        ("lacking", "import no_such_driver", "ModuleNotFoundError.*no_such_driver"),
        ("empty", "", "AttributeError"),
        ("foreign", "B = dict", "no subclass"),
        ("misnamed", BASE + "  pass", "`name` must be 'mine'"),
        ("failing", BASE + "  name = 'mine'\n  def __init__(self, _): 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_a_backend_error(tmp_path, monkeypatch, package, source, message):
    _offer(tmp_path, package, "B", source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendError, match=f"'mine' \\({package}:B\\) is broken.*{message}"):
        sartor.load(PARSED, backends=["mine", "cpu"])


SHORT_ONLY = """
import numpy as np
from sartor.workloads import Backend, BackendWorkload

class Clamping(BackendWorkload):
    def run(self, context):
        x, y = context.array(self.inputs[0]), context.array(self.outputs[0])
        np.clip(x, self.op.low, self.op.high, out=y)

class B(Backend):
    name = "mine"

    def objection(self, layer):
        (length,) = layer.inputs[0].type.shape
        assert type(length) is int
        return "it is too long" if length > 4 else None

    def workload(self, layer, inputs, outputs):
        return Clamping(layer, inputs, outputs)
"""


def test_a_plugin_gets_concrete_sizes_and_may_decline_later_ones(tmp_path, monkeypatch):
    _offer(tmp_path, "short_only", "B", SHORT_ONLY)
    monkeypatch.syspath_prepend(tmp_path)
    network = sartor.Network()
    network.output(network.relu(network.input("x", ("length",))), "y")
    model = sartor.load(network, backends=["mine", "cpu"])
    for length, backend, builds in (2, "mine", 1), (4, "mine", 1), (9, "cpu", 2):
        x = noise(length)
        assert_close(model.run(x)["y"], x.clip(0))
        assert [each.backend for each in model.placement] == [backend]
        assert model._engine.variants.builds == builds
    assert model.placement[0].reason == "mine: it is too long"


def test_a_name_that_two_packages_offer_is_refused(tmp_path, monkeypatch):
    for package in ("first", "second"):
        _offer(tmp_path, package, "B")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendError, match="several packages"):
        sartor.load(PARSED, backends=["mine"])


def test_built_in_names_look_nothing_up(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: pytest.fail("it looked"))
    assert sartor.load(PARSED).placement[0].backend == "cpu"


def test_the_command_line_lists_sound_and_broken_ones(site, tmp_path):
    _offer(tmp_path, "lacking", "B", "import no_such_driver")
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{tmp_path}", "COLUMNS": "200"}
    command = [sys.executable, "-m", "sartor", "devices"]
    text = subprocess.check_output(command, env=environment, text=True)
    rows = dict(line.partition(" ")[::2] for line in text.splitlines())
    assert rows["blas"].strip() == "NumPy's BLAS"
    assert "no_such_driver" in rows["mine"]


@pytest.mark.usefixtures("installed")
def test_a_plugin_gets_the_device_and_so_does_its_pickle():
    model = sartor.load(PARSED, backends=["blas", "reference"], device="second")
    for each in (model, Recipe.of_model(model).load()):
        assert each._engine.backends[0].options.device == "second"
