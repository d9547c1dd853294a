"""The flags of `sartor batch`. Its work is done in `sartor.tools.batch`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor import InputError
from sartor.cli import flags
from sartor.tools import terminal
from sartor.tools.data.scaling import Scaling


def batch(
    model_file: flags.ModelFile,
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="Pictures, .npy, .npz or .pb files, one for a run."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")
    ],
    labels: flags.Labels = None,
    top: flags.Top = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Drop the results that OUT has, and start anew.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    backends: flags.Backends = None,
    threads: flags.Threads = None,
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Run a model on every file in a folder. Run it again to go on where it stopped."""
    from sartor.tools.batch import csv_table, main_loop

    scaling = Scaling.from_flags(mean, std)
    options = flags.load_options(backends, threads, device, precision)
    report = main_loop.run_batch(
        model_file,
        options,
        folder,
        output,
        scaling=scaling,
        labels=labels,
        top=top,
        overwrite=overwrite,
        scheduler=scheduler,
    )
    if as_json:
        terminal.show_json(report)
    else:
        counts = f"{report.done} done, {report.skipped} done before, {len(report.failed)} failed"
        terminal.say(f"Files: {counts}, in {terminal.duration(report.seconds)}")
        terminal.say(f"Saved to {output}")
    if report.failed:
        table = output / csv_table.FILE_NAME
        raise InputError(f"{len(report.failed)} of {report.files} files failed; see {table}")
