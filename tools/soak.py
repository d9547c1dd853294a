"""Runs small models for long, and fails unless memory, threads and open files stay flat.

Each trial has a process of its own. Prints Markdown.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import psutil

import sartor
from benchmarks import report
from sartor.support import file_contents
from tests.frontends.tflite.writer import Options, Writer

WARM_UP = 0.5  # of a trial: by then every bounded store is full
SAMPLES = 10  # after that
CALLERS = 4
Step = Callable[[int], object]


class Usage(NamedTuple):
    resident_kib: int
    python_blocks: int
    mappings: int
    threads: int
    files: int


ALLOWED = Usage(resident_kib=512, python_blocks=200, mappings=8, threads=0, files=0)


def usage() -> Usage:
    gc.collect()
    sys._clear_type_cache()  # which keeps some thousands of names alive
    process = psutil.Process()
    return Usage(
        process.memory_info().rss // 1024,
        sys.getallocatedblocks(),
        len(process.memory_maps(grouped=False)) if hasattr(process, "memory_maps") else 0,
        process.num_threads(),
        process.num_fds(),
    )


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def onnx_file(graph: str, **weights: np.ndarray) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model.SerializeToString()


def convolution() -> bytes:
    graph = """g (float[1, 3, h, w] x) => (float[1, 16, 1, 1] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, k)  b = Relu(a)  y = GlobalAveragePool(b) }"""
    return onnx_file(graph, k=noise(16, 3, 3, 3))


def look_ups() -> bytes:
    graph = """g (int64[2] at, int64 trips) => (float[2, 8] y) {
        rows = Gather(table, at)
        y = Loop(trips, , rows) <body = b (int64 i, bool on, float[2, 8] v) =>
            (bool on, float[2, 8] w) { w = Tanh(v) }> }"""
    return onnx_file(graph, table=noise(10, 8))


def dense(seed: int) -> bytes:
    """Its weights are large enough to be mapped from the cache, and to be shared among threads."""
    graph = "g (float[n, 512] x) => (float[n, 520] y) { y = MatMul(x, w) }"
    return onnx_file(graph, w=noise(512, 520, seed=seed))


def running_sum() -> bytes:
    writer = Writer()
    (place,) = writer.operator(
        "VAR_HANDLE", [], ["RESOURCE"], Options("VarHandle", shared_name="v")
    )
    x = writer.input("x", (8,))
    writer.operator("ASSIGN_VARIABLE", [place, x], [])
    (held,) = writer.operator("READ_VARIABLE", [place], [np.float32])
    return writer.finish(writer.operator("ADD", [held, x], [np.float32]))


@contextmanager
def inferences(backend: str) -> Iterator[Step]:
    """Every way to run, failures included. Each result must equal its first."""
    files = convolution(), look_ups(), running_sum()
    plain, looping, stateful = (sartor.load(each, backends=[backend]) for each in files)
    watched = sartor.load(files[0], backends=[backend], profiler=sartor.Profiler(100))
    picture, x, stream = noise(1, 3, 24, 24), noise(8), stateful.stream()
    out = np.empty((1, 16, 1, 1), np.float32)

    def failing() -> dict:
        with suppress(sartor.InputError):
            looping.run([[1, 10], 1])
            raise AssertionError("an index that is out of range went unnoticed")
        return {}

    ways = [
        lambda: plain.run(picture),
        lambda: plain.run({"x": picture}, out),
        lambda: plain.run_async(picture).result(),
        lambda: watched.run(picture),
        lambda: looping.run([[1, 9], 3]),
        lambda: stateful.run(x),
        lambda: stream.run(x),
        failing,
    ]
    firsts = [[array.tobytes() for array in way().values()] for way in ways]

    def step(number: int) -> None:
        way = number % len(ways)
        assert [array.tobytes() for array in ways[way]().values()] == firsts[way]

    yield step


@contextmanager
def loads(backend: str) -> Iterator[Step]:
    """Half are closed and half dropped. No other model keeps their kernels or workers.

    The dense ones count as large, so their files stay open and their weights are mapped.
    """
    jobs = [
        (convolution(), noise(1, 3, 24, 24)),
        (look_ups(), [[1, 9], 2]),
        (running_sum(), noise(8)),
    ]

    def step(number: int) -> None:
        path.write_bytes(dense(number if number % 5 == 4 else 0))
        source, inputs = [*jobs, *[(path, noise(1, 512))] * 2][number % 5]
        model = sartor.load(source, backends=[backend])
        model.run(inputs)
        if number % 2:
            model.close()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(file_contents, "LARGE", 2**20),
        patch("sartor.runtime.cache.weights.MOST_UNMAPPED_BYTES", 0),
    ):
        path = Path(folder, "dense.onnx")
        yield step


@contextmanager
def shapes(backend: str) -> Iterator[Step]:
    """None comes twice. The largest comes first, since an arena grows to fit."""
    model, picture = sartor.load(convolution(), backends=[backend]), noise(1, 3, 48, 48)
    sizes = np.random.default_rng(0).permutation(40 * 40)
    model.run(picture)

    def step(number: int) -> None:
        height, width = divmod(int(sizes[number]), 40)
        model.run(picture[:, :, : 8 + height, : 8 + width])

    yield step


@dataclass(frozen=True)
class Trial:
    work: Callable
    count: int
    backend: str
    has_cache: bool


def growth(trial: Trial) -> tuple[Usage, Usage]:
    """The usage after warm-up, and its change from then to the end."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CALLERS) as callers:
        os.environ["SARTOR_CACHE"] = folder if trial.has_cache else "off"
        os.environ["SARTOR_CACHE_SIZE"] = "20M"  # so that entries are dropped too
        lanes = CALLERS if trial.work is inferences else 1
        with trial.work(trial.backend) as step:
            ends = np.linspace(trial.count * WARM_UP, trial.count, SAMPLES).astype(int).tolist()
            samples = np.ones((SAMPLES, len(Usage._fields)), np.int64)
            usage()
            for row, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
                parts = np.array_split(np.arange(first, end), lanes)
                list(callers.map(lambda part: any(map(step, map(int, part))), parts))
                samples[row] = usage()
    start, end = samples[:3].max(0), samples[-3:].min(0)  # allocators go up and down
    return Usage(*start.tolist()), Usage(*(end - start).tolist())


def trials() -> list[Trial]:
    counts = {inferences: 200_000, loads: 500, shapes: 1000}
    on_opencl = {inferences: 20_000, loads: 100, shapes: 600}
    settings = [("cpu", True, counts), ("cpu", False, counts), ("opencl", True, on_opencl)]
    return [
        Trial(work, count, backend, has_cache)
        for backend, has_cache, each in settings
        for work, count in each.items()
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.soak", description=__doc__)
    parser.add_argument("words", nargs="*", help="back ends or kinds of trial (default: all)")
    words, rows, grown = set(parser.parse_args(arguments).words), [], []
    chosen = [each for each in trials() if words <= {each.backend, each.work.__name__}]
    if not chosen:
        parser.error("name cpu or opencl, and inferences, loads or shapes")
    for trial in chosen:
        name = f"{trial.count:,} {trial.work.__name__}, {trial.backend}"
        name += ", no cache" * (not trial.has_cache)
        print(name, file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            start, more = process.submit(growth, trial).result()
        rows.append([name, *(f"{a:,} {b:+,}" for a, b in zip(start, more, strict=True))])
        pairs = zip(Usage._fields, more, ALLOWED, strict=True)
        grown += [f"- {name}: {what} grew by {by}" for what, by, most in pairs if by > most]
    headers = ["Trial", "Resident KiB", "Python blocks", "Mappings", "Threads", "Open files"]
    print(
        report.table("After warm-up, and the change from then on", headers, rows), *grown, sep="\n"
    )
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
