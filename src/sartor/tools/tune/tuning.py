"""Tunes a model's OpenCL kernels by loading it with tuning on, and shows the progress."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import sartor
from sartor.backends.opencl.tuning.tuner import Outcome, listening
from sartor.runtime.signature import Shapes, is_open
from sartor.support import cache
from sartor.tools import terminal
from sartor.tools.data import inputs, synthetic
from sartor.tools.loading import LoadOptions, rereadable


def tune_model(
    model_file: Path,
    options: LoadOptions,
    shapes: Shapes,
    input_files: Sequence[str] | None,
    tuning: str,
) -> list[Outcome]:
    """Returns a result for each kernel that was tuned now. The back end caches the fastest."""
    disk_cache = cache.current()
    if not disk_cache.is_writable():
        folder = disk_cache.folder
        cause = "it is off" if folder is None else f"{folder} cannot be written"
        raise sartor.InputError(f"the results are kept in the cache, but {cause}; set SARTOR_CACHE")
    load = functools.partial(options.load, rereadable(model_file), shapes=shapes)
    return _with_progress(load, input_files, tuning)


def _with_progress(
    load: Callable[..., sartor.Model], input_files: Sequence[str] | None, tuning: str
) -> list[Outcome]:
    """Loads the model twice: without tuning to count its kernels for the bar, and then with it."""
    results: list[Outcome | None] = []
    console, columns = Console(stderr=True), (BarColumn(), MofNCompleteColumn())
    hidden = not console.is_terminal
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=hidden) as progress:
        bar = progress.add_task("", total=None)
        with listening(results.append), load() as model:
            _compile_whole_model(model, input_files)
        progress.update(bar, total=len(results))

        def on_result(outcome: Outcome | None) -> None:
            results.append(outcome)
            progress.advance(bar)

        with listening(on_result), load(tuning=tuning) as model:
            _compile_whole_model(model, input_files)
    return [*filter(None, results)]


def _compile_whole_model(model: sartor.Model, input_files: Sequence[str] | None) -> None:
    """Compiles the model for its inputs, and checks that some layer runs on `opencl`.

    A model with branches, loops or sizes that follow its data is also run, since the layers that
    depend on those may be compiled only then.
    """
    if not input_files and (info := next(filter(is_open, model.inputs), None)) is not None:
        raise sartor.InputError(
            f"input {info.name!r} is {terminal.tensor_type(info)}, with sizes left open; "
            "give the sizes to tune for with --shape"
        )
    feeds = inputs.prepare(model, synthetic.read_or_generate(model, input_files))
    if (latest := model._engine.latest) is None or latest.loaded.executable.sites:
        with synthetic.noted_in_errors(feeds):
            model.run(inputs.arrays(feeds))
    if all(each.backend != "opencl" for each in model.placement):
        raise sartor.InputError("no layer runs on opencl; put it first in --backends")
