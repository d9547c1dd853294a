"""Sets up a batch, runs its files here or on a cluster, and saves each result as it comes."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from sartor import InputError
from sartor.tools import destinations, terminal
from sartor.tools.batch import input_files, results_folder
from sartor.tools.batch.file_runner import FileRunner
from sartor.tools.batch.results_folder import BatchSpec, ResultsFolder
from sartor.tools.data import metadata
from sartor.tools.data.classes import Classifier
from sartor.tools.data.scaling import Scaling
from sartor.tools.loading import LoadOptions, rereadable


@dataclass(frozen=True)
class Failure:
    file: str
    error: str


@dataclass(frozen=True)
class BatchReport:
    """The totals of a batch. The field names are the keys of `sartor batch --json`."""

    output: str
    files: int
    done: int
    skipped: int  # the files that an earlier run had finished
    failed: Sequence[Failure]
    seconds: float


def run_batch(
    model_file: Path,
    options: LoadOptions,
    folder: Path,
    output: Path,
    *,
    scaling: Scaling | None,
    labels: Path | None,
    top: int | None,
    overwrite: bool,
    scheduler: str | None,
) -> BatchReport:
    """Runs the model on each file in `folder` that has no result in `output` yet."""
    not_inputs = [output, model_file, *destinations.weight_files(model_file)]
    items = input_files.find(folder, excluded=[*not_inputs, *([labels] if labels else [])])
    if scheduler is not None and options.threads is None:
        options = replace(options, threads=1)  # a Dask worker runs one task on each of its cores
    source = rereadable(model_file)
    model = options.load(source)
    embedded = metadata.read(source, model)
    classify = Classifier(model.outputs, labels, embedded.labels, top)
    # These keys are saved in batch.json, and a message names those that have changed.
    settings = {
        "model": results_folder.model_digest(source),
        "folder": str(folder.resolve()),
        "--labels": classify.file and results_folder.digest(classify.file.data),
        "--top": classify.top,
        "--mean or --std": scaling and [scaling.mean, scaling.std],
        "--backends": options.backends,
        "--precision": options.precision,
    }
    batch = BatchSpec(settings, items, model_file, labels, [each.name for each in model.outputs])
    runner = FileRunner(model, scaling, embedded.scalings)
    with results_folder.open_folder(output, batch, overwrite) as results:
        return _run_pending(runner, classify, results, scheduler)


def _run_pending(
    runner: FileRunner, classify: Classifier, results: ResultsFolder, scheduler: str | None
) -> BatchReport:
    """Runs the files that have no result yet, with a progress bar. A failed file stops no other."""
    start, items, pending, failed = time.perf_counter(), results.batch.items, results.pending, []
    remarks: dict[str, None] = {}
    if scheduler is None:
        outcomes = runner.run_locally(pending)
    else:
        from sartor.tools.batch import dask_cluster

        outcomes = dask_cluster.run_on_cluster(
            scheduler, runner, pending, str(results.folder.resolve())
        )
    console, skipped = Console(stderr=True), len(items) - len(pending)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, disable=not console.is_terminal)
    # Rich before 14.3 prints an empty line at the end of a bar, even of a disabled one.
    with nullcontext() if progress.disable else progress, closing(outcomes):
        bar = progress.add_task("", total=len(items), completed=skipped)
        for item, outcome in outcomes:
            if not isinstance(outcome, str):
                # Labels that do not fit the model would fail every file, so they end the batch.
                classes = classify(outcome)
                remarks |= {each.remark: None for each in classes if each.remark}
                try:
                    results.save(item, outcome, classes)
                except InputError as error:
                    outcome = str(error)
            if isinstance(outcome, str):
                results.fail(item, outcome)
                failed.append(Failure(item.name, outcome))
                line = terminal.printable(f"{item.name}: {outcome}")
                console.print(Text.assemble(("failed: ", "red"), line), soft_wrap=True)
            progress.advance(bar)
    for remark in remarks:
        terminal.warn(remark)
    seconds = time.perf_counter() - start
    return BatchReport(
        str(results.folder), len(items), len(pending) - len(failed), skipped, failed, seconds
    )
