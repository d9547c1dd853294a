"""Measures a model's load time, latency, throughput and memory, for `sartor bench`."""

from __future__ import annotations

import array
import multiprocessing
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sartor import Arena, Model, Placement, SartorError
from sartor.ir import Array
from sartor.tools import placement, terminal
from sartor.tools.data import inputs, synthetic
from sartor.tools.loading import LoadOptions

_SECONDS = 2.0
_FEWEST_RUNS = 10
_WARM_UP_RUNS = 2  # after the first
PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_UNTHREADED = {"opencl", "reference"}  # these back ends ignore the thread count


@dataclass(frozen=True)
class Benchmark:
    """The model, the inputs and the options that are the same in every configuration."""

    source: Path | bytes
    input_files: Sequence[str] | None
    shapes: Any
    device: str | None
    precision: str
    runs: int | None


@dataclass(frozen=True)
class Configuration:
    """One list of back ends at one thread count, and what was measured with it.

    The field names are the keys of `sartor bench --json`. If `error` is set, nothing was measured.
    """

    backends: Sequence[str]
    threads: int | None  # None if none of its back ends has a thread count
    error: str | None = None
    inputs: Sequence[inputs.InputSummary] = ()
    layers: Mapping[str, int] = field(default_factory=dict)  # how many each back end runs
    fallbacks: Sequence[Placement] = ()
    load_seconds: float | None = None
    first_run_seconds: float | None = None
    runs: int = 0
    latency_seconds: Mapping[str, float] = field(default_factory=dict)
    runs_per_second: float | None = None
    arenas: Sequence[Arena] = ()
    resident_bytes: int | None = None  # of the whole process, after the runs
    peak_resident_bytes: int | None = None

    @property
    def title(self) -> str:
        return ",".join(self.backends) + f", {self.threads} thread(s)" * bool(self.threads)


def measure_all(
    benchmark: Benchmark, backend_lists: Sequence[tuple[str, ...]], threads: Sequence[int]
) -> list[Configuration]:
    """Measures each list of back ends at each thread count.

    If there are several configurations, each runs in a new process, so that it pays for its own
    imports and its memory is counted apart.
    """
    wanted = dict.fromkeys(
        (names, None if _UNTHREADED.issuperset(names) else count)
        for names in backend_lists
        for count in threads
    )
    unmeasured = [Configuration(names, count) for names, count in wanted]
    return (
        [_measure(benchmark, *unmeasured)]
        if len(unmeasured) == 1
        else [_measure_in_subprocess(benchmark, each) for each in unmeasured]
    )


def _measure_in_subprocess(benchmark: Benchmark, unmeasured: Configuration) -> Configuration:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_subprocess_main, benchmark, unmeasured).result()
    except SartorError as error:
        return replace(unmeasured, error=str(error))
    except BrokenExecutor:
        return replace(
            unmeasured, error="its process died, perhaps in a driver or for lack of memory"
        )


def _subprocess_main(benchmark: Benchmark, unmeasured: Configuration) -> Configuration:
    warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
    return _measure(benchmark, unmeasured)


def _measure(benchmark: Benchmark, unmeasured: Configuration) -> Configuration:
    start = time.perf_counter()
    options = LoadOptions(
        unmeasured.backends, unmeasured.threads, benchmark.device, benchmark.precision
    )
    model = options.load(benchmark.source, shapes=benchmark.shapes)
    load_seconds = time.perf_counter() - start
    sources = synthetic.read_or_generate(model, benchmark.input_files)
    start = time.perf_counter()
    feeds = inputs.prepare(model, sources)  # a model with open dimensions compiles here
    loaded, arrays = time.perf_counter(), inputs.arrays(feeds)
    with synthetic.noted_in_errors(feeds):
        model.run(arrays)
    first_run_seconds = time.perf_counter() - loaded

    times = _latencies(model, arrays, benchmark.runs)
    resident, peak = resident_bytes()
    return replace(
        unmeasured,
        inputs=inputs.summarise(feeds),
        layers=placement.count_by_backend(model.placement),
        fallbacks=[each for each in model.placement if each.reason],
        load_seconds=load_seconds + loaded - start,
        first_run_seconds=first_run_seconds,
        runs=len(times),
        latency_seconds={name: float(np.percentile(times, at)) for name, at in PERCENTILES.items()},
        runs_per_second=len(times) / sum(times),
        arenas=model.arenas,
        resident_bytes=resident,
        peak_resident_bytes=peak,
    )


def _latencies(model: Model, arrays: Mapping[str, Array], runs: int | None) -> Sequence[float]:
    """Warms the model up, and returns the seconds that each further run takes."""
    for _ in range(_WARM_UP_RUNS):
        model.run(arrays)
    times = array.array("d")  # a list of a million floats would inflate the measured memory
    deadline = time.perf_counter() + (0 if runs else _SECONDS)
    while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.run(arrays)
        times.append(time.perf_counter() - start)
    return times


def resident_bytes(status: Path = Path("/proc/self/status")) -> tuple[int | None, int | None]:
    """Returns the resident memory of this process now and at its peak, or None where unknown.

    On Linux it reads /proc, since `getrusage` would count the parent's peak too.
    """
    try:
        fields = dict(line.split(":", 1) for line in status.read_text("latin-1").splitlines())
        now, peak = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
    except (OSError, KeyError, ValueError):
        if sys.platform == "darwin":
            import resource

            return None, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return None, None
    return now, peak
