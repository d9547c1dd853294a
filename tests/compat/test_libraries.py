"""Published libraries give the same results after `install()` as on their own runtimes."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.comparing import assert_alike
from tests.compat.libraries import RUNTIMES


@pytest.mark.sampled(8)
@pytest.mark.parametrize("library", RUNTIMES)
def test_a_library_works_unchanged(library, tmp_path):
    if library == "openwakeword" and importlib.util.find_spec(library) is None:
        pytest.skip("the dev extra has openwakeword only for Python 3.11 on Linux")

    def results(runtime):
        command = [
            sys.executable,
            "-m",
            "tests.compat.libraries",
            library,
            runtime,
            tmp_path / "out",
        ]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
        return pickle.loads((tmp_path / "out").read_bytes())

    (own, stand_in), (expected, original) = results("stand-in"), results("original")
    assert stand_in.startswith("sartor.compat.") and original in ("onnxruntime", "ai_edge_litert")
    assert_alike(own, expected, library)
