import os
import subprocess

import pytest

import sartor

DEBIAN_PYTHON = "/usr/bin/python3"


@pytest.fixture(scope="session")
def real_pyarmnn():
    """Runs a script on the Python that has the real PyArmNN, and returns what it printed."""

    def run(*arguments):
        command = [DEBIAN_PYTHON, "-I", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    try:
        run("-c", "import pyarmnn")
    except (AssertionError, OSError):
        reason = "Debian's python3-pyarmnn and libarmnn-cpuref-backend22 are not installed"
        (pytest.fail if os.environ.get("SARTOR_NEEDS_PYARMNN") else pytest.skip)(reason)
    return run


@pytest.fixture
def loaded(monkeypatch):
    """The options of each load, and its model."""
    calls, load = [], sartor.load

    def spy(source, **options):
        calls.append((options, load(source, **options)))
        return calls[-1][1]

    monkeypatch.setattr(sartor, "load", spy)
    monkeypatch.setattr("sartor.runtime.loading.load", spy)
    return calls
