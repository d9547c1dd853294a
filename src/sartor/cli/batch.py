"""`sartor batch`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor import InputError
from sartor.cli import loading
from sartor.tools import destinations, terminal
from sartor.tools.data import classes, metadata
from sartor.tools.data.scaling import Scaling


def batch(
    model_file: loading.ModelFile,
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="Pictures, .npy, .npz or .pb files, one for a run."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")
    ],
    labels: loading.Labels = None,
    top: loading.Top = None,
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
    from sartor.tools.batch import course, finding, job, ledger

    scaling = Scaling.from_flags(mean, std)
    beside = [*destinations.weight_files(model_file), *([labels] if labels else [])]
    items = finding.find(folder, leaving=[output, model_file, *beside])
    if scheduler is not None and threads is None:
        threads = 1  # a worker runs a task on each of its cores
    source = loading.rereadable(model_file)
    model = loading.load(source, backends, threads, device, precision)
    own = metadata.read(source, model)
    classify = classes.Classifier(model.outputs, labels, own.labels, top)
    settings = {
        "model": ledger.model_digest(source),
        "folder": str(folder.resolve()),
        "--labels": classify.file and ledger.digest(classify.file.data),
        "--top": classify.top,
        "--mean or --std": scaling and [scaling.mean, scaling.std],
        "--backends": loading.backend_names(backends),
        "--precision": precision,
    }
    work = job.Job(model, scaling, own.scalings)
    plan = ledger.Batch(settings, items, model_file, labels, [each.name for each in model.outputs])
    with ledger.opened(output, plan, overwrite) as book:
        report = course.run(work, classify, book, scheduler)

    if as_json:
        terminal.show_json(report)
    else:
        counts = f"{report.done} done, {report.skipped} done before, {len(report.failed)} failed"
        terminal.say(f"Files: {counts}, in {terminal.duration(report.seconds)}")
        terminal.say(f"Saved to {output}")
    if report.failed:
        raise InputError(f"{len(report.failed)} of {report.files} files failed; see {book.table}")
