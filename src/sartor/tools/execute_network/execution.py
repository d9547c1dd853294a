"""Runs a model, and prints the lines that scripts look for in ExecuteNetwork's output."""

import functools
import itertools
import math
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sartor import InputError, LayerOutput, Model, Profiler, TensorInfo
from sartor.compat.pyarmnn.profiling import profile_json
from sartor.compat.pyarmnn.runtime import layer_json
from sartor.ir import Array, Shape
from sartor.support.atomic_write import replacing
from sartor.tools import destinations, terminal
from sartor.tools.execute_network import setup, text_tensors

Outputs = Sequence[tuple[TensorInfo, Array]]


def execute(flags: Namespace) -> None:
    if flags.compare_with_tflite or flags.tflite_executor == "tflite":
        terminal.warn("Sartor stands in for the TFLite interpreter too; that is not run")
    _check_destinations(flags)
    begun = time.perf_counter()
    backends = setup.backends(flags.compute, flags)
    terminal.say(f"Info: Initialization time: {_since(begun):.2f} ms.")
    begun, shapes = time.perf_counter(), setup.shapes(flags)
    model = setup.load(flags, backends, shapes, debug=_watcher(flags))
    terminal.say(f"Info: Optimization time: {_since(begun):.2f} ms")
    if flags.visualize_optimized_model:
        _draw(flags, backends, shapes)
    inputs = setup.inputs(flags, model, shapes)
    count = len(model.outputs)
    written = setup.sets(flags.write_outputs_to_file, count, "-w", "output")
    expected = setup.sets(flags.compare_output, count, "-C", "output")
    for flag, given in (("-d", inputs), ("-w", written), ("-C", expected)):
        if len(given) > flags.iterations:
            terminal.warn(f"{flag} has {len(given)} sets of files; give -I {len(given)} to use all")
    others = [setup.load(flags, names, shapes) for names in _compared_backends(flags)]
    model.profiler = Profiler() if flags.event_based_profiling else None

    slowest = 0.0
    for number, arrays in zip(range(flags.iterations), itertools.cycle(inputs)):
        begun = time.perf_counter()
        results = model.run(arrays)
        slowest = max(slowest, elapsed := _since(begun))
        outputs = _shown(flags, model, results)
        errors = list(_against_files(outputs, _turn(expected, number)))
        for (info, array), path in zip(outputs, _turn(written, number), strict=False):
            text_tensors.write(path, info.name, array)
        if not flags.do_not_print_output:
            for info, array in outputs:
                print(f"{terminal.printable(info.name)}: {text_tensors.printed(array)}")
        terminal.say(f"Info: Inference time: {elapsed:.2f} ms")
        for other in others:
            pairs = zip(outputs, _shown(flags, other, other.run(arrays)), strict=True)
            errors += [_byte_error(ours, theirs) for (_, ours), (_, theirs) in pairs]
        for error in errors:
            terminal.say(f"Byte level root mean square error: {error:g}")
    if model.profiler is not None:
        print(profile_json(model.profiler.events), end="")
    if 0 < flags.threshold_time < slowest:
        threshold = f"{flags.threshold_time:g} ms"
        raise InputError(f"an inference took {slowest:.2f} ms, past the threshold of {threshold}")


def _check_destinations(flags: Namespace) -> None:
    drawing = _drawing_path(flags) if flags.visualize_optimized_model else None
    read = map(Path, [*flags.input_tensor_data, *flags.compare_output])
    written = [*map(Path, flags.write_outputs_to_file), drawing]
    destinations.check(written, Path(flags.model_path), read)


def _drawing_path(flags: Namespace) -> Path:
    model = Path(flags.model_path)
    return model.parent / f"{model.stem}.dot"


def _since(begun: float) -> float:
    return (time.perf_counter() - begun) * 1e3


def _turn(sets: Sequence[Sequence[Path]], number: int) -> Sequence[Path]:
    return sets[number % len(sets)] if sets else ()


def _shown(flags: Namespace, model: Model, results: Mapping[str, Array]) -> Outputs:
    return [
        (info, info.dequantize(results[info.name]))
        if flags.dequantize_output and info.quantization
        else (info, results[info.name])
        for info in setup.outputs(flags, model)
    ]


def _compared_backends(flags: Namespace) -> Iterator[list[str]]:
    if flags.compare_output_with_backend:
        yield setup.backends(flags.compare_output_with_backend, flags)
    if flags.compare_with_tflite:
        yield ["reference"]


def _against_files(outputs: Outputs, paths: Sequence[Path]) -> Iterator[float]:
    for (info, array), path in zip(outputs, paths, strict=False):
        kind = replace(info, dtype=array.dtype, quantization=None)
        yield _byte_error(array, text_tensors.read(path, kind, array.shape))


def _byte_error(ours: Array, theirs: Array) -> float:
    """Arm NN's measure takes each byte for a number, so for floats only 0 means anything."""
    if ours.shape != theirs.shape:
        return math.inf
    a, b = (np.frombuffer(each.tobytes(), np.uint8).astype(np.float64) for each in (ours, theirs))
    return math.sqrt(np.square(a - b).sum() / max(a.size, 1))


def _watcher(flags: Namespace) -> functools.partial[None] | None:
    folder = None
    if flags.print_intermediate_layers_to_file:
        folder = Path(tempfile.mkdtemp(prefix="ArmNNIntermediateLayerOutputs-"))
        terminal.say(f"Info: Intermediate tensors will be written to: {folder}")
    elif not flags.print_intermediate_layers:
        return None
    return functools.partial(_watch, folder, itertools.count())


def _watch(folder: Path | None, numbers: Iterator[int], output: LayerOutput) -> None:
    """Files go by number, since a layer's name may be any text."""
    if folder is None:
        print(layer_json(output))
        return
    with replacing(folder / f"{next(numbers):04}.json") as file:
        file.write(layer_json(output).encode() + b"\n")


def _draw(flags: Namespace, backends: Sequence[str], shapes: Mapping[str, Shape]) -> None:
    from sartor.tools.inspect import graphviz as drawing
    from sartor.tools.inspect import report

    found = report.examine(Path(flags.model_path), None, shapes, backends, setup.options(flags))
    with replacing(_drawing_path(flags)) as file:
        file.write(drawing.dot(found))
