"""Why an OpenCL device is missing, from the files and settings that its driver depends on."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import shlex
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sartor.backends.opencl.device.discovery import INSTALL_POCL, REPLACE_POCL, Device

_VENDORS = "etc/OpenCL/vendors"
_OVERRIDES = ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")  # the first that is set counts
_NODES = ("dri/renderD*", "mali[0-9]*", "kfd", "kgsl-3d0", "nvidiactl", "nvidia[0-9]*")
# For each of Linux's drivers, Mesa's.
_MESA = {
    "amdgpu": "radeonsi",
    "asahi": "asahi",
    "i915": "iris",
    "msm": "freedreno",
    "nouveau": "nouveau",
    "panfrost": "panfrost",
    "panthor": "panfrost",
    "v3d": "v3d",
    "xe": "iris",
}


def _may_use(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _packages_folders() -> list[Path]:
    """Where the loader in PyOpenCL's wheel also looks, and the one in a conda environment."""
    spec = importlib.util.find_spec("pyopencl")
    wheel = [Path(spec.origin).parent / ".libs"] if spec and spec.origin else []
    return [*wheel, *[Path(sys.prefix, _VENDORS)] * Path(sys.prefix, "conda-meta").is_dir()]


@dataclass(frozen=True)
class Machine:
    """All that is looked at. Only the drivers' libraries are opened, as the loader has done."""

    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    packages_folders: Sequence[Path] = field(default_factory=_packages_folders)
    may_use: Callable[[Path], bool] = _may_use
    is_linux: bool = sys.platform == "linux"


@dataclass(frozen=True)
class Problem:
    kind: str
    finding: str
    advice: str


@dataclass(frozen=True)
class _Driver:
    source: str  # the ICD file or the variable that names it
    library: str
    failure: str | None


def problems(machine: Machine, found: Sequence[Device]) -> list[Problem]:
    if not machine.is_linux:
        return []
    drivers, gpus = list(_drivers(machine)), _kernel_drivers(machine)
    has_gpu = any(each.kind == "gpu" for each in found)
    listed = [
        *_denied_nodes(machine),
        *_hidden_drivers(machine, drivers),
        *(_broken(each) for each in drivers if each.failure),
    ]
    if not has_gpu:
        listed += [*_absent_nodes(machine), *_idle_rusticl(machine, drivers, gpus, found)]
    if not drivers and not found:
        finding = f"No OpenCL driver is registered: there is no ICD file in {_vendors(machine)}."
        advice = _installing(gpus) or f"Install your GPU's OpenCL driver. {INSTALL_POCL}"
        listed.append(Problem("no_icd", finding, advice))
    elif not listed and not has_gpu and (installing := _installing(gpus)):
        finding = f"Linux has a GPU ({', '.join(gpus)}), but no OpenCL driver offers it."
        listed.append(Problem("no_gpu_driver", finding, installing))
    elif not listed and not found:
        names = ", ".join(each.library for each in drivers)
        finding = f"The OpenCL drivers ({names}) load, but none finds a device."
        advice = "Check that a driver suits this GPU, and that its kernel module is loaded."
        listed.append(Problem("no_device", finding, f"{advice} {INSTALL_POCL}"))
    return listed + [Problem("old_pocl", each.fault, REPLACE_POCL) for each in found if each.fault]


def _matches(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _override(machine: Machine) -> str | None:
    return next((name for name in _OVERRIDES if machine.environment.get(name)), None)


def _vendors(machine: Machine) -> Path:
    name = _override(machine)
    return Path(machine.environment[name]) if name else machine.root / _VENDORS


def _drivers(machine: Machine) -> Iterator[_Driver]:
    """`OCL_ICD_VENDORS` names a folder of ICD files, one such file, or a library."""
    vendors = _vendors(machine)
    icds = _matches(vendors, "*.icd")
    if _override(machine) == "OCL_ICD_VENDORS" and not os.path.isdir(vendors):  # noqa: PTH112
        if vendors.suffix == ".icd":
            usual = Path(machine.environment.get("OPENCL_VENDOR_PATH") or machine.root / _VENDORS)
            icds = [usual / vendors if os.path.exists(usual / vendors) else vendors]  # noqa: PTH110
        else:
            yield _Driver("OCL_ICD_VENDORS", str(vendors), _failure(str(vendors)))
    for library in filter(None, machine.environment.get("OCL_ICD_FILENAMES", "").split(":")):
        yield _Driver("OCL_ICD_FILENAMES", library, _failure(library))
    for icd in icds:
        yield _registered(icd, False)
    for folder in machine.packages_folders:
        yield from (_registered(icd, True) for icd in _matches(folder, "*.icd"))


def _registered(icd: Path, looks_beside: bool) -> _Driver:
    try:
        library = os.fsdecode(icd.read_bytes().partition(b"\n")[0])
    except OSError as error:
        return _Driver(str(icd), "", f"it cannot be read: {error.strerror}")
    if not library.strip():
        return _Driver(str(icd), "", "it names no library")
    if looks_beside and os.path.exists(icd.parent / library):  # noqa: PTH110
        library = str(icd.parent / library)
    return _Driver(str(icd), library, _failure(library))


def _failure(library: str) -> str | None:
    try:
        ctypes.CDLL(library, os.RTLD_LAZY)
    except (OSError, ValueError) as error:
        return str(error)
    return None


def _broken(driver: _Driver) -> Problem:
    finding = f"The driver that {driver.source} names cannot be loaded: {driver.failure}"
    advice = "Install that driver and what it needs, or give the right path to its library there."
    return Problem("broken_icd", finding, advice)


def _hidden_drivers(machine: Machine, drivers: Sequence[_Driver]) -> Iterator[Problem]:
    used = {os.path.realpath(each.source) for each in drivers}
    icds = _matches(machine.root / _VENDORS, "*.icd")
    hidden = [each.name for each in icds if os.path.realpath(each) not in used]
    if hidden and (name := _override(machine)):
        finding = f"{name} is set, so these drivers are passed over: {', '.join(hidden)}."
        yield Problem("hidden_icd", finding, f"To use them, run `unset {name}`.")


def _kernel_drivers(machine: Machine) -> list[str]:
    """Those of Linux's GPU drivers that are at work."""
    links = _matches(machine.root / "sys/class/drm", "renderD*/device/driver")
    names = [Path(os.path.realpath(each)).name for each in links]
    for name, node in (("mali", "mali[0-9]*"), ("nvidia", "nvidiactl"), ("kgsl", "kgsl-3d0")):
        names += [name] * bool(_matches(machine.root / "dev", node))
    return list(dict.fromkeys(names))


def _installing(gpus: Sequence[str]) -> str | None:
    if "mali" in gpus:
        return (
            "Install the libmali for this GPU from the board's maker, "
            f"and write its path into /{_VENDORS}/mali.icd."
        )
    if "nvidia" in gpus:
        return (
            "Install NVIDIA's OpenCL library. Where it is there already, as in a container, "
            f"write libnvidia-opencl.so.1 into /{_VENDORS}/nvidia.icd."
        )
    if "kgsl" in gpus:
        return "Install Qualcomm's OpenCL driver for Adreno from the board's maker."
    if mesa := _mesa_drivers(gpus):
        return (
            "Install the maker's OpenCL driver, or Mesa's Rusticl: "
            f"`apt install mesa-opencl-icd`, and then `export RUSTICL_ENABLE={mesa}`."
        )
    return None


def _mesa_drivers(gpus: Sequence[str]) -> str:
    return ",".join(dict.fromkeys(_MESA[each] for each in gpus if each in _MESA))


def _idle_rusticl(
    machine: Machine, drivers: Sequence[_Driver], gpus: Sequence[str], found: Sequence[Device]
) -> Iterator[Problem]:
    if not any("rusticl" in f"{x.source} {x.library}".lower() for x in drivers if not x.failure):
        return
    enabled, needed = machine.environment.get("RUSTICL_ENABLE"), _mesa_drivers(gpus)
    if not needed and any("rusticl" in each.platform.lower() for each in found):
        return
    advice = f"Run `export RUSTICL_ENABLE={needed or 'llvmpipe'}`."
    if not needed:
        advice += " That uses the CPU, since Linux shows no GPU that Rusticl is known to drive."
    if not enabled:
        finding = "Mesa's Rusticl is installed, but RUSTICL_ENABLE is not set, so it has no device."
        yield Problem("rusticl_unset", finding, advice)
        return
    if set((needed or "llvmpipe").split(",")) & {x.partition(":")[0] for x in enabled.split(",")}:
        advice = "Check that this release of Mesa supports OpenCL with that driver."
    finding = f"Mesa's Rusticl offers no GPU with RUSTICL_ENABLE={enabled}."
    yield Problem("rusticl_idle", finding, advice)


def _denied_nodes(machine: Machine) -> Iterator[Problem]:
    for node in (each for pattern in _NODES for each in _matches(machine.root / "dev", pattern)):
        if not machine.may_use(node):
            finding = f"This user has no permission to read and write {node}."
            yield Problem("no_permission", finding, _gaining(node))


def _gaining(node: Path) -> str:
    import grp

    with contextlib.suppress(OSError):
        status, both = node.stat(), stat.S_IRGRP | stat.S_IWGRP
        if status.st_gid and status.st_mode & both == both:
            advice = f"In a container, start it with `--group-add {status.st_gid}`."
            with contextlib.suppress(KeyError):
                group = shlex.quote(grp.getgrgid(status.st_gid).gr_name)
                advice = f"Run `sudo usermod -aG {group} $USER`, and log in again. {advice}"
            return advice
    rule = f'KERNEL=="{node.name}", GROUP="video", MODE="0660"'
    return (
        f"Put the rule `{rule}` into /etc/udev/rules.d/50-gpu.rules, "
        "run `sudo usermod -aG video $USER`, and restart."
    )


def _absent_nodes(machine: Machine) -> Iterator[Problem]:
    """A container sees the host's /sys, but only the nodes that it was given."""
    for kind, pattern, folder in (("drm", "renderD*", "dev/dri"), ("misc", "mali[0-9]*", "dev")):
        known = _matches(machine.root / "sys/class" / kind, pattern)
        if known and not _matches(machine.root / folder, pattern):
            node = f"/{folder}/{known[0].name}"
            finding = f"Linux has a GPU, but {node} is not here."
            yield Problem("no_node", finding, f"In a container, start it with `--device {node}`.")
