"""`sartor batch`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor import InputError
from sartor.cli import files, loading, metadata, results, terminal
from sartor.cli.labels import LabelFile
from sartor.cli.scaling import Scaling


def batch(
    model_file: loading.ModelFile,
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="Pictures, .npy, .npz or .pb files, one for a run."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")
    ],
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Class names, as lines of text or as JSON."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Classes to list.", show_default="5 with labels"),
    ] = None,
    mean: loading.Mean = None,
    std: loading.Std = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Drop the results that OUT has, and start anew.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Run a model on every file in a folder. Run it again to go on where it stopped."""
    from sartor.cli.batching import course, finding, job, ledger

    scaling = Scaling.from_flags(mean, std)
    label_file = LabelFile(str(labels), files.read_bytes(labels)) if labels else None
    items = finding.find(folder, leaving=[output, model_file, *([labels] if labels else [])])
    if scheduler is not None and threads is None:
        threads = 1  # a worker runs a task on each of its cores
    model = loading.load(model_file, backends, threads, device, precision)
    own = metadata.read(model_file, model)
    settings = {
        "model": ledger.model_digest(model_file),
        "folder": str(folder.resolve()),
        "--labels": label_file and ledger.digest(label_file.data),
        "--top": top or results.DEFAULT_TOP if label_file or own.labels else top,
        "--mean or --std": scaling and [scaling.mean, scaling.std],
        "--backends": loading.backend_names(backends),
        "--precision": precision,
    }
    work = job.Job(model, scaling, own.scalings)
    classify = job.Classifier(model.outputs, label_file, own.labels, top)
    with ledger.opened(output, settings, overwrite) as book:
        report = course.run(work, classify, items, book, scheduler)

    if as_json:
        terminal.show_json(report)
    else:
        counts = f"{report.done} done, {report.skipped} done before, {len(report.failed)} failed"
        terminal.say(f"Files: {counts}, in {terminal.duration(report.seconds)}")
        terminal.say(f"Saved to {output}")
    if report.failed:
        raise InputError(f"{len(report.failed)} of {report.files} files failed; see {book.table}")
