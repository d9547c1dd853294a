"""Prints the report of `sartor devices` as text."""

from sartor.tools import terminal
from sartor.tools.devices.report import DevicesReport, DeviceSummary


def show(report: DevicesReport) -> None:
    rows = [(each.name, each.runs_on or f"cannot start: {each.error}") for each in report.backends]
    terminal.table(["back end", "runs on"], rows)
    if report.devices:
        terminal.say()
        headers = ["index", "OpenCL device", "kind", "compute units", "memory", "platform"]
        terminal.table(headers, map(_row, report.devices), ["index", "compute units", "memory"])
    for each in report.problems:
        terminal.say()
        terminal.say(each.finding, "yellow")
        terminal.say(f"  {each.advice}")


def _row(device: DeviceSummary) -> tuple[object, ...]:
    memory = terminal.size(device.memory_bytes)
    return device.index, device.name, device.kind, device.compute_units, memory, device.platform
