"""The flags of `sartor tune`. Its work is done in `sartor.tools.tune`."""

from typing import TYPE_CHECKING, Annotated

import typer

import sartor
from sartor.cli import flags
from sartor.support import cache
from sartor.tools import terminal
from sartor.tools.loading import LoadOptions

if TYPE_CHECKING:
    from sartor.backends.opencl.tuning.tuner import Outcome


def tune(
    model_file: flags.ModelFile,
    input_files: flags.InputFiles = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Try 64 kernels for each layer, instead of 8.")
    ] = False,
    shapes: flags.Shapes = None,
    backends: Annotated[
        str, typer.Option(metavar="A,B", help="In order of preference, as it will be loaded.")
    ] = "opencl,cpu,reference",
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Time OpenCL kernels for a model's layers, and keep the fastest in the cache."""
    if "opencl" not in (names := flags.backend_names(backends)):
        raise sartor.InputError("only OpenCL kernels are tuned, so --backends must list opencl")
    from sartor.tools.tune.tuning import tune_model

    options = LoadOptions(names, None, device, precision)
    tuning = "exhaustive" if exhaustive else "rapid"
    outcomes = tune_model(model_file, options, flags.shapes(shapes), input_files, tuning)
    if as_json:
        terminal.show_json({"layers": outcomes})
    elif outcomes:
        headers = ["layer", "tried", "refused", "before", "after"]
        terminal.table(headers, map(_row, outcomes), numeric=headers[1:])
        terminal.say(f"Kept in {cache.current().folder}. Later loads use them without being asked.")
    else:
        terminal.say("Nothing is left to tune.")


def _row(outcome: "Outcome") -> list[object]:
    times = (outcome.guessed_ns, outcome.best_ns)
    shown = ["-" if each is None else f"{each / 1e3:.1f} us" for each in times]
    return [outcome.layer, outcome.tried, outcome.refused, *shown]
