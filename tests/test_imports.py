"""Which package may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sartor

ROOT = Path(sartor.__file__).parent
# Each may import only those before it.
ORDER = ["support", "ir", "kernels", "ops", "backends", "compiler", "frontends", "runtime"]
# These come last, in this order, and may use the public interface too.
CLIENTS = ["compat", "tools", "cli"]
FORMATS = ["onnx", "tflite"]
ENGINES = {"ai_edge_litert", "onnxruntime", "openvino", "tensorflow", "tflite_runtime", "torch"}


def imported(folder):
    """Every dotted name that the files under `folder` import, in functions too."""
    names = set()
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def parts_of(package, names):
    return {
        name.removeprefix(f"{package}.").split(".")[0] for name in names if name.startswith(package)
    }


def packages(folder):
    return sorted(file.parent.name for file in folder.glob("*/__init__.py"))


@pytest.mark.parametrize("package", packages(ROOT))
def test_a_package_imports_only_those_before_it(package):
    order = [*ORDER, *CLIENTS]
    allowed = set(order[: order.index(package) + 1])
    if package in CLIENTS:
        allowed |= {"sartor", *sartor.__all__}
    assert parts_of("sartor", imported(ROOT / package)) <= allowed


@pytest.mark.parametrize(
    ("family", "members"), [("backends", packages(ROOT / "backends")), ("frontends", FORMATS)]
)
def test_back_ends_do_not_know_each_other_nor_do_importers(family, members):
    for member in members:
        used = parts_of(f"sartor.{family}", imported(ROOT / family / member))
        assert used & set(members) <= {member}


def test_the_source_imports_no_other_engine():
    names = imported(ROOT)
    assert not {name.split(".")[0] for name in names} & ENGINES
    assert not any(name.startswith("onnx.reference") for name in names)


def test_slow_libraries_are_imported_only_when_needed():
    script = "import sys, sartor; print(*{'onnx', 'pyopencl', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_usual_onnx_file_does_without_the_onnx_package(tmp_path):
    """It is slow to import. Its classes must still work when a program imports it later."""
    import onnx

    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), path := str(tmp_path / "model.onnx"))
    script = f"""
import sys, numpy, sartor
print(sartor.load({path!r}, backends=["reference"]).run(numpy.ones(2, "f4"))["y"])
print({{"onnx", "ml_dtypes"}} & set(sys.modules))
import onnx
print(type(onnx.load({path!r}).graph) is onnx.GraphProto)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert said.stdout == "[2. 3.]\nset()\nTrue\n", said.stderr
