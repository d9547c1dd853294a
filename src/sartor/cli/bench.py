"""`sartor bench`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from sartor.cli import loading
from sartor.runtime.options import checked_options
from sartor.tools import terminal


def bench(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    shape: loading.Shapes = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs to time.", show_default="2 seconds' worth"),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="In order of preference. Repeat the flag to measure several lists.",
            show_default="cpu,reference",
        ),
    ] = None,
    threads: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N,N", help="Thread counts to measure.", show_default="the usable cores"
        ),
    ] = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Measure load time, latency, throughput and memory."""
    from sartor.tools.bench import render, report

    given: Sequence[str | None] = backends or (None,)
    lists = [tuple(loading.backend_names(each)) for each in given]
    loading.check_device(device, [name for names in lists for name in names])
    source = loading.rereadable(model_file)
    job = report.Job(source, input_files, loading.shapes(shape), device, precision, runs)
    found = report.measure_all(job, lists, _counts(threads or ()))
    if as_json:
        terminal.show_json({"configurations": found})
    else:
        render.show(found)
    if failed := [each for each in found if each.error]:
        terminal.complain("\n".join(f"{each.title}: {each.error}" for each in failed))
        raise typer.Exit(1)


def _counts(texts: Sequence[str]) -> list[int]:
    """Those that will run, since `load` cuts a count to the cores."""
    try:
        counts = [int(word) for text in texts for word in text.split(",")]
    except ValueError:
        raise typer.BadParameter(
            "give whole numbers, as in 1,2,4", param_hint="--threads"
        ) from None
    fitting = [checked_options(each).threads for each in counts] or [checked_options(None).threads]
    if max(counts, default=0) > max(fitting):
        terminal.warn(f"only {max(fitting)} thread(s) can run at once, so larger counts are cut")
    return fitting
