"""Whole models on the CPU: latency beside LiteRT, ONNX Runtime and OpenVINO.

Prints Markdown. Exits with 1 if Sartor fails on a model, gives a wrong result, or plans an arena
that is too large.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import corpus, measure, plot, report
from benchmarks.engines import PEERS, Engine, Job, Sartor, expected_outputs, relative_error
from sartor import SartorError

ENGINES = (Sartor, *PEERS)
ARENA_BOUND = 1.25  # times the most bytes that are alive at once
# On a smaller model, much of the time is an engine's cost for each call rather than its kernels.
LARGE_MODEL_SECONDS = 2e-3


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
    def rival(self) -> str | None:
        """The fastest peer."""
        return min(self.latencies.keys() - {Sartor.name}, key=self.latencies.get, default=None)

    @property
    def lead(self) -> float | None:
        return self.rival and self.latencies[self.rival] / self.latencies[Sartor.name]

    @property
    def is_large(self) -> bool:
        """Whether the fastest peer takes long enough for the model to count in the headline."""
        return self.rival is not None and self.latencies[self.rival] >= LARGE_MODEL_SECONDS

    def cells(self) -> list[str]:
        ours, rival = f"{self.latencies[Sartor.name] * 1e3:.3f}", self.rival
        if rival is None:
            return [ours, "", ""]
        return [ours, f"{rival} {self.latencies[rival] * 1e3:.3f}", f"{self.lead:.2f}"]

    @property
    def arena_ratio(self) -> float:
        return self.arena_bytes / self.peak_bytes if self.peak_bytes else 1.0


def compare(entry: corpus.Entry, threads: int, options: argparse.Namespace) -> Result:
    job = Job(entry.fetch(), entry.arrays(), threads, options.backends)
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


def _mean_cells(results: Iterable[Result]) -> list[str]:
    """Returns the three cells of a row of means: a blank, the count of models and the mean."""
    leads = [each.lead for each in results if each.lead]
    count = f"{len(leads)} model{'s' * (len(leads) != 1)}"
    return ["", count, f"{statistics.geometric_mean(leads):.2f}" if leads else ""]


def tables(results: Mapping[int, Mapping[str, Result]]) -> list[str]:
    """`results` are by thread count, and then by model."""
    firsts = {name: each for by_model in results.values() for name, each in by_model.items()}
    headers, speeds = ["Model"], {name: [name] for name in firsts}
    large_means = [f"Geometric mean, fastest peer {LARGE_MODEL_SECONDS * 1e3:g} ms or more"]
    all_means = ["Geometric mean, all models"]
    for threads, by_model in results.items():
        headers += [f"Sartor, {threads} thread{'s' * (threads > 1)}", "Fastest peer", "Ratio"]
        for name, row in speeds.items():
            row += by_model[name].cells() if name in by_model else [""] * 3
        large_means += _mean_cells(each for each in by_model.values() if each.is_large)
        all_means += _mean_cells(by_model.values())
    arenas = [
        [name, f"{r.arena_bytes / 1024:.0f}", f"{r.peak_bytes / 1024:.0f}", f"{r.arena_ratio:.2f}"]
        for name, r in firsts.items()
    ]
    return [
        report.table("Latency (ms)", headers, [*speeds.values(), large_means, all_means]),
        report.table("Sartor's arena (KiB)", ["Model", "Arena", "Alive at once", "Ratio"], arenas),
    ]


def _counts(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help="models or groups (default: all)")
    parser.add_argument("--threads", type=_counts, default=[1], help="as 1,2 (default: 1)")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the ratios in")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each engine (default: 7)")
    parser.add_argument("--backends", type=lambda text: text.split(","), help="Sartor's, as a,b")
    options = parser.parse_intermixed_args(arguments)
    if min(*options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    try:
        entries = corpus.select(options.names)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results: dict[int, dict[str, Result]] = {threads: {} for threads in options.threads}
    failures = []
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.name}", file=sys.stderr)
        try:
            for threads, by_model in results.items():
                by_model[entry.name] = compare(entry, threads, options)
        except MeasurementError as error:
            failures.append(f"- {entry.name}: not measured: {' '.join(str(error).split())}")
    everything = [each for by_model in results.values() for each in by_model.values()]
    failures += [
        f"- {each.model}: the arena is over {ARENA_BOUND} times the bytes alive at once"
        for each in everything
        if each.arena_ratio > ARENA_BOUND
    ]
    remarks = [f"- {each.model}: {remark}" for each in everything for remark in each.remarks]
    print(report.conditions(ENGINES, *options.threads), *tables(results), sep="\n\n")
    print("", *dict.fromkeys(remarks + failures), sep="\n")
    if options.plot:
        leads = {t: {n: r.lead for n, r in each.items() if r.lead} for t, each in results.items()}
        plot.draw(leads, options.plot)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
