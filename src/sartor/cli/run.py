"""`sartor run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import files, inputs, loading, metadata, results, terminal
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
    mean: Annotated[
        str | None,
        typer.Option(metavar="M", help="A pixel becomes (pixel - M) / S. One number, or R,G,B."),
    ] = None,
    std: Annotated[
        str | None,
        typer.Option(metavar="S", help="If it is below 1, pixels count from 0 to 1, not to 255."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz or .npy."),
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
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
    outputs = model.run({name: feed.array for name, feed in feeds.items()})
    elapsed = time.perf_counter() - start
    if output is not None:
        files.write_arrays(output, outputs)

    inputs.show(feeds)
    loading.show_placement(model)
    terminal.say(f"Time: {terminal.duration(elapsed)} for this first run")
    results.show_outputs(model.outputs, outputs)
    if output is not None:
        terminal.say(f"Saved to {output}")
    count = top or results.DEFAULT_TOP
    if labels is None and own.labels:
        for info in model.outputs:
            if info.name in own.labels:
                results.show_labelled(info, outputs[info.name], own.labels[info.name], count)
    elif labels is not None or top is not None:
        file = LabelFile(str(labels), files.read_bytes(labels)) if labels else None
        results.show_classes(model.outputs, outputs, file, count)
