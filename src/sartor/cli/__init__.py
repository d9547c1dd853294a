"""The `sartor` command. Pillow, onnx and the back ends are imported only when they are needed."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence

import typer

from sartor import SartorError
from sartor.cli import terminal

# Each is the function of its name in the module of its name, which may have `SETTINGS` for Typer.
COMMANDS = (
    "run",
    "batch",
    "inspect",
    "profile",
    "compare",
    "bench",
    "tune",
    "convert",
    "devices",
    "cache",
    "execute-network",
)


def _app(arguments: Sequence[str]) -> typer.Typer:
    """With only the command that is asked for, if one is, since the others would slow its start."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Runs TFLite and ONNX models on the CPU or an OpenCL device.")(lambda: None)
    for command in [each for each in arguments[:1] if each in COMMANDS] or COMMANDS:
        name = command.replace("-", "_")
        module = importlib.import_module(f"sartor.cli.{name}")
        app.command(**getattr(module, "SETTINGS", {}))(getattr(module, name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit, with one of the statuses that the manual lists."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
            app = _app(sys.argv[1:] if arguments is None else arguments)
            app(arguments, prog_name="sartor")
    except SartorError as error:
        terminal.complain(str(error))
        sys.exit(1)
