"""`sartor run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import files, inputs, loading, metadata, results, samples, terminal
from sartor.cli.labels import LabelFile
from sartor.cli.scaling import Scaling


def run(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Class names, as lines of text or as JSON."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Classes to show.", show_default="5 with labels"),
    ] = None,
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
    model = loading.load(model_file, backends, threads, device, precision)
    if output is not None:
        files.check_destination(output, len(model.outputs))
    own = metadata.read(model_file, model)
    sources = inputs.read(model.inputs, input_files or [])
    feeds = inputs.prepare(model, sources, scaling, own.scalings)

    start = time.perf_counter()
    outputs = model.run(samples.arrays(feeds))
    elapsed = time.perf_counter() - start
    if output is not None:
        files.write_arrays(output, outputs)

    count, classes = top or results.DEFAULT_TOP, []
    if are_own := labels is None and bool(own.labels):
        for info in model.outputs:
            if info.name in own.labels:
                found = results.labelled(info, outputs[info.name], own.labels[info.name], count)
                classes += [found] if found else []
    elif labels is not None or top is not None:
        file = LabelFile(str(labels), files.read_bytes(labels)) if labels else None
        classes = [results.best_classes(model.outputs, outputs, file, count)]
    summaries = results.summaries(model.outputs, outputs)

    if as_json:
        report = {"inputs": samples.described(feeds), "layers": model.placement, "seconds": elapsed}
        terminal.show_json(report | {"outputs": summaries, "classes": classes})
        return
    inputs.show(feeds)
    loading.show_placement(model)
    terminal.say(f"Time: {terminal.duration(elapsed)} for this first run")
    results.show_outputs(summaries)
    if output is not None:
        terminal.say(f"Saved to {output}")
    for each in classes:
        results.show_classes(each, are_own, len(outputs) > 1)
