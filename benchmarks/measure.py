"""Latency, taken in turns, and the costs of starting, taken in a fresh process."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import psutil

from benchmarks.engines import Engine, Job

TURN_SECONDS = 0.1
REST_SECONDS = 0.1  # for the threads of the engine before to stop spinning
FEWEST_CALLS = 3


def latencies(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. They alternate, so that a slow spell of the machine hits all."""
    turns = [{name: _turn(call) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in turns) for name in contenders}


def _turn(call: Callable[[], object]) -> float:
    time.sleep(REST_SECONDS)
    call()  # brings its weights back into the caches
    stamps = [time.perf_counter()]
    while len(stamps) <= FEWEST_CALLS or stamps[-1] - stamps[0] < TURN_SECONDS:
        call()
        stamps.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(stamps))


@dataclass(frozen=True)
class Footprint:
    load_seconds: float  # from before the engine is imported until its first result
    resident_bytes: int  # of the whole process, after a few runs


def footprint(engine: type[Engine], job: Job) -> Footprint:
    """Measured in a new interpreter, which has imported NumPy and no engine."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_own_footprint, engine, job).result()


def _own_footprint(engine: type[Engine], job: Job) -> Footprint:
    start = time.perf_counter()
    run = engine(job)
    run()
    load_seconds = time.perf_counter() - start
    for _ in range(FEWEST_CALLS):
        run()
    return Footprint(load_seconds, psutil.Process().memory_info().rss)
