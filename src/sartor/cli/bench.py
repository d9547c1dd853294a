"""The flags of `sartor bench`. Its work is done in `sartor.tools.bench`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from sartor.cli import flags
from sartor.runtime.options import checked_options
from sartor.tools import terminal
from sartor.tools.loading import rereadable


def bench(
    model_file: flags.ModelFile,
    input_files: flags.InputFiles = None,
    shape: flags.Shapes = None,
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
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Measure load time, latency, throughput and memory."""
    from sartor.tools.bench import render, report

    given: Sequence[str | None] = backends or (None,)
    backend_lists = [tuple(flags.backend_names(each)) for each in given]
    flags.check_device(device, [name for names in backend_lists for name in names])
    source = rereadable(model_file)
    benchmark = report.Benchmark(source, input_files, flags.shapes(shape), device, precision, runs)
    configurations = report.measure_all(benchmark, backend_lists, _thread_counts(threads or ()))
    if as_json:
        terminal.show_json({"configurations": configurations})
    else:
        render.show(configurations)
    if failed := [each for each in configurations if each.error]:
        terminal.show_error("\n".join(f"{each.title}: {each.error}" for each in failed))
        raise typer.Exit(1)


def _thread_counts(texts: Sequence[str]) -> list[int]:
    """Parses --threads, and caps each count at the usable cores, as `sartor.load` will."""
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
