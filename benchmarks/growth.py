"""How the CPU time and the memory of a load grow, from 1,000 layers to 10,000.

Each load is in a forked process, with the cache off, after a small one of the same kind has
imported and compiled all that it can.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import helper

import sartor
from benchmarks import report
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer

node = helper.make_node


def _noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-0.2, 0.2, shape).astype(np.float32)


def _onnx(
    nodes: Sequence[object], weights: dict[str, np.ndarray], outputs: Sequence[str] = ("y",)
) -> bytes:
    return onnx_model(nodes, {"t0": (1, 8, 4, 3)}, outputs, weights).SerializeToString()


def _steps(count: int) -> Iterator[tuple[int, str, str]]:
    return ((n, f"t{n}", f"t{n + 1}" if n + 1 < count else "y") for n in range(count))


def dense_chain(count: int) -> bytes:
    """TFLite: a chain of fully connected layers"""
    writer, options = Writer(), Options("FullyConnected", fused_activation_function="RELU")
    x = writer.input("x", (1, 16))
    for n in range(count):
        operands = [x, writer.constant(_noise(n, 16, 16)), writer.constant(_noise(n, 16))]
        (x,) = writer.operator("FULLY_CONNECTED", operands, [np.float32], options)
    return writer.finish([x])


def residual_blocks(count: int) -> bytes:
    """ONNX: residual blocks of convolutions"""
    nodes, weights = [], {}
    for n, before, after in _steps(count // 3):
        weights[f"w{n}"] = _noise(n, 8, 8, 3, 3)
        nodes.append(node("Conv", [before, f"w{n}"], [f"c{n}"], pads=[1] * 4))
        nodes += [node("Relu", [f"c{n}"], [f"r{n}"]), node("Add", [f"r{n}", before], [after])]
    return _onnx(nodes, weights)


def fan(count: int) -> bytes:
    """ONNX: readers of one tensor, all alive at once"""
    half = count // 2
    weights = {f"w{n}": _noise(n, 3, 3) for n in range(half)}
    nodes = [node("MatMul", ["t0", f"w{n}"], [f"m{n}"]) for n in range(half)]
    nodes += [node("Max", [x, f"m{half - 1 - n}"], [y]) for n, x, y in _steps(half)]
    return _onnx(nodes, weights)


def many_outputs(count: int) -> bytes:
    """ONNX: a chain in which every layer is an output"""
    nodes = [node(("Abs", "Neg")[n % 2], [before], [after]) for n, before, after in _steps(count)]
    return _onnx(nodes, {}, [each.output[0] for each in nodes])


def wide_concatenation(count: int) -> bytes:
    """ONNX: one concatenation of all the other layers"""
    weights = {f"w{n}": _noise(n, 3) for n in range(count)}
    nodes = [node("Add", ["t0", f"w{n}"], [f"a{n}"]) for n in range(count)]
    return _onnx([*nodes, node("Concat", [x.output[0] for x in nodes], ["y"], axis=2)], weights)


def folded_chain(count: int) -> bytes:
    """ONNX: a chain of constants, which folds away"""
    nodes = [node("Max", [f"w{n}", f"w{n}"], [f"w{n + 1}"]) for n in range(count - 1)]
    nodes.append(node("Add", ["t0", f"w{count - 1}"], ["y"]))
    return _onnx(nodes, {"w0": _noise(0, 8, 4, 3)})


KINDS = (dense_chain, residual_blocks, fan, many_outputs, wide_concatenation, folded_chain)


def _load(kind: Callable[[int], bytes], data: bytes) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which the most that was ever resident grew."""
    small = sartor.load(kind(60), threads=1)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    model = sartor.load(data, threads=1)
    seconds = time.process_time() - start
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    for each in (small, model):
        each.run(np.zeros(each.inputs[0].shape, np.float32))
    return seconds, grown / (2**20 if sys.platform == "darwin" else 2**10)


def _forked(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main(given: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(each.__name__ for each in KINDS))
    parser.add_argument("--layers", type=int, nargs=2, default=(1000, 10000))
    arguments = parser.parse_args(given)
    rows = []
    for kind in KINDS:
        if kind.__name__ in arguments.kinds or not arguments.kinds:
            found = [_forked(_load, kind, _forked(kind, count)) for count in arguments.layers]
            seconds, megabytes = zip(*found, strict=True)
            cells = [f"{each:.2f}" for each in seconds], [f"{each:.0f}" for each in megabytes]
            rows.append([kind.__doc__, *cells[0], f"{seconds[1] / seconds[0]:.1f}", *cells[1]])
    times, sizes = ([f"{unit} at {n:,}" for n in arguments.layers] for unit in ("s", "MB"))
    print(report.table("Loading", ["Model", *times, "Ratio", *sizes], rows))
    return 0


if __name__ == "__main__":
    os.environ["SARTOR_CACHE"] = "off"
    sys.exit(main())
