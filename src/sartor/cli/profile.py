"""`sartor profile`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor.cli import loading
from sartor.tools import destinations, terminal
from sartor.tools.data import inputs, samples


def profile(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    shape: loading.Shapes = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs to time.", show_default="a second's worth"),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Show only the slowest layers, slowest first."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace that Perfetto opens.")
    ] = None,
    armnn: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the profile in Arm NN's JSON form.")
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Time each layer, against what the device can do."""
    from sartor.runtime.loading import parsed_source
    from sartor.support.atomic_write import replacing
    from sartor.tools.explanation import Explained
    from sartor.tools.profile import render, report, trace_events

    destinations.check([trace, armnn], model_file, inputs.possible_paths(input_files))
    names, options = loading.choices(backends, threads, device, precision)
    explained = Explained(parsed_source(model_file), names, options, loading.shapes(shape))
    feeds = inputs.prepare(explained.model, samples.sources(explained.model, input_files))
    with samples.owning_up(feeds):
        events = report.record(explained, samples.arrays(feeds), runs)
    if trace is not None:
        with replacing(trace) as file:
            file.write(trace_events.perfetto_json(events).encode())
    if armnn is not None:
        from sartor.compat.pyarmnn.profiling import profile_json

        with replacing(armnn) as file:
            file.write(profile_json(events).encode())

    found = report.summarise(explained, events, samples.described(feeds), top)
    if as_json:
        terminal.show_json(found)
        return
    render.show(found)
    for path in filter(None, (trace, armnn)):
        terminal.say(f"Saved to {path}")
