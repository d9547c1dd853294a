"""Machine code loads wherever the system places it."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux places mappings")
def test_code_loads_when_free_pages_lie_gigabytes_apart():
    script = Path(__file__).with_name("scattered_memory.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "loaded\n"), done.stderr
