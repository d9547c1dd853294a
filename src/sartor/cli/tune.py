"""`sartor tune`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import sartor
from sartor.cli import loading
from sartor.runtime.signature import is_open
from sartor.support import cache
from sartor.tools import terminal

if TYPE_CHECKING:
    from sartor.backends.opencl.tuning.tuner import Outcome


def tune(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Try 64 kernels for each layer, instead of 8.")
    ] = False,
    shapes: loading.Shapes = None,
    backends: Annotated[
        str, typer.Option(metavar="A,B", help="In order of preference, as it will be loaded.")
    ] = "opencl,cpu,reference",
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Time OpenCL kernels for a model's layers, and keep the fastest in the cache."""
    if "opencl" not in (names := loading.backend_names(backends)):
        raise sartor.InputError("only OpenCL kernels are tuned, so --backends must list opencl")
    store = cache.current()
    if not store.is_writable():
        cause = "it is off" if store.folder is None else f"{store.folder} cannot be written"
        raise sartor.InputError(f"the results are kept in the cache, but {cause}; set SARTOR_CACHE")
    load = functools.partial(
        sartor.load,
        loading.rereadable(model_file),
        backends=names,
        device=device,
        precision=precision,
        shapes=loading.shapes(shapes),
    )
    outcomes = _with_progress(load, input_files, "exhaustive" if exhaustive else "rapid")
    if as_json:
        terminal.show_json({"layers": outcomes})
    elif outcomes:
        headers = ["layer", "tried", "refused", "before", "after"]
        terminal.table(headers, map(_row, outcomes), numeric=headers[1:])
        terminal.say(f"Kept in {store.folder}. Later loads use them without being asked.")
    else:
        terminal.say("Nothing is left to tune.")


def _with_progress(
    load: Callable[..., sartor.Model], input_files: Sequence[str] | None, tuning: str
) -> "list[Outcome]":
    """A load without tuning counts the kernels first."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from sartor.backends.opencl.tuning.tuner import listening

    heard: list[Outcome | None] = []
    console, columns = Console(stderr=True), (BarColumn(), MofNCompleteColumn())
    hidden = not console.is_terminal
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=hidden) as progress:
        bar = progress.add_task("", total=None)
        with listening(heard.append), load() as model:
            _reach_every_part(model, input_files)
        progress.update(bar, total=len(heard))

        def hear(outcome: "Outcome | None") -> None:
            heard.append(outcome)
            progress.advance(bar)

        with listening(hear), load(tuning=tuning) as model:
            _reach_every_part(model, input_files)
    return [*filter(None, heard)]


def _reach_every_part(model: sartor.Model, input_files: Sequence[str] | None) -> None:
    """What follows a branch, a loop or a shape that depends on values is compiled only in a run."""
    from sartor.tools.data import inputs, samples

    if not input_files and (info := next(filter(is_open, model.inputs), None)) is not None:
        raise sartor.InputError(
            f"input {info.name!r} is {terminal.tensor_type(info)}, with sizes left open; "
            "give the sizes to tune for with --shape"
        )
    feeds = inputs.prepare(model, samples.sources(model, input_files))
    if any(stage.cut for stage in model._engine.latest):
        with samples.owning_up(feeds):
            model.run(samples.arrays(feeds))
    if all(each.backend != "opencl" for each in model.placement):
        raise sartor.InputError("no layer runs on opencl; put it first in --backends")


def _row(outcome: "Outcome") -> list[object]:
    times = (outcome.guessed_ns, outcome.best_ns)
    shown = ["-" if each is None else f"{each / 1e3:.1f} us" for each in times]
    return [outcome.layer, outcome.tried, outcome.refused, *shown]
