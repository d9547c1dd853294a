"""Starts each back end and lists the OpenCL devices, for `sartor devices`.

The field names of the classes here are the keys of its JSON.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from sartor import BackendError, backends
from sartor.backends.interface import Options
from sartor.backends.opencl.device import discovery
from sartor.support.cores import usable_cores
from sartor.tools.devices import diagnosis


@dataclass(frozen=True)
class BackendStatus:
    """What a back end runs on, or else why it cannot start."""

    name: str
    runs_on: str | None
    error: str | None


@dataclass(frozen=True)
class DeviceSummary:
    """Those fields of an OpenCL `Device` that users see."""

    index: int
    name: str
    kind: str
    compute_units: int
    memory_bytes: int
    platform: str
    version: str


@dataclass(frozen=True)
class DevicesReport:
    backends: Sequence[BackendStatus]
    devices: Sequence[DeviceSummary]
    problems: Sequence[diagnosis.DriverProblem]


def check_devices() -> DevicesReport:
    options = Options(usable_cores())
    statuses = [_status(name, options) for name in backends.names()]
    try:
        devices = discovery.list_devices()
    except BackendError:  # the status of the opencl back end says why
        devices = ()
    summaries = [
        DeviceSummary(*(getattr(each, field.name) for field in fields(DeviceSummary)))
        for each in devices
    ]
    return DevicesReport(statuses, summaries, diagnosis.problems(diagnosis.Machine(), devices))


def _status(name: str, options: Options) -> BackendStatus:
    try:
        return BackendStatus(name, backends.start(name, options).description, None)
    except BackendError as error:
        return BackendStatus(name, None, " ".join(str(error).split()))
