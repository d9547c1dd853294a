"""What `sartor bench` measures. The fields' names are those of its JSON."""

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

import sartor
from sartor import Arena, Model, Placement, SartorError
from sartor.ir import Array
from sartor.runtime.options import takes_device
from sartor.tools import placement, terminal
from sartor.tools.data import inputs, samples

_SECONDS = 2.0
_FEWEST_RUNS = 10
_WARM_UP_RUNS = 2  # after the first
PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_UNTHREADED = {"opencl", "reference"}


@dataclass(frozen=True)
class Job:
    source: Path | bytes
    input_files: Sequence[str] | None
    shapes: Any
    device: str | None
    precision: str
    runs: int | None


@dataclass(frozen=True)
class Configuration:
    """With an `error`, it has no figures."""

    backends: Sequence[str]
    threads: int | None  # None where its back ends take no such number
    error: str | None = None
    inputs: Sequence[samples.Fed] = ()
    layers: Mapping[str, int] = field(default_factory=dict)  # by back end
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
    job: Job, lists: Sequence[tuple[str, ...]], threads: Sequence[int]
) -> list[Configuration]:
    """Of several, each has a new process, so that its memory and its imports are its own."""
    wanted = dict.fromkeys(
        (names, None if _UNTHREADED.issuperset(names) else count)
        for names in lists
        for count in threads
    )
    asked = [Configuration(names, count) for names, count in wanted]
    return [_measure(job, *asked)] if len(asked) == 1 else [_apart(job, each) for each in asked]


def _apart(job: Job, asked: Configuration) -> Configuration:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_in_new_process, job, asked).result()
    except SartorError as error:
        return replace(asked, error=str(error))
    except BrokenExecutor:
        return replace(asked, error="its process died, perhaps in a driver or for lack of memory")


def _in_new_process(job: Job, asked: Configuration) -> Configuration:
    warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
    return _measure(job, asked)


def _measure(job: Job, asked: Configuration) -> Configuration:
    start = time.perf_counter()
    model = sartor.load(
        job.source,
        backends=asked.backends,
        threads=asked.threads,
        device=job.device if takes_device(asked.backends) else None,
        precision=job.precision,
        shapes=job.shapes,
    )
    load_seconds = time.perf_counter() - start
    sources = samples.sources(model, job.input_files)
    start = time.perf_counter()
    feeds = inputs.prepare(model, sources)  # a model with open dimensions compiles here
    loaded, arrays = time.perf_counter(), samples.arrays(feeds)
    with samples.owning_up(feeds):
        model.run(arrays)
    first_run_seconds = time.perf_counter() - loaded

    times = _latencies(model, arrays, job.runs)
    resident, peak = resident_bytes()
    return replace(
        asked,
        inputs=samples.described(feeds),
        layers=placement.counted(model.placement),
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
    for _ in range(_WARM_UP_RUNS):
        model.run(arrays)
    times = array.array("d")  # a list of a small model's million runs would show in its memory
    deadline = time.perf_counter() + (0 if runs else _SECONDS)
    while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.run(arrays)
        times.append(time.perf_counter() - start)
    return times


def resident_bytes(status: Path = Path("/proc/self/status")) -> tuple[int | None, int | None]:
    """Now, and at most so far. On Linux, `getrusage` would count the parent's peak too."""
    try:
        fields = dict(line.split(":", 1) for line in status.read_text("latin-1").splitlines())
        now, peak = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
    except (OSError, KeyError, ValueError):
        if sys.platform == "darwin":
            import resource

            return None, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return None, None
    return now, peak
