"""`sartor compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from sartor import InputError
from sartor.cli import loading
from sartor.tools import terminal
from sartor.tools.data.scaling import Scaling

DIFFERS = 3  # the exit status, apart from those for errors and for wrong usage


def compare(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    shape: loading.Shapes = None,
    backends: loading.Backends = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="The back ends to trust.", show_default="reference, unoptimised"
        ),
    ] = None,
    expected: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Trust these saved outputs instead: .npz, .npy or .pb."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="E",
            help="For floats, the greatest difference over the greatest trusted value.",
            show_default="1e-4, or 1e-2 in float16",
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(metavar="N", min=0, help="By how much integers may differ.")
    ] = 0,
    every: Annotated[bool, typer.Option("--all", help="List every layer.")] = False,
    mean: loading.Mean = None,
    std: loading.Std = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Find the first layer at which back ends differ, or check outputs against a file."""
    from sartor.tools.compare import render, report
    from sartor.tools.compare.differences import Allowance

    if expected and against is not None:
        raise InputError("give either --against or --expected")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be 0 or more, not {tolerance}")
    tested = report.Side(loading.backend_names(backends), threads, device, precision)
    trusted = report.Side(loading.backend_names(against or "reference"), threads, device)
    loading.check_device(device, [*tested.backends, *trusted.backends])
    if tested == trusted and not (expected or trusted.is_reference):
        raise InputError("--backends and --against are the same, so there is nothing to compare")

    job = report.Job(
        model_file, loading.shapes(shape), input_files, Scaling.from_flags(mean, std), tested
    )
    allowance = Allowance(tolerance, steps)
    found = job.with_files(expected, allowance) if expected else job.with_side(trusted, allowance)
    if as_json:
        terminal.show_json(found)
    else:
        render.show(found, every)
    if not found.same:
        raise typer.Exit(DIFFERS)
