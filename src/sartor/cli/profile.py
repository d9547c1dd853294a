"""The flags of `sartor profile`. Its work is done in `sartor.tools.profile`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import flags
from sartor.tools import terminal


def profile(
    model_file: flags.ModelFile,
    input_files: flags.InputFiles = None,
    shape: flags.Shapes = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs to time.", show_default="a second's worth"),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Show only the slowest layers, slowest first."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace that Perfetto opens.")
    ] = None,
    armnn: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the profile in Arm NN's JSON form.")
    ] = None,
    backends: flags.Backends = None,
    threads: flags.Threads = None,
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Time each layer, against what the device can do."""
    from sartor.tools.profile import render
    from sartor.tools.profile.report import profile_model

    options = flags.load_options(backends, threads, device, precision)
    report = profile_model(
        model_file,
        options,
        flags.shapes(shape),
        input_files,
        runs=runs,
        top=top,
        trace_file=trace,
        armnn_file=armnn,
    )
    if as_json:
        terminal.show_json(report)
        return
    render.show(report)
    for path in filter(None, (trace, armnn)):
        terminal.say(f"Saved to {path}")
