"""`sartor inspect`."""

from typing import Annotated

import typer

from sartor import InputError, SartorError
from sartor.cli import loading
from sartor.tools import terminal


def inspect(
    model_file: loading.ModelFile,
    input_files: loading.InputFiles = None,
    shape: loading.Shapes = None,
    dot: Annotated[bool, typer.Option("--dot", help="Print the graph for Graphviz.")] = False,
    asm: Annotated[
        bool, typer.Option("--asm", help="Print the cpu back end's code for it.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CPU", help="The processor for --asm, such as cortex-a76.", show_default="this"
        ),
    ] = None,
    backends: loading.Backends = None,
    threads: loading.Threads = None,
    device: loading.Device = None,
    precision: loading.Precision = "single",
    as_json: loading.Json = False,
) -> None:
    """Show a model's layers: their work, memory and back ends."""
    if dot + asm + as_json > 1:
        raise InputError("give only one of --dot, --asm and --json")
    if asm:
        if input_files or any(each is not None for each in (shape, backends, threads, device)):
            raise InputError("--asm goes with no inputs, and no flags but --target and --precision")
        _show_code(model_file, target, precision)
        return
    if target is not None:
        raise InputError("--target picks the processor for --asm, which was not given")
    from sartor.tools.inspect import graphviz, render, report

    names, options = loading.choices(backends, threads, device, precision)
    found = report.examine(model_file, input_files, loading.shapes(shape), names, options)
    if dot:
        graphviz.show(found)
    elif as_json:
        terminal.show_json(found)
    else:
        render.show(found)
    if found.error:
        raise SartorError(found.error)


def _show_code(model_file: loading.ModelFile, target: str | None, precision: str) -> None:
    from sartor.tools.inspect.listing import listing

    kernels = listing(model_file, target, precision=precision)
    for number, listed in enumerate(kernels):
        comment = "//" if listed.kernel.schedule.isa.architecture == "aarch64" else "#"
        for layer in listed.layers:
            terminal.say(f"{comment} {layer}")
        print(listed.assembly(number))
