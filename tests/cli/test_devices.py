import ctypes.util
import grp
import os
import re
from dataclasses import replace

import pytest

from sartor import BackendError, backends
from sartor.backends.opencl.device import discovery
from sartor.tools.devices import diagnosis

LOADS = ctypes.util.find_library("m")  # any library that loads stands in for a driver
POCL = discovery.Device(0, "pthread", "Portable Computing Language", "cpu", "3.0", 1 << 30, 4)
GPU = replace(POCL, name="Mali-G610", platform="rusticl", kind="gpu")


class Board:
    """A machine's files, in a folder."""

    def __init__(self, root):
        self.root, self.environment, self.denied = root, {}, set()

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def icd(self, name, library=LOADS):
        return self.write(f"etc/OpenCL/vendors/{name}.icd", f"{library}\n")

    def gpu(self, driver):
        link = self.write("sys/class/drm/renderD128/device/uevent").with_name("driver")
        link.symlink_to(f"../../../../bus/platform/drivers/{driver}")
        self.write(f"sys/bus/platform/drivers/{driver}/bind")
        return self.write("dev/dri/renderD128")

    @property
    def machine(self):
        folders = [self.root / "wheel"]
        allows = lambda node: node not in self.denied  # noqa: E731
        return diagnosis.Machine(self.root, self.environment, folders, allows, is_linux=True)

    def told(self, *found):
        problems = diagnosis.problems(self.machine, found)
        return {each.kind: f"{each.finding} {each.advice}" for each in problems}

    def only(self, kind, *found):
        told = self.told(*found)
        assert list(told) == [kind]
        return told[kind]


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path)


def test_a_sound_machine_has_no_problem(board):
    board.write("wheel/pocl.icd", LOADS)
    assert board.told(POCL) == {}
    board.icd("rusticl")
    board.gpu("panthor")
    assert board.told(POCL, GPU) == {}


def test_with_no_icd_the_advice_follows_the_hardware(board):
    assert "pocl" in board.only("no_icd")
    board.gpu("i915")
    assert "RUSTICL_ENABLE=iris" in board.only("no_icd")
    board.write("dev/mali0")
    assert "libmali" in board.only("no_icd")


def test_a_gpu_without_its_driver_is_noticed_beside_pocl(board):
    board.write("wheel/pocl.icd", LOADS)
    board.write("dev/nvidiactl")
    assert "libnvidia-opencl.so.1" in board.only("no_gpu_driver", POCL)


def test_a_pocl_that_is_older_than_the_processor(board):
    board.write("wheel/pocl.icd", LOADS)
    old = replace(POCL, version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic")
    assert "apt install pocl-opencl-icd" in board.only("old_pocl", old)


def test_rusticl_needs_to_be_enabled(board):
    board.icd("rusticl")
    assert "RUSTICL_ENABLE=llvmpipe" in board.only("rusticl_unset")
    board.gpu("panthor")
    assert "export RUSTICL_ENABLE=panfrost" in board.only("rusticl_unset", POCL)
    board.environment["RUSTICL_ENABLE"] = "iris"
    assert "export RUSTICL_ENABLE=panfrost" in board.only("rusticl_idle")
    board.environment["RUSTICL_ENABLE"] = "panfrost:0"
    assert "release of Mesa" in board.only("rusticl_idle")


@pytest.mark.parametrize("name", ["dev/dri/renderD128", "dev/mali0"])
def test_a_node_that_may_not_be_opened_is_named(board, name):
    board.icd("vendor")
    node = board.write(name)
    board.denied.add(node)
    node.chmod(0o600)
    assert f'KERNEL=="{node.name}"' in board.only("no_permission")

    groups = [each for each in grp.getgrall() if os.geteuid() == 0 or each.gr_gid in os.getgroups()]
    if (group := next((each for each in groups if each.gr_gid), None)) is None:
        pytest.skip("this user has no group to give a file to")
    os.chown(node, -1, group.gr_gid)
    node.chmod(0o660)
    assert f"{node}. Run `sudo usermod -aG {group.gr_name} " in board.only("no_permission")


def test_a_container_may_lack_the_node(board):
    board.icd("vendor")
    board.gpu("amdgpu").unlink()
    assert "--device /dev/dri/renderD128" in board.only("no_node")


@pytest.mark.parametrize("library", ["/absent/libmali.so", "libabsent.so.1", ""])
def test_an_icd_that_leads_nowhere_is_named(board, library):
    icd = board.icd("mali", library)
    told = board.only("broken_icd")
    assert str(icd) in told
    assert (library or "names no library") in told


def test_a_driver_may_find_nothing(board):
    board.icd("vendor")
    assert LOADS in board.only("no_device")


def test_a_variable_may_hide_drivers(board):
    board.icd("one")
    board.icd("other")
    board.environment["OPENCL_VENDOR_PATH"] = str(board.write("else/a.icd", LOADS).parent)
    assert "one.icd, other.icd. To use them, run `unset OPENCL_" in board.only("hidden_icd", POCL)
    board.environment = {"OCL_ICD_VENDORS": "one.icd"}
    assert "passed over: other.icd." in board.only("hidden_icd", POCL)


def test_it_lists_every_back_end(sartor):
    done = sartor("devices")
    assert done.status == 0
    assert set(backends.BUILT_IN) <= {line.partition(" ")[0] for line in done.out.splitlines()}


def test_it_says_why_a_back_end_cannot_start_and_what_to_do(sartor, board, monkeypatch):
    def fail(*arguments):
        raise BackendError("install a driver")

    board.icd("rusticl")
    machine = board.machine
    monkeypatch.setattr(backends, "start", fail)
    monkeypatch.setattr(discovery, "list_devices", fail)
    monkeypatch.setattr(diagnosis, "Machine", lambda: machine)
    done = sartor("devices")
    assert done.status == 0
    assert re.search("opencl +cannot start: install a driver", done.out)
    assert "RUSTICL_ENABLE is not set" in done.out
    assert " \n" not in done.out

    monkeypatch.setattr(discovery, "list_devices", lambda: (POCL,))
    found = sartor("devices", "--json").json
    assert {"name": "opencl", "runs_on": None, "error": "install a driver"} in found["backends"]
    assert [each["name"] for each in found["devices"]] == ["pthread"]
    assert [each["kind"] for each in found["problems"]] == ["rusticl_unset"]
