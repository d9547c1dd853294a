"""Finding and choosing an OpenCL device."""

import subprocess
import sys
from dataclasses import replace

import pyopencl
import pytest

from sartor import BackendError
from sartor.backends import start
from sartor.backends.interface import Options
from sartor.backends.opencl.device.discovery import Device, choose, list_devices
from tests.targets import start_or_skip

DEVICES = [
    Device(index, name, "platform", kind, "OpenCL 1.2", 1 << 30, 4)
    for index, (name, kind) in enumerate(
        [("Arm Cortex-A76", "cpu"), ("Arm Mali-G610", "gpu"), ("Adreno 750", "gpu")]
    )
]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [(None, 1), (0, 0), ("0", 0), (2, 2), ("CORTEX", 0), ("arm", 1), ("750", 2)],
)
def test_choice(wanted, index):
    assert choose(DEVICES, wanted).index == index


def test_one_digit_is_never_part_of_a_name():
    with pytest.raises(BackendError, match="no OpenCL device '7'"):
        choose(DEVICES, "7")


def test_any_device_serves_where_there_is_no_gpu():
    assert choose(DEVICES[:1], None).kind == "cpu"


def test_a_pocl_that_does_not_know_the_processor_is_passed_over():
    old, on_arm, newer = (
        replace(DEVICES[0], index=index, version=f"OpenCL 3.0 PoCL HSTR: pthread-{target}")
        for index, target in enumerate(
            ["x86_64-unknown-linux-gnu-generic", "aarch64-linux-gnu-generic", "x86_64-pc-haswell"]
        )
    )
    assert choose([old, on_arm], None) is on_arm
    assert choose([old, newer], "cortex") is newer
    for devices, wanted in (([old], None), ([old, newer], 0)):
        with pytest.raises(BackendError, match=r"too old to know this processor.*pocl-opencl-icd"):
            choose(devices, wanted)


@pytest.mark.parametrize("wanted", [3, -1, 750, True, "radeon"])
def test_an_unknown_device_is_an_error_that_lists_the_others(wanted):
    with pytest.raises(BackendError, match=r"no OpenCL device .*1 \(Arm Mali-G610\)"):
        choose(DEVICES, wanted)


def test_back_ends_on_one_device_share_its_memory():
    first = start_or_skip("opencl")
    device = first.memory.device
    assert list_devices()[device.index] == device
    assert device.memory_bytes > 0
    assert device.name in first.description
    assert start("opencl", Options(device=device.index)).memory is first.memory
    assert start("opencl", Options(device=device.native)).memory is first.memory


def test_without_pyopencl_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(BackendError, match="pip install pyopencl"):
        start("opencl", Options())


def _no_platform():
    raise pyopencl.LogicError("PLATFORM_NOT_FOUND_KHR")


@pytest.mark.parametrize("platforms", [_no_platform, list])
def test_without_a_device_it_says_what_to_install(monkeypatch, platforms):
    monkeypatch.setattr(pyopencl, "get_platforms", platforms)
    with pytest.raises(BackendError, match=r"no OpenCL platform.*pocl"):
        list_devices()


def test_importing_the_back_end_does_not_import_pyopencl():
    code = "import sys, sartor.backends.opencl; print('pyopencl' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
