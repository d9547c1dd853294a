"""`sartor run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import loading
from sartor.tools import destinations, placement, terminal
from sartor.tools.data import array_files, classes, inputs, metadata, samples
from sartor.tools.data.scaling import Scaling
from sartor.tools.run import report as results


def run(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    labels: loading.Labels = None,
    top: loading.Top = None,
    mean: loading.Mean = None,
    std: loading.Std = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz or .npy."),
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Run a model once, and show or save its outputs."""
    scaling = Scaling.from_flags(mean, std)
    destinations.check([output], model_file, [*inputs.possible_paths(input_files), labels])
    source = loading.rereadable(model_file)
    model = loading.load(source, backends, threads, device, precision)
    if output is not None:
        array_files.check_destination(output, len(model.outputs))
    own = metadata.read(source, model)
    sources = inputs.read(model.inputs, input_files or [])
    feeds = inputs.prepare(model, sources, scaling, own.scalings)

    start = time.perf_counter()
    outputs = model.run(samples.arrays(feeds))
    elapsed = time.perf_counter() - start
    if output is not None:
        array_files.write_arrays(output, outputs)

    classify = classes.Classifier(model.outputs, labels, own.labels, top)
    found, fed = classify(outputs), samples.described(feeds)
    summaries = results.summaries(model.outputs, outputs)

    if as_json:
        report = {"inputs": fed, "layers": model.placement, "seconds": elapsed}
        terminal.show_json(report | {"outputs": summaries, "classes": found})
        return
    samples.show(fed)
    placement.show(model.placement)
    terminal.say(f"Time: {terminal.duration(elapsed)} for this first run")
    results.show_outputs(summaries)
    if output is not None:
        terminal.say(f"Saved to {output}")
    for each in found:
        classes.show(each, classify.uses_own, len(outputs) > 1)
