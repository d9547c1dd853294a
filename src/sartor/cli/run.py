"""The flags of `sartor run`. Its work is done in `sartor.tools.run`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import flags
from sartor.tools import terminal
from sartor.tools.data.scaling import Scaling
from sartor.tools.run import render
from sartor.tools.run.report import run_once


def run(
    model_file: flags.ModelFile,
    input_files: flags.InputFiles = None,
    labels: flags.Labels = None,
    top: flags.Top = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz or .npy."),
    ] = None,
    backends: flags.Backends = None,
    threads: flags.Threads = None,
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Run a model once, and show or save its outputs."""
    scaling = Scaling.from_flags(mean, std)
    options = flags.load_options(backends, threads, device, precision)
    report, uses_model_labels = run_once(
        model_file, options, input_files, scaling, labels, top, output
    )
    if as_json:
        terminal.show_json(report)
    else:
        render.show(report, uses_model_labels, output)
