"""How the time of an image model grows with ten times the batch, and ten times the pixels.

Prints Markdown. The three sizes take turns in one run.
"""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import replace

import sartor
from benchmarks import corpus, measure, report
from benchmarks.engines import Sartor

SIZES = ("As it is", "10 times the batch", "10 times the pixels")


def shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The pixels grow five times in height and twice in width, so that all strides still fit."""
    height = 1 if shape[3] < shape[1] else 2
    larger = list(shape)
    larger[height : height + 2] = 5 * shape[height], 2 * shape[height + 1]
    return [shape, (10 * shape[0], *shape[1:]), tuple(larger)]


def row(entry: corpus.Entry, threads: int, rounds: int) -> list[str]:
    (image,), runs = entry.inputs, {}
    for size, shape in zip(SIZES, shapes(image.shape), strict=True):
        try:
            model = sartor.load(entry.fetch(), shapes=[shape], threads=threads)
        except sartor.InputError:  # the file has the size in a reshape
            continue
        arrays = replace(entry, inputs=(replace(image, shape=shape),)).arrays()
        runs[size] = functools.partial(model.run, arrays)
    times = measure.latencies(runs, rounds)
    growth = (f"{times[size] / times[SIZES[0]]:.1f}" if size in times else "" for size in SIZES[1:])
    return [entry.name, f"{times[SIZES[0]] * 1e3:.2f}", *growth]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="+", help="models that take one image")
    parser.add_argument("--threads", type=int, default=1, help="(default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each size (default: 5)")
    options = parser.parse_intermixed_args(arguments)
    rows = [row(each, options.threads, options.rounds) for each in corpus.select(options.names)]
    headers = ["Model", f"{SIZES[0]} (ms)", *SIZES[1:]]
    table = report.table("Time, as a multiple of the first", headers, rows)
    print(report.conditions([Sartor], options.threads), table, sep="\n\n")


if __name__ == "__main__":
    main()
