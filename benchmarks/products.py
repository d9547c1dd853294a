"""Large float products, in stacks of a transformer's feed-forward blocks, as shares of the peak."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from benchmarks import measure, report
from benchmarks.engines import Engine, Job, OnnxRuntime, OpenVino, Sartor, relative_error
from sartor.backends.cpu import CpuBackend, peak
from sartor.backends.interface import Options
from sartor.backends.peaks import Arithmetic

PEERS = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
# The rows, the width, and the width inside a block.
SHAPES = {
    "ViT-B": (197, 768, 3072),
    "DINOv2-S": (257, 384, 1536),
    "Whisper-tiny": (1500, 384, 1536),
    "SmolLM2-135M": (512, 576, 1536),
    "MiniLM-200": (200, 384, 1536),
    "MiniLM-20": (20, 384, 1536),
}
# A stack ends at either of these. Its weights then come from beyond the second-level cache.
MOST_WEIGHTS, MOST_MACS = 2**24, 2 * 10**9
RUNS_A_TURN = 4


def stack(blocks: int, width: int, inner: int) -> onnx.ModelProto:
    """Each block is `x + gelu(x @ up + bias) @ down`. The number of rows is open."""
    body = "".join(
        f"a{n} = MatMul(x{n}, up{n})  b{n} = Add(a{n}, bias{n})  c{n} = Gelu(b{n})"
        f"  d{n} = MatMul(c{n}, down{n})  x{n + 1} = Add(x{n}, d{n})  "
        for n in range(blocks)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]>'
        f"stack (float[rows, {width}] x0) => (float[rows, {width}] x{blocks}) {{ {body} }}"
    )
    random = np.random.default_rng(0)
    for n in range(blocks):
        for name, shape in {"up": (width, inner), "bias": (inner,), "down": (inner, width)}.items():
            values = (random.random(shape, np.float32) - 0.5) / shape[0] ** 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{name}{n}"))
    return model


def seconds_of(engine: Engine) -> list[float]:
    time.sleep(measure.REST_SECONDS)
    stamps = [time.perf_counter()]
    for _ in range(RUNS_A_TURN):
        engine()
        stamps.append(time.perf_counter())
    return np.diff(stamps).tolist()


def row(name: str, kinds: Sequence[type[Engine]], threads: int, rounds: int) -> list[str]:
    rows, width, inner = SHAPES[name]
    weights = 2 * width * inner
    blocks = max(min(MOST_WEIGHTS, MOST_MACS // rows) // weights, 1)
    x = np.random.default_rng(1).standard_normal((rows, width), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(stack(blocks, width, inner), path := Path(folder, "stack.onnx"))
        engines = [kind(Job(path, [x], threads, ["cpu"])) for kind in kinds]
        ours, *others = (each() for each in engines)
    if any(relative_error(ours, theirs) > 1e-4 for theirs in others):
        raise SystemExit(f"the engines' results for {name} differ")
    backend, rates, times = CpuBackend(Options(threads)), [], [[] for _ in engines]
    for _ in range(rounds):
        rates.append(peak.measure(backend, Arithmetic.FLOAT32))
        for engine, seconds in zip(engines, times, strict=True):
            seconds += seconds_of(engine)
    at_peak = blocks * rows * weights / max(rates)
    shares = (f"{at_peak / min(x):.0%} ({at_peak / statistics.median(x):.0%})" for x in times)
    return [name, f"{rows} x {width} x {inner}", *shares]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.products", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SHAPES)} (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for every engine (default: 1)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each engine (default: 7)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args(arguments)
    if min(options.threads, options.rounds) < 1 or not SHAPES.keys() >= set(options.names):
        parser.error("--threads and --rounds must be 1 or more, and the names must be known")
    kinds = [Sartor, *(PEERS[each] for each in options.peers)]
    rows = [row(name, kinds, options.threads, options.rounds) for name in options.names or SHAPES]
    headers = ["Model", "Rows x width x inner width", *(each.name for each in kinds)]
    table = report.table("Share of the peak, in the fastest run (and the median)", headers, rows)
    print(report.conditions(kinds, options.threads), "", table, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
