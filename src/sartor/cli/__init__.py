"""The `sartor` command. Pillow, onnx and the back ends are imported only when they are needed."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from sartor import SartorError
from sartor.cli import bench, cache, convert, devices, inspect, run, terminal

app = typer.Typer(
    help="Runs TFLite and ONNX models on the CPU or an OpenCL device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(bench.bench)
app.command()(inspect.inspect)
app.command()(convert.convert)
app.command()(devices.devices)
app.command()(cache.cache)


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit: 0 for success, 1 for a SartorError and 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
            app(arguments, prog_name="sartor")
    except SartorError as error:
        terminal.complain(str(error))
        sys.exit(1)
