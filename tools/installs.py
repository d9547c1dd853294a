"""Installs the latest commit as users do, and runs real models with it from another folder.

Each environment is new, takes wheels only, and sees neither a compiler nor an OpenCL driver. The
models are from SARTOR_CORPUS, or else ResNet-18. Their results must be those of their own runtimes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement

from benchmarks import corpus, engines

ROOT = Path(__file__).parents[1]
MODELS = ("tiny_kws_int8", "mnist_cnn")
PICTURE = ROOT / "examples/cat.jpg"
# The tests that lean on the dependencies most, and what else they need.
TESTS = ("cli", "frontends", "backends/opencl/test_backend.py", "runtime/test_own_arrays.py")
TOOLS = ("ai-edge-litert", "onnxruntime", "pocl-binary-distribution", "psutil", "pytest")
USE = """
import importlib.resources, shutil, sys, numpy as np, sartor

assert sartor.__file__.startswith(sys.prefix) and not shutil.which("cc")
assert (importlib.resources.files("sartor") / "py.typed").is_file()
try:
    sartor.load(sys.argv[1], backends=["opencl"])
    sys.exit("there is an OpenCL driver")
except sartor.BackendError as error:
    assert "OpenCL driver" in str(error), error
with sartor.load(sys.argv[1], backends=["cpu"]) as model:
    np.savez("outputs.npz", *model.run(list(np.load("inputs.npz").values())).values())
assert all(each.stat().st_size for each in sartor.export(sys.argv[1], "out", target="cortex-a53"))
"""


def call(*command: object, **options) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def tool(name: str, *arguments: object, **options) -> str:
    return call(sys.executable, "-m", name, *arguments, **options)


def declared(source: Path, extra: str | None = None) -> list[str]:
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    return project["optional-dependencies"][extra] if extra else project["dependencies"]


def lowest(needs: Sequence[str]) -> list[str]:
    """Each at exactly its lower bound."""
    if unbounded := [each for each in needs if ">=" not in each.partition(";")[0]]:
        sys.exit(f"there is no lower bound on {', '.join(unbounded)}")
    return [each.replace(">=", "==", 1) for each in needs]


class Environment:
    def __init__(self, folder: Path, python: str) -> None:
        self.folder, self.python = folder, folder / "bin/python"
        call(python, "-m", "venv", "--without-pip", folder)

    def pip(self, *arguments: object) -> None:
        tool("pip", "--python", self.python, "install", "--only-binary", ":all:", *arguments)

    def uv(self, *arguments: object) -> None:
        """As `pip`, in a fraction of the time."""
        tool("uv", "pip", "install", "--python", self.python, "--only-binary", ":all:", *arguments)

    def check(self, what: str, entries: Sequence[corpus.Entry]) -> None:
        with tempfile.TemporaryDirectory() as name:
            home = Path(name)
            (home / "drivers").mkdir()
            variables = {"PATH": self.folder / "bin", "HOME": home}
            variables["OCL_ICD_VENDORS"] = home / "drivers"
            alone = {"cwd": home, "env": {key: str(value) for key, value in variables.items()}}
            for entry in entries:
                job = engines.Job(entry.fetch().absolute(), entry.arrays())
                np.savez(home / "inputs.npz", *job.arrays)
                call(self.python, "-c", USE, job.path, **alone)
                with np.load(home / "outputs.npz") as outputs:
                    error = engines.relative_error(
                        [*outputs.values()], engines.expected_outputs(job)
                    )
                if error > entry.tolerance:
                    sys.exit(f"{what}: {entry.name} has a relative error of {error}")
            call(self.folder / "bin/sartor", "run", "--help", **alone)
            call(self.folder / "bin/sartor", "run", job.path, PICTURE, **alone)
        print(f"{what}: {', '.join(each.name for each in entries)} ran", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools.installs", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only one environment, and no tests")
    parser.add_argument("--python", default=sys.executable, help="for the newest dependencies")
    options = parser.parse_args(arguments)
    entries = corpus.select(MODELS if os.environ.get("SARTOR_CORPUS") else ["resnet18"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call("git", "clone", ROOT, source := folder / "source")
        tool("hatchling", "build", "-t", "wheel", "-d", folder, cwd=source)
        (wheel,), address = folder.glob("*.whl"), f"git+{source.as_uri()}"

        old = Environment(folder / "old", sys.executable)
        old.uv(wheel, *(oldest := lowest(declared(source))))
        old.check("The wheel, with the lowest dependencies", entries)
        if options.quick:
            old.pip("--force-reinstall", "--no-deps", "--no-compile", address)
            old.check("From git, with the same", entries[-1:])
            return
        tools = [each for each in declared(source, "dev") if Requirement(each).name in TOOLS]
        old.uv(*oldest, *lowest(declared(source, "dask")), *tools)
        # That file needs the operator cases in the form in which newer releases of onnx hold them.
        cut = "--every=10", "--ignore=tests/frontends/onnx/test_node_tests.py"
        said = call(old.python, "-m", "pytest", *cut, *(f"tests/{x}" for x in TESTS), cwd=source)
        print(f"The tests, with the lowest dependencies: {said.splitlines()[-1].strip('= ')}")
        for what, given in (("The wheel", wheel), ("From git", address)):
            new = Environment(folder / what, options.python)
            new.pip(given)
            new.check(f"{what}, with the newest dependencies", entries)


if __name__ == "__main__":
    main()
