"""Whole models on the CPU: latency beside LiteRT, ONNX Runtime and OpenVINO.

Prints Markdown. Exits with 1 if Sartor fails on a model, gives a wrong result, or plans an arena
that is too large.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import corpus, measure, report
from benchmarks.engines import PEERS, Engine, Job, Sartor, expected_outputs, relative_error
from sartor import SartorError

ENGINES = (Sartor, *PEERS)
ARENA_BOUND = 1.25  # times the most bytes that are alive at once


class MeasurementError(Exception):
    """Sartor has no right answer for this model, so its time would mean nothing."""


@dataclass(frozen=True)
class Result:
    model: str
    latencies: dict[str, float]
    arena_bytes: int
    peak_bytes: int
    remarks: list[str]

    @property
    def lead(self) -> float | None:
        """Sartor's speed over that of the fastest peer."""
        peers = [seconds for name, seconds in self.latencies.items() if name != Sartor.name]
        return min(peers) / self.latencies[Sartor.name] if peers else None

    @property
    def arena_ratio(self) -> float:
        return self.arena_bytes / self.peak_bytes if self.peak_bytes else 1.0


def compare(entry: corpus.Entry, options: argparse.Namespace) -> Result:
    job = Job(entry.fetch(), entry.arrays(), options.threads, options.backends)
    try:
        ours = Sartor(job)
        outputs = ours()
    except SartorError as error:
        raise MeasurementError(str(error)) from None
    expected = expected_outputs(job)
    if (distance := relative_error(outputs, expected)) > entry.tolerance:
        raise MeasurementError(f"a relative error of {distance:.1e}, over {entry.tolerance:.1e}")

    engines: list[Engine] = [ours]
    remarks = []
    for peer in (each for each in PEERS if job.path.suffix in each.suffixes):
        try:
            engine = peer(job)
            distance = relative_error(engine(), expected)
        except Exception:  # noqa: BLE001 - each peer has exception classes of its own
            remarks.append(f"{peer.name} cannot run it")
            continue
        engines.append(engine)
        if distance > entry.tolerance:
            remarks.append(f"{peer.name} is timed, but its results differ from the reference")

    return Result(
        entry.name,
        measure.latencies({engine.name: engine for engine in engines}, options.rounds),
        sum(arena.nbytes for arena in ours.model.arenas),
        sum(arena.peak_nbytes for arena in ours.model.arenas),
        remarks,
    )


def tables(results: Sequence[Result]) -> list[str]:
    names = [engine.name for engine in ENGINES]

    def row(result: Result) -> list[str]:
        times = result.latencies
        return [result.model, *(f"{times[n] * 1e3:.3f}" if n in times else "" for n in names)]

    speeds = [[*row(each), f"{each.lead:.2f}" if each.lead else ""] for each in results]
    if leads := [each.lead for each in results if each.lead]:
        mean = statistics.geometric_mean(leads)
        speeds.append(["Geometric mean", *[""] * len(names), f"{mean:.2f}"])
    arenas = [
        [
            r.model,
            f"{r.arena_bytes / 1024:.0f}",
            f"{r.peak_bytes / 1024:.0f}",
            f"{r.arena_ratio:.2f}",
        ]
        for r in results
    ]
    headers = ["Model", *names]
    return [
        report.table("Latency (ms)", [*headers, "Fastest peer / Sartor"], speeds),
        report.table("Sartor's arena (KiB)", ["Model", "Arena", "Alive at once", "Ratio"], arenas),
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help="models or groups (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for every engine (default: 1)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each engine (default: 7)")
    parser.add_argument("--backends", type=lambda text: text.split(","), help="Sartor's, as a,b")
    options = parser.parse_intermixed_args(arguments)
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    try:
        entries = corpus.select(options.names)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results, failures = [], []
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.name}", file=sys.stderr)
        try:
            results.append(compare(entry, options))
        except MeasurementError as error:
            failures.append(f"- {entry.name}: not measured: {' '.join(str(error).split())}")
    failures += [
        f"- {each.model}: the arena is over {ARENA_BOUND} times the bytes alive at once"
        for each in results
        if each.arena_ratio > ARENA_BOUND
    ]
    remarks = [f"- {each.model}: {remark}" for each in results for remark in each.remarks]
    print(report.conditions(ENGINES, options.threads), *tables(results), sep="\n\n")
    print("", *remarks, *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
