"""Works out why an OpenCL device is missing, from the files and settings that drivers need.

The OpenCL loader finds drivers through ICD (installable client driver) files, each of which names a
driver's library. A driver then needs access to its GPU's device node in /dev.
"""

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
# The name of Mesa's driver for each of the Linux kernel's GPU drivers.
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
    """Lists the further folders of ICD files: that of PyOpenCL's wheel, and that of conda."""
    spec = importlib.util.find_spec("pyopencl")
    wheel = [Path(spec.origin).parent / ".libs"] if spec and spec.origin else []
    return [*wheel, *[Path(sys.prefix, _VENDORS)] * Path(sys.prefix, "conda-meta").is_dir()]


@dataclass(frozen=True)
class Machine:
    """Everything that the diagnosis looks at, so that tests can describe another machine.

    No device is opened. Only the drivers' libraries are loaded, as the OpenCL loader has already
    done.
    """

    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    packages_folders: Sequence[Path] = field(default_factory=_packages_folders)
    may_use: Callable[[Path], bool] = _may_use
    is_linux: bool = sys.platform == "linux"


@dataclass(frozen=True)
class DriverProblem:
    """One cause and its remedy. The field names are keys of `sartor devices --json`."""

    kind: str
    finding: str
    advice: str


@dataclass(frozen=True)
class _Driver:
    source: str  # the ICD file or the variable that names it
    library: str
    load_error: str | None


def problems(machine: Machine, devices: Sequence[Device]) -> list[DriverProblem]:
    """Lists what keeps devices from being found or used. `devices` are those that were found."""
    if not machine.is_linux:
        return []
    drivers, gpus = list(_drivers(machine)), _kernel_drivers(machine)
    has_gpu = any(each.kind == "gpu" for each in devices)
    listed = [
        *_denied_nodes(machine),
        *_hidden_drivers(machine, drivers),
        *(_broken_driver(each) for each in drivers if each.load_error),
    ]
    if not has_gpu:
        listed += [*_absent_nodes(machine), *_idle_rusticl(machine, drivers, gpus, devices)]
    if not drivers and not devices:
        finding = (
            f"No OpenCL driver is registered: there is no ICD file in {_vendors_path(machine)}."
        )
        advice = _install_advice(gpus) or f"Install your GPU's OpenCL driver. {INSTALL_POCL}"
        listed.append(DriverProblem("no_icd", finding, advice))
    elif not listed and not has_gpu and (install_advice := _install_advice(gpus)):
        finding = f"Linux has a GPU ({', '.join(gpus)}), but no OpenCL driver offers it."
        listed.append(DriverProblem("no_gpu_driver", finding, install_advice))
    elif not listed and not devices:
        names = ", ".join(each.library for each in drivers)
        finding = f"The OpenCL drivers ({names}) load, but none finds a device."
        advice = "Check that a driver suits this GPU, and that its kernel module is loaded."
        listed.append(DriverProblem("no_device", finding, f"{advice} {INSTALL_POCL}"))
    return listed + [
        DriverProblem("old_pocl", each.fault, REPLACE_POCL) for each in devices if each.fault
    ]


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _override_variable(machine: Machine) -> str | None:
    """Returns the name of the environment variable that redirects the loader, if one is set."""
    return next((name for name in _OVERRIDES if machine.environment.get(name)), None)


def _vendors_path(machine: Machine) -> Path:
    name = _override_variable(machine)
    return Path(machine.environment[name]) if name else machine.root / _VENDORS


def _drivers(machine: Machine) -> Iterator[_Driver]:
    """Yields each driver that the loader would try.

    `OCL_ICD_VENDORS` may name a folder of ICD files, one such file, or a library.
    """
    vendors = _vendors_path(machine)
    icds = _glob(vendors, "*.icd")
    if _override_variable(machine) == "OCL_ICD_VENDORS" and not os.path.isdir(vendors):  # noqa: PTH112
        if vendors.suffix == ".icd":
            usual = Path(machine.environment.get("OPENCL_VENDOR_PATH") or machine.root / _VENDORS)
            icds = [usual / vendors if os.path.exists(usual / vendors) else vendors]  # noqa: PTH110
        else:
            yield _Driver("OCL_ICD_VENDORS", str(vendors), _load_error(str(vendors)))
    for library in filter(None, machine.environment.get("OCL_ICD_FILENAMES", "").split(":")):
        yield _Driver("OCL_ICD_FILENAMES", library, _load_error(library))
    for icd in icds:
        yield _read_icd(icd, False)
    for folder in machine.packages_folders:
        yield from (_read_icd(icd, True) for icd in _glob(folder, "*.icd"))


def _read_icd(icd: Path, looks_beside: bool) -> _Driver:
    """Reads an ICD file and tries its library, which with `looks_beside` may be in its folder."""
    try:
        library = os.fsdecode(icd.read_bytes().partition(b"\n")[0])
    except OSError as error:
        return _Driver(str(icd), "", f"it cannot be read: {error.strerror}")
    if not library.strip():
        return _Driver(str(icd), "", "it names no library")
    if looks_beside and os.path.exists(icd.parent / library):  # noqa: PTH110
        library = str(icd.parent / library)
    return _Driver(str(icd), library, _load_error(library))


def _load_error(library: str) -> str | None:
    try:
        ctypes.CDLL(library, os.RTLD_LAZY)
    except (OSError, ValueError) as error:
        return str(error)
    return None


def _broken_driver(driver: _Driver) -> DriverProblem:
    finding = f"The driver that {driver.source} names cannot be loaded: {driver.load_error}"
    advice = "Install that driver and what it needs, or give the right path to its library there."
    return DriverProblem("broken_icd", finding, advice)


def _hidden_drivers(machine: Machine, drivers: Sequence[_Driver]) -> Iterator[DriverProblem]:
    """Reports installed drivers that an environment variable keeps the loader from seeing."""
    used = {os.path.realpath(each.source) for each in drivers}
    icds = _glob(machine.root / _VENDORS, "*.icd")
    hidden = [each.name for each in icds if os.path.realpath(each) not in used]
    if hidden and (name := _override_variable(machine)):
        finding = f"{name} is set, so these drivers are passed over: {', '.join(hidden)}."
        yield DriverProblem("hidden_icd", finding, f"To use them, run `unset {name}`.")


def _kernel_drivers(machine: Machine) -> list[str]:
    """Lists the Linux kernel's GPU drivers that are in use."""
    links = _glob(machine.root / "sys/class/drm", "renderD*/device/driver")
    names = [Path(os.path.realpath(each)).name for each in links]
    for name, node in (("mali", "mali[0-9]*"), ("nvidia", "nvidiactl"), ("kgsl", "kgsl-3d0")):
        names += [name] * bool(_glob(machine.root / "dev", node))
    return list(dict.fromkeys(names))


def _install_advice(gpus: Sequence[str]) -> str | None:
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
    """Returns the value of RUSTICL_ENABLE for these kernel drivers."""
    return ",".join(dict.fromkeys(_MESA[each] for each in gpus if each in _MESA))


def _idle_rusticl(
    machine: Machine, drivers: Sequence[_Driver], gpus: Sequence[str], devices: Sequence[Device]
) -> Iterator[DriverProblem]:
    """Reports that Mesa's Rusticl is installed but offers no GPU."""
    if not any("rusticl" in f"{x.source} {x.library}".lower() for x in drivers if not x.load_error):
        return
    enabled, needed = machine.environment.get("RUSTICL_ENABLE"), _mesa_drivers(gpus)
    if not needed and any("rusticl" in each.platform.lower() for each in devices):
        return
    advice = f"Run `export RUSTICL_ENABLE={needed or 'llvmpipe'}`."
    if not needed:
        advice += " That uses the CPU, since Linux shows no GPU that Rusticl is known to drive."
    if not enabled:
        finding = "Mesa's Rusticl is installed, but RUSTICL_ENABLE is not set, so it has no device."
        yield DriverProblem("rusticl_unset", finding, advice)
        return
    if set((needed or "llvmpipe").split(",")) & {x.partition(":")[0] for x in enabled.split(",")}:
        advice = "Check that this release of Mesa supports OpenCL with that driver."
    finding = f"Mesa's Rusticl offers no GPU with RUSTICL_ENABLE={enabled}."
    yield DriverProblem("rusticl_idle", finding, advice)


def _denied_nodes(machine: Machine) -> Iterator[DriverProblem]:
    for node in (each for pattern in _NODES for each in _glob(machine.root / "dev", pattern)):
        if not machine.may_use(node):
            finding = f"This user has no permission to read and write {node}."
            yield DriverProblem("no_permission", finding, _permission_advice(node))


def _permission_advice(node: Path) -> str:
    """Says how to get access to a device node: by joining its group, or with a udev rule."""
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


def _absent_nodes(machine: Machine) -> Iterator[DriverProblem]:
    """Reports a GPU that /sys shows but /dev lacks, as in a container that was not given it."""
    for kind, pattern, folder in (("drm", "renderD*", "dev/dri"), ("misc", "mali[0-9]*", "dev")):
        known = _glob(machine.root / "sys/class" / kind, pattern)
        if known and not _glob(machine.root / folder, pattern):
            node = f"/{folder}/{known[0].name}"
            finding = f"Linux has a GPU, but {node} is not here."
            yield DriverProblem(
                "no_node", finding, f"In a container, start it with `--device {node}`."
            )
