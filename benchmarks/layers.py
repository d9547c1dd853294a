"""Five layers, each alone on several MB, beside the same operator in LiteRT and ONNX Runtime."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

import sartor
from benchmarks import measure, report
from benchmarks.engines import Job, LiteRT, OnnxRuntime, Sartor, relative_error
from tests.frontends.tflite.writer import Options, Writer

ENGINES = (Sartor, LiteRT, OnnxRuntime)
F16, F32, U8, I8 = map(np.dtype, ("float16", "float32", "uint8", "int8"))
SHAPES = {"NHWC": (4, 112, 112, 64), "NCHW": (4, 64, 112, 112)}
CHANNELS = 64


@dataclass(frozen=True)
class Operator:
    """A peer's operator. It reads the result of the one before, and then these constants."""

    name: str
    constants: Sequence[np.ndarray] = ()
    options: dict = field(default_factory=dict)
    table: str = ""  # of TFLite's options


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    build: Callable
    litert: Sequence[Operator] = ()
    onnx: Operator | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}"


def noise(shape: Sequence[int], dtype: np.dtype, seed: int = 0) -> np.ndarray:
    random = np.random.default_rng(seed)
    if dtype.kind == "f":
        return random.uniform(-2, 2, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def stored(dtype: np.dtype, scale: float = 0.03, steps: int = 120) -> sartor.Quantization | None:
    """Its zero point lies `steps` above the type's lowest value."""
    if dtype.kind == "f":
        return None
    return sartor.Quantization((scale,), (int(np.iinfo(dtype).min) + steps,))


def batch_norm(layout: str, dtype: np.dtype) -> Case:
    """TFLite has no such operator: its converter writes a multiplication and an addition."""
    gamma, beta, mean, variance = (noise([CHANNELS], dtype, seed) + 2.5 for seed in range(4))
    statistics = {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
    factor = gamma / np.sqrt(variance + 1e-5)
    pair = [
        Operator("MUL", [factor], table="Mul"),
        Operator("ADD", [beta - mean * factor], table="Add"),
    ]
    return Case(
        f"Batch normalization {layout}",
        SHAPES[layout],
        dtype,
        lambda net, x: net.batch_norm(x, **statistics, layout=layout),
        pair if layout == "NHWC" else (),
        Operator("BatchNormalization", list(statistics.values())) if layout == "NCHW" else None,
    )


def splitter(layout: str, dtype: np.dtype) -> Case:
    """The parts are the model's outputs, so every engine has to copy them."""
    axis, sizes = layout.index("C"), np.array([16, 48])
    return Case(
        f"Splitter {layout} channels",
        SHAPES[layout],
        dtype,
        lambda net, x: net.split(x, sizes, axis),
        [Operator("SPLIT_V", [np.int32(sizes), np.array(axis, "i4")], {"num_splits": 2}, "SplitV")],
        Operator("Split", [np.int64(sizes)], {"axis": axis}),
    )


def softmax(shape: tuple[int, ...], axis: int, dtype: np.dtype) -> Case:
    return Case(
        f"Softmax {list(shape)} axis {axis}",
        shape,
        dtype,
        lambda net, x: net.softmax(x, axis, quantization=stored(dtype, 1 / 256, 0)),
        [Operator("SOFTMAX", (), {"beta": 1.0}, "Softmax")] if axis == -1 else (),
        Operator("Softmax", (), {"axis": axis}) if dtype.kind == "f" else None,
    )


def prelu(layout: str, dtype: np.dtype) -> Case:
    alpha = noise([CHANNELS] if layout == "NHWC" else [CHANNELS, 1, 1], dtype)

    def build(net: sartor.Network, x: sartor.Tensor) -> sartor.Tensor:
        slopes = net.constant(alpha, quantization=stored(dtype))
        return net.prelu(x, slopes, quantization=stored(dtype, 0.06))

    return Case(
        f"PReLU {layout}",
        SHAPES[layout],
        dtype,
        build,
        [Operator("PRELU", [alpha])] if layout == "NHWC" else (),
        Operator("PRelu", [alpha]) if dtype.kind == "f" else None,
    )


def pool(function: str, window: int | None, stride: int, layout: str, dtype: np.dtype) -> Case:
    """Without a window it pools the whole image."""
    taps = window or SHAPES["NHWC"][1]
    geometry = {"stride_h": stride, "stride_w": stride, "filter_height": taps, "filter_width": taps}
    theirs = Operator(f"{function.upper()}_POOL_2D", (), geometry | {"padding": "VALID"}, "Pool2D")
    attributes = {"kernel_shape": [taps] * 2, "strides": [stride] * 2} if window else {}
    node = Operator(f"{'' if window else 'Global'}{function.title()}Pool", (), attributes)
    extent = f"{taps}x{taps} stride {stride}" if window else "global"
    return Case(
        f"Pooling {function} {extent} {layout}",
        SHAPES[layout],
        dtype,
        lambda net, x: net.pool(function, x, window, stride=stride, layout=layout),
        [theirs] if layout == "NHWC" else (),
        node if layout == "NCHW" else None,
    )


def cases() -> Iterator[Case]:
    yield from (batch_norm(*each) for each in [("NCHW", F32), ("NCHW", F16), ("NHWC", F32)])
    yield from (splitter(layout, dtype) for layout in SHAPES for dtype in (F32, U8))
    yield from (softmax((3200, 1000), -1, dtype) for dtype in (F32, U8, I8))
    yield softmax((150_000, 21), -1, F32)
    yield softmax(SHAPES["NCHW"], 1, F32)
    yield from (prelu("NHWC", dtype) for dtype in (F32, U8, I8))
    yield prelu("NCHW", F32)
    for function, window, stride in [("max", 3, 2), ("average", 3, 1), ("average", None, 1)]:
        yield pool(function, window, stride, "NCHW", F32)
        yield from (pool(function, window, stride, "NHWC", dtype) for dtype in (F32, U8, I8))
    yield pool("max", 3, 2, "NCHW", U8)
    yield pool("l2", 2, 2, "NHWC", F32)


def tflite_file(case: Case, outputs: Sequence[sartor.TensorInfo]) -> bytes:
    writer = Writer()
    results = [writer.input("x", case.shape, case.dtype, quantization=stored(case.dtype))]
    for each in case.litert:
        inputs = results + [
            writer.constant(array, quantization=stored(case.dtype) if array.itemsize == 1 else None)
            for array in each.constants
        ]
        made = [writer.tensor(y.dtype, y.shape, quantization=y.quantization) for y in outputs]
        options = Options(each.table, **each.options) if each.table else None
        results = writer.operator(each.name, inputs, made, options)
    return writer.finish(results)


def onnx_file(case: Case, outputs: Sequence[sartor.TensorInfo]) -> bytes:
    helper, kind = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(case.dtype)
    constants = [
        onnx.numpy_helper.from_array(a, f"c{n}") for n, a in enumerate(case.onnx.constants)
    ]
    sources, targets = ["x", *(each.name for each in constants)], [each.name for each in outputs]
    graph = helper.make_graph(
        [helper.make_node(case.onnx.name, sources, targets, **case.onnx.options)],
        "layer",
        [helper.make_tensor_value_info("x", kind, case.shape)],
        [helper.make_tensor_value_info(each.name, kind, each.shape) for each in outputs],
        constants,
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def agree(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    """The engines round differently, so stored values may be one step apart."""
    if ours[0].dtype.kind == "f":
        return relative_error(ours, theirs) <= (2e-3 if ours[0].dtype == F16 else 1e-4)
    alike = [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    return alike and all(
        abs(a.astype(int) - b).max() <= 1 for a, b in zip(ours, theirs, strict=True)
    )


def contenders(case: Case, options: argparse.Namespace, folder: Path) -> dict[str, Callable]:
    net = sartor.Network()
    made = case.build(net, net.input("x", case.shape, case.dtype, quantization=stored(case.dtype)))
    for each in made if isinstance(made, list) else [made]:
        net.output(each)
    job = functools.partial(Job, arrays=[noise(case.shape, case.dtype)], threads=options.threads)
    engines = [Sartor(job(net, backends=options.backends))]
    for peer, has_it, write in [
        (LiteRT, case.litert, tflite_file),
        (OnnxRuntime, case.onnx, onnx_file),
    ]:
        if has_it:
            path = folder / f"layer{peer.suffixes[0]}"
            path.write_bytes(write(case, engines[0].model.outputs))
            engines.append(peer(job(path)))
    return {each.name: each for each in engines}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows that have all of these")
    parser.add_argument("--threads", type=int, default=1, help="for every engine (default: 1)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each engine (default: 7)")
    parser.add_argument("--backends", type=lambda text: text.split(","), default=["cpu"])
    options = parser.parse_intermixed_args(arguments)
    chosen = [c for c in cases() if all(word.lower() in str(c).lower() for word in options.words)]
    if min(options.threads, options.rounds) < 1 or not chosen:
        parser.error("--threads and --rounds must be 1 or more, and some row must have the words")

    rows, failures = [], []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            engines = contenders(case, options, Path(folder))
            ours, *peers = engines.values()
            if differing := [each.name for each in peers if not agree(ours(), each())]:
                failures.append(
                    f"- {case}: not measured: it differs from {' and '.join(differing)}"
                )
                continue
            seconds = measure.latencies(engines, options.rounds)
        times = [f"{seconds[e.name] * 1000:.2f}" if e.name in seconds else "" for e in ENGINES]
        lead = min(seconds[each.name] for each in peers) / seconds[Sartor.name]
        rows.append([str(case), *times, f"{lead:.2f}"])
    headers = ["Layer", *(each.name for each in ENGINES), "Fastest peer / Sartor"]
    table = report.table("Latency of one layer (ms)", headers, rows)
    print(report.conditions(ENGINES, options.threads), "", table, "", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
