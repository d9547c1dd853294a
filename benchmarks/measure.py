"""Latency, taken in turns."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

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
