"""Sartor on OpenCL beside PyTorch with cuDNN, on one NVIDIA card. It needs torch and torchvision.

PyTorch has batch norm folded, `cudnn.benchmark` on and TF32 off, and replays a CUDA graph in the
faster of its two memory formats. Each time is of one inference and the wait for its end.
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import sartor
from benchmarks import corpus, report, torch_models
from benchmarks.measure import latencies

TOLERANCES = {"single": 1e-4, "half": 1e-2}  # relative, against PyTorch in float64
BATCHES = (1, 32)
QUANTIZED = "mobilenet_v2_224_int8"
HEADLINE = ("mobilenet_v2", "resnet50")  # the models in the geometric means
HEADERS = (
    *("Model", "Batch", "Sartor ms", "PyTorch ms", "Speed"),
    *("Sartor from host", "PyTorch from host", "Sartor error", "PyTorch error", "Load s"),
)

Call = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    on_device: Call
    from_host: Call  # takes a NumPy array and gives one
    result: np.ndarray


def sartor_contender(model: sartor.Model, x: np.ndarray) -> Contender:
    import pyopencl.array

    assert {layer.backend for layer in model.placement} == {"opencl"}
    source = pyopencl.array.to_device(model.queue, x)
    (target,) = model.run(source).values()
    np.testing.assert_array_equal(*model.run(x).values(), target.get())
    return Contender(lambda: model.run(source, out=target), lambda: model.run(x), target.get())


def torch_contenders(module: torch.nn.Module, x: np.ndarray, precision: str) -> Iterator[Contender]:
    dtype = torch.float16 if precision == "half" else torch.float32
    for layout in [torch.contiguous_format] + [torch.channels_last] * (x.ndim == 4):
        network = copy.deepcopy(module).to("cuda", dtype, memory_format=layout)
        source = torch.from_numpy(x).to("cuda", memory_format=layout)
        yield _captured(network, source.to(dtype) if x.dtype.kind == "f" else source, x)


def _captured(network: torch.nn.Module, source: torch.Tensor, x: np.ndarray) -> Contender:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # cuDNN makes its choices here
        for _ in range(3):
            network(source)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        target = network(source)

    def on_device(network: object = network) -> None:  # the graph does not hold the weights
        graph.replay()
        torch.cuda.synchronize()

    def from_host() -> np.ndarray:
        source.copy_(torch.from_numpy(x).to("cuda"))
        graph.replay()
        return target.cpu().numpy()

    return Contender(on_device, from_host, from_host())


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))


def milliseconds(contenders: list[Contender], rounds: int) -> list[tuple[float, float]]:
    """For each: on the device, and from the host."""
    calls = [call for each in contenders for call in (each.on_device, each.from_host)]
    times = [1e3 * each for each in latencies(dict(enumerate(calls)), rounds).values()]
    return list(zip(times[::2], times[1::2], strict=True))


def compare(name: str, batch: int, precision: str, load: Callable[..., sartor.Model], rounds: int):
    """A row of the table, and Sartor's speed as a multiple of PyTorch's."""
    module, x = torch_models.make(name), torch_models.example(name, batch)
    source = torch.from_numpy(x).cuda()
    wide = copy.deepcopy(module).to("cuda", torch.float64)
    expected = wide(source.double() if x.dtype.kind == "f" else source).cpu().numpy()
    with tempfile.TemporaryDirectory() as folder:
        torch_models.export(module, x, file := Path(folder) / "model.onnx")
        start = time.perf_counter()
        model = load(file, precision=precision)
        load_seconds = time.perf_counter() - start
    contenders = [sartor_contender(model, x), *torch_contenders(module, x, precision)]
    own_error, *errors = (relative_error(each.result, expected) for each in contenders)
    if not all(each < TOLERANCES[precision] for each in (own_error, *errors)):
        raise SystemExit(f"{name} is wrong: Sartor by {own_error}, PyTorch by {errors}")
    own, *theirs = milliseconds(contenders, rounds)
    best, best_from_host = map(min, zip(*theirs, strict=True))
    times = [f"{each:.3f}" for each in (own[0], best, own[1], best_from_host)]
    row = [name, str(batch), *times[:2], f"{best / own[0]:.2f}", *times[2:]]
    return [*row, f"{own_error:.0e}", f"{max(errors):.0e}", f"{load_seconds:.1f}"], best / own[0]


def quantized_row(load: Callable[..., sartor.Model], rounds: int) -> list[str]:
    (entry,) = corpus.select([QUANTIZED])
    (x,) = entry.arrays()
    own = sartor_contender(load(entry.fetch()), x)
    (expected,) = sartor.load(entry.fetch(), backends=["reference"]).run(x).values()
    np.testing.assert_array_equal(own.result, expected)
    return [QUANTIZED, *(f"{each:.3f}" for each in milliseconds([own], rounds)[0])]


@torch.no_grad()
def main() -> None:
    known = [*torch_models.MODELS, QUANTIZED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=known, help=f"of {', '.join(known)}")
    parser.add_argument("--tuning", choices=["rapid", "exhaustive"])
    parser.add_argument("--device", default="nvidia", help="the card's name or index in OpenCL")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    load = functools.partial(
        sartor.load, backends=["opencl"], device=given.device, tuning=given.tuning
    )

    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}. {versions}. Tuning: {given.tuning}.\n")
    for precision in TOLERANCES:
        cases = [(name, n) for name in given.models if name != QUANTIZED for n in BATCHES]
        results = [compare(*each, precision, load, given.rounds) for each in cases]
        print(report.table(f"Precision {precision}", HEADERS, [row for row, _ in results]), "\n")
        if speeds := [speed for row, speed in results if row[0] in HEADLINE]:
            print(f"Geometric mean of the image models: {statistics.geometric_mean(speeds):.2f}\n")
    if QUANTIZED in given.models:
        row = quantized_row(load, given.rounds)
        print(report.table("Quantized, and exact", ("Model", "Sartor ms", "From host"), [row]))


if __name__ == "__main__":
    main()
