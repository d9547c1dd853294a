"""`sartor devices`."""

from sartor import BackendError, backends
from sartor.backends.contract import Options
from sartor.cli import terminal
from sartor.support.cores import usable_cores


def devices() -> None:
    """List the back ends and the OpenCL devices, or say why they are missing."""
    options = Options(usable_cores())
    rows = [(name, _status(name, options)) for name in backends.names()]
    terminal.table(["back end", "runs on"], rows)

    from sartor.backends.opencl.devices import list_devices

    try:
        found = list_devices()
    except BackendError:  # the back end's row has said why
        return
    terminal.say()
    terminal.table(
        ["index", "OpenCL device", "kind", "compute units", "memory", "platform"],
        [
            (d.index, d.name, d.kind, d.compute_units, terminal.size(d.memory_bytes), d.platform)
            for d in found
        ],
        numeric=["index", "compute units", "memory"],
    )


def _status(name: str, options: Options) -> str:
    try:
        return backends.start(name, options).description
    except BackendError as error:
        return f"cannot start: {' '.join(str(error).split())}"
