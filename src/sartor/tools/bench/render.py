"""Prints the measurements of `sartor bench` as text."""

from collections.abc import Sequence

from sartor.tools import placement, terminal
from sartor.tools.bench.report import PERCENTILES, Configuration
from sartor.tools.data import inputs


def show(configurations: Sequence[Configuration]) -> None:
    if not (measured := [each for each in configurations if each.error is None]):
        return
    inputs.show(measured[0].inputs)
    for each in {tuple(each.backends): each for each in measured}.values():
        placement.show_counts(each.layers)
        placement.show_fallbacks(each.fallbacks)
    heads = [(",".join(each.backends), each.threads or "") for each in measured]
    for headers, cells in (
        (["load", "first run", "arenas", "resident", "peak"], _costs),
        (["runs", *PERCENTILES, "runs/s"], _speeds),
    ):
        terminal.say()
        rows = [(*head, *cells(each)) for head, each in zip(heads, measured, strict=True)]
        terminal.table(["back ends", "threads", *headers], rows, ["threads", *headers])


def _costs(each: Configuration) -> list[str]:
    """Returns the cells of the table of start-up times and memory."""
    arenas = sum(arena.nbytes + arena.scratch_nbytes for arena in each.arenas)
    sizes = (arenas, each.resident_bytes, each.peak_resident_bytes)
    times = (each.load_seconds, each.first_run_seconds)
    return [
        *(terminal.duration(seconds or 0) for seconds in times),
        *("?" if size is None else terminal.size(size) for size in sizes),
    ]


def _speeds(each: Configuration) -> list[str]:
    """Returns the cells of the table of latency and throughput."""
    latencies = map(terminal.duration, each.latency_seconds.values())
    return [str(each.runs), *latencies, f"{each.runs_per_second:.1f}"]
