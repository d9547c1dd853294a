"""`sartor bench`."""

import time
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import typer

from sartor import InputError, Model, TensorInfo
from sartor.cli import inputs, loading, terminal
from sartor.ir import Array

_SECONDS = 2.0
_FEWEST_RUNS = 10
_WARM_UP_RUNS = 3
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def bench(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs to time.", show_default="2 seconds' worth"),
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
) -> None:
    """Measure a model's load time, latency and working memory."""
    start = time.perf_counter()
    model = loading.load(model_file, backends, threads, device, precision)
    load_time = time.perf_counter() - start
    sources = inputs.read(model.inputs, input_files or [], _made_up)
    start = time.perf_counter()
    feeds = inputs.prepare(model, sources)  # a model with open dimensions compiles here
    load_time += time.perf_counter() - start

    inputs.show(feeds)
    loading.show_placement(model)
    terminal.say(f"Load: {terminal.duration(load_time)}")
    for arena in model.arenas:
        terminal.say(f"Arena ({arena.memory}): {terminal.size(arena.nbytes)}")
    times = _latencies(model, {name: feed.array for name, feed in feeds.items()}, runs)
    terminal.say(f"Latency of {len(times)} runs:")
    row = [terminal.duration(each) for each in np.percentile(times, list(_PERCENTILES.values()))]
    terminal.table(list(_PERCENTILES), [row], numeric=list(_PERCENTILES))


def _made_up(info: TensorInfo) -> inputs.Source:
    """A batch of one. Wide integers are often indices, and zero is an index into anything."""
    if not all(isinstance(size, int) for size in info.shape[1:]):
        raise InputError(
            f"input {info.name!r} is {terminal.tensor_type(info)}, with sizes left open; "
            "give a file of the size to measure"
        )
    shape = [size if isinstance(size, int) else 1 for size in info.shape]
    random = np.random.default_rng(0)
    if info.dtype.kind == "f":
        return inputs.Source("noise", random.random(shape).astype(info.dtype))
    if info.dtype in (np.uint8, np.int8):
        return inputs.Source("noise", random.integers(0, 256, shape).astype(info.dtype))
    return inputs.Source("zeros", np.zeros(shape, info.dtype))


def _latencies(model: Model, arrays: Mapping[str, Array], runs: int | None) -> list[float]:
    for _ in range(_WARM_UP_RUNS):
        model.run(arrays)
    times: list[float] = []
    deadline = time.perf_counter() + (0 if runs else _SECONDS)
    while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.run(arrays)
        times.append(time.perf_counter() - start)
    return times
