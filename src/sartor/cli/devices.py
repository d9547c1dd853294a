"""The flags of `sartor devices`. Its work is done in `sartor.tools.devices`."""

from sartor.cli import flags
from sartor.tools import terminal


def devices(as_json: flags.Json = False) -> None:
    """List the back ends and the OpenCL devices, and say why any are missing."""
    from sartor.tools.devices import render
    from sartor.tools.devices.report import check_devices

    report = check_devices()
    if as_json:
        terminal.show_json(report)
    else:
        render.show(report)
