"""Takes a batch from start to end, and shows how far it is."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from sartor import InputError
from sartor.tools import terminal
from sartor.tools.batch.job import Job
from sartor.tools.batch.ledger import Ledger
from sartor.tools.data.classes import Classifier


@dataclass(frozen=True)
class Failure:
    file: str
    error: str


@dataclass(frozen=True)
class Report:
    """The fields' names are those of the JSON."""

    output: str
    files: int
    done: int
    skipped: int
    failed: Sequence[Failure]
    seconds: float


def run(job: Job, classify: Classifier, ledger: Ledger, scheduler: str | None) -> Report:
    start, items, left, failed = time.perf_counter(), ledger.batch.items, ledger.left, []
    remarks: dict[str, None] = {}
    if scheduler is None:
        outcomes = job.run_here(left)
    else:
        from sartor.tools.batch import cluster

        outcomes = cluster.run_there(scheduler, job, left, str(ledger.folder.resolve()))
    console, skipped = Console(stderr=True), len(items) - len(left)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, disable=not console.is_terminal)
    # Rich before 14.3 prints an empty line at the end of a bar, even of a disabled one.
    with nullcontext() if progress.disable else progress, closing(outcomes):
        bar = progress.add_task("", total=len(items), completed=skipped)
        for item, outcome in outcomes:
            if not isinstance(outcome, str):
                classes = classify(outcome)  # labels that do not fit would fail every file
                remarks |= {each.remark: None for each in classes if each.remark}
                try:
                    ledger.save(item, outcome, classes)
                except InputError as error:
                    outcome = str(error)
            if isinstance(outcome, str):
                ledger.fail(item, outcome)
                failed.append(Failure(item.name, outcome))
                line = terminal.printable(f"{item.name}: {outcome}")
                console.print(Text.assemble(("failed: ", "red"), line), soft_wrap=True)
            progress.advance(bar)
    for remark in remarks:
        terminal.warn(remark)
    seconds = time.perf_counter() - start
    return Report(str(ledger.folder), len(items), len(left) - len(failed), skipped, failed, seconds)
