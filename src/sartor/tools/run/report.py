"""Runs a model once, and sums up its outputs.

The field names of the dataclasses here are the keys of `sartor run --json`.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sartor import Placement, TensorInfo
from sartor.ir import Array
from sartor.tools import destinations
from sartor.tools.data import array_files, inputs, metadata
from sartor.tools.data.classes import Classes, Classifier
from sartor.tools.data.scaling import Scaling
from sartor.tools.loading import LoadOptions, rereadable

_MOST_VALUES = 10  # a larger output is shown by its range and mean


@dataclass(frozen=True)
class OutputSummary:
    """The values of a small output, or the range and mean of a large one, after dequantizing."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dequantized: bool
    values: Sequence[Any] | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None


@dataclass(frozen=True)
class RunReport:
    inputs: Sequence[inputs.InputSummary]
    layers: Sequence[Placement]
    seconds: float
    outputs: Sequence[OutputSummary]
    classes: Sequence[Classes]


def run_once(
    model_file: Path,
    options: LoadOptions,
    input_files: Sequence[str] | None,
    scaling: Scaling | None,
    labels: Path | None,
    top: int | None,
    output_file: Path | None,
) -> tuple[RunReport, bool]:
    """Runs the model on the input files, and saves its outputs if there is a file for them.

    It returns the report, and whether the labels in it came from the model's own metadata.
    """
    destinations.check([output_file], model_file, [*inputs.possible_paths(input_files), labels])
    source = rereadable(model_file)
    model = options.load(source)
    if output_file is not None:
        array_files.check_destination(output_file, len(model.outputs))
    embedded = metadata.read(source, model)
    sources = inputs.read(model.inputs, input_files or [])
    feeds = inputs.prepare(model, sources, scaling, embedded.scalings)

    start = time.perf_counter()
    outputs = model.run(inputs.arrays(feeds))
    seconds = time.perf_counter() - start
    if output_file is not None:
        array_files.write_arrays(output_file, outputs)

    classify = Classifier(model.outputs, labels, embedded.labels, top)
    classes = classify(outputs)
    summaries = [_summarise(info, outputs[info.name]) for info in model.outputs]
    report = RunReport(inputs.summarise(feeds), model.placement, seconds, summaries, classes)
    return report, classify.uses_model_labels


def _summarise(info: TensorInfo, output: Array) -> OutputSummary:
    head = info.name, str(output.dtype), output.shape, info.quantization is not None
    array = output if info.quantization is None else info.dequantize(output)
    if array.size <= _MOST_VALUES or array.dtype.kind not in "biuf":
        return OutputSummary(*head, array.ravel()[:_MOST_VALUES].tolist())
    with np.errstate(invalid="ignore"):
        mean = array.mean(dtype=np.float64)
    return OutputSummary(*head, None, float(array.min()), float(array.max()), float(mean))
