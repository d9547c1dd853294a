"""Tries files in forked workers, each file under a cap on memory and on time."""

import os
import resource
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

from tools.faults.trial import described

CRASHED, HUNG, STRAY = "crashed", "hung", "raised another error"
_BATCH = 100  # files for one worker, if it lives
_PATIENCE = 30  # seconds on the clock for each of CPU time, to catch a wait that never ends


def outcomes(
    attempt: Callable[[int], str], count: int, memory_bytes: int, cpu_seconds: float
) -> Iterator[tuple[str, str]]:
    """For each number, what `attempt` gave or how it failed, and the details of a failure.

    A worker may map `memory_bytes` beyond what this process has.
    """
    done = 0
    while done < count:
        reading, writing = os.pipe()
        numbers = range(done, min(done + _BATCH, count))
        if (worker := os.fork()) == 0:
            _work(attempt, numbers, writing, memory_bytes, cpu_seconds)
        os.close(writing)
        with os.fdopen(reading) as lines:
            found = [line.rstrip("\n").partition("\t")[::2] for line in lines]
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        if len(found) < len(numbers):
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            found.append((HUNG if -code in (signal.SIGPROF, signal.SIGALRM) else CRASHED, cause))
        done += len(found)
        yield from found


def _work(
    attempt: Callable[[int], str], numbers: range, pipe: int, memory_bytes: int, seconds: float
) -> NoReturn:
    try:
        most = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        warnings.simplefilter("error", RuntimeWarning)
        for each in (signal.SIGPROF, signal.SIGALRM):
            signal.signal(each, signal.SIG_DFL)
        for number in numbers:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, seconds * _PATIENCE)
            try:
                line = attempt(number)
            except Exception as error:  # noqa: BLE001
                line = f"{STRAY}\t{described(error)}"
            os.write(pipe, f"{line}\n".encode())
    finally:
        os._exit(1)
