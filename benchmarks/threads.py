"""What threads cost: the CPU time of a paced inference, and the time of a run with too many.

It needs Linux. Prints Markdown.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import sartor
from benchmarks import corpus, report
from benchmarks.engines import Sartor
from sartor.support.cores import allowed_cores, usable_cores

FRAMES_A_SECOND = 30
TURN_SECONDS = 0.5  # several of a quota's periods
TOO_MANY = 16
CALLERS = 8

Turn = Callable[[], float]


def loaded(entry: corpus.Entry, **options) -> Callable[[], object]:
    run = partial(sartor.load(entry.fetch(), **options).run, entry.arrays())
    run()
    return run


def medians(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """They alternate, so that a slow spell of the machine hits all."""
    found = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in found) for name in turns}


def paced(run: Callable[[], object]) -> float:
    """The process's CPU seconds for each frame."""
    frames = max(round(FRAMES_A_SECOND * TURN_SECONDS), 1)
    begun, used = time.perf_counter(), time.process_time()
    for frame in range(1, frames + 1):
        run()
        time.sleep(max(begun + frame / FRAMES_A_SECOND - time.perf_counter(), 0))
    return (time.process_time() - used) / frames


def flat_out(run: Callable[[], object], callers: int = 1) -> float:
    """Mean seconds for each run, since a median would hide the pauses that a quota forces."""
    begun = time.perf_counter()

    def count(_: int) -> int:
        runs = 0
        while not runs or time.perf_counter() < begun + TURN_SECONDS:
            run()
            runs += 1
        return runs

    with ThreadPoolExecutor(callers) as pool:
        runs = sum(pool.map(count, range(callers)))
    return (time.perf_counter() - begun) / runs


def keep_on(cores: set[int]) -> None:
    """Every thread of this process, as `taskset -a -p` does."""
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(task.name), cores)


@contextmanager
def one_core():
    before = allowed_cores()
    keep_on({min(before)})
    try:
        yield
    finally:
        keep_on(before)


@contextmanager
def one_cores_quota(own: Path):
    """`own` is this process's control group, of either version."""
    group = Path(tempfile.mkdtemp(prefix="sartor-", dir=own))
    try:
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text("100000 100000")
        else:
            (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (own / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def ratios(entry: corpus.Entry, confinement, rounds: int) -> list[float]:
    """To the default count: too many threads, and a model from before the confinement."""
    earlier = loaded(entry)
    with confinement:
        runs = {"right": loaded(entry), "many": loaded(entry, threads=TOO_MANY), "earlier": earlier}
        times = medians({name: partial(flat_out, run) for name, run in runs.items()}, rounds)
    return [times[name] / times["right"] for name in ("many", "earlier")]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__)
    parser.add_argument("names", nargs="*", help="models or groups (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each case (default: 5)")
    parser.add_argument("--cgroup", type=Path, help="this process's, in which to set a CPU quota")
    options = parser.parse_intermixed_args(arguments)
    cores, costs, slowdowns = usable_cores(), [], []
    settings = {"1 thread": {"threads": 1}, "Default": {}, "`spin=False`": {"spin": False}}
    for entry in corpus.select(options.names):
        turns = {name: partial(paced, loaded(entry, **each)) for name, each in settings.items()}
        turns["Idle"] = partial(paced, lambda: None)
        costs.append(
            [entry.name, *(f"{x * 1e3:.2f}" for x in medians(turns, options.rounds).values())]
        )
        del turns

        run, many = loaded(entry), loaded(entry, threads=TOO_MANY)
        turns = {"right": partial(flat_out, run), "many": partial(flat_out, many)}
        times = medians(turns | {"callers": partial(flat_out, run, CALLERS)}, options.rounds)
        row = [times[name] / times["right"] for name in ("many", "callers")]
        row += ratios(entry, one_core(), options.rounds)
        if options.cgroup:
            row += ratios(entry, one_cores_quota(options.cgroup), options.rounds)
        slowdowns.append([entry.name, *(f"{x:.2f}" for x in row)])
    many = f"`threads={TOO_MANY}`"
    cases = [many, f"{CALLERS} callers", f"One core, {many}", "One core, set after the load"]
    cases += [f"Quota, {many}", "Quota, set after the load"] * bool(options.cgroup)
    print(
        report.conditions([Sartor], cores),
        report.table(
            f"CPU time of a frame at {FRAMES_A_SECOND} a second (ms)",
            ["Model", *settings, "Idle"],
            costs,
        ),
        report.table("Time of a run, to that with the right count", ["Model", *cases], slowdowns),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
