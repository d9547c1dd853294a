"""`sartor devices`."""

from typing import Any

from sartor import BackendError, backends
from sartor.backends.interface import Options
from sartor.cli import loading
from sartor.support.cores import usable_cores
from sartor.tools import terminal

_FIELDS = ("index", "name", "kind", "compute_units", "memory_bytes", "platform", "version")


def devices(as_json: loading.Json = False) -> None:
    """List the back ends and the OpenCL devices, and say why any are missing."""
    from sartor.backends.opencl.device.discovery import list_devices
    from sartor.tools.devices import diagnosis

    options = Options(usable_cores())
    statuses = [_status(name, options) for name in backends.names()]
    try:
        found = list_devices()
    except BackendError:  # the back end's status says why
        found = ()
    problems = diagnosis.problems(diagnosis.Machine(), found)
    if as_json:
        listed = [{field: getattr(each, field) for field in _FIELDS} for each in found]
        terminal.show_json({"backends": statuses, "devices": listed, "problems": problems})
        return

    rows = [
        (each["name"], each["runs_on"] or f"cannot start: {each['error']}") for each in statuses
    ]
    terminal.table(["back end", "runs on"], rows)
    if found:
        terminal.say()
        terminal.table(
            ["index", "OpenCL device", "kind", "compute units", "memory", "platform"],
            [
                (
                    d.index,
                    d.name,
                    d.kind,
                    d.compute_units,
                    terminal.size(d.memory_bytes),
                    d.platform,
                )
                for d in found
            ],
            numeric=["index", "compute units", "memory"],
        )
    for each in problems:
        terminal.say()
        terminal.say(each.finding, "yellow")
        terminal.say(f"  {each.advice}")


def _status(name: str, options: Options) -> dict[str, Any]:
    try:
        return {"name": name, "runs_on": backends.start(name, options).description, "error": None}
    except BackendError as error:
        return {"name": name, "runs_on": None, "error": " ".join(str(error).split())}
