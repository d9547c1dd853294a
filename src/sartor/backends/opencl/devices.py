"""Finding OpenCL devices, and choosing one."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from sartor.support.errors import BackendError

_ADVICE = (
    "Install your GPU's OpenCL driver. Without a GPU, install PoCL: "
    "`pip install pocl-binary-distribution` on x86-64 Linux, or `apt install pocl-opencl-icd`. "
    "Mesa's Rusticl shows a device only if RUSTICL_ENABLE names its driver."
)


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    platform: str
    kind: str  # "gpu", "cpu", "accelerator" or "other"
    version: str
    memory_bytes: int
    compute_units: int
    native: Any = field(default=None, repr=False, compare=False)  # PyOpenCL's own object


def pyopencl() -> Any:
    """The module. Importing it takes long, so nothing does before a device is wanted."""
    try:
        return importlib.import_module("pyopencl")
    except (ImportError, OSError) as error:
        raise BackendError(
            f"PyOpenCL cannot be imported ({error}). Install it with `pip install pyopencl`."
        ) from None


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns an OpenCL failure into a BackendError that says what was being done."""
    try:
        yield
    except pyopencl().Error as error:
        raise BackendError(f"OpenCL failed to {action}: {error}") from None


def list_devices() -> tuple[Device, ...]:
    """Every usable device of every platform. Raises BackendError if there is none."""
    cl = pyopencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendError(f"there is no OpenCL platform ({error}). {_ADVICE}") from None
    devices: list[Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # a driver without its hardware must not hide the others
            for native in platform.get_devices():
                if native.available and native.compiler_available:
                    devices.append(_describe(len(devices), native))
    if not devices:
        raise BackendError(f"no OpenCL platform has a usable device. {_ADVICE}")
    return tuple(devices)


def _describe(index: int, native: Any) -> Device:
    types = pyopencl().device_type
    kinds = {types.GPU: "gpu", types.CPU: "cpu", types.ACCELERATOR: "accelerator"}
    return Device(
        index=index,
        name=native.name.strip(),
        platform=native.platform.name.strip(),
        kind=next((kind for bit, kind in kinds.items() if native.type & bit), "other"),
        version=native.version.strip(),
        memory_bytes=native.global_mem_size,
        compute_units=native.max_compute_units,
        native=native,
    )


def choose(devices: Sequence[Device], wanted: str | int | None) -> Device:
    """The device with this index or part of a name. Of several, the first GPU, else the first.

    A string of digits is an index if a device has that index, and otherwise part of a name.
    """
    matches = [each for each in devices if wanted is None or str(each.index) == str(wanted)]
    if not matches and isinstance(wanted, str):
        matches = [each for each in devices if wanted.casefold() in each.name.casefold()]
    if not matches:
        listed = ", ".join(f"{each.index} ({each.name})" for each in devices)
        raise BackendError(f"there is no OpenCL device {wanted!r}; choose from {listed}")
    return min(matches, key=lambda each: each.kind != "gpu")
