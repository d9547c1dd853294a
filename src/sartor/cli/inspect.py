"""The flags of `sartor inspect`. Its work is done in `sartor.tools.inspect`."""

from typing import Annotated

import typer

from sartor import InputError, SartorError
from sartor.cli import flags
from sartor.tools import terminal


def inspect(
    model_file: flags.ModelFile,
    input_files: flags.InputFiles = None,
    shape: flags.Shapes = None,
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
    backends: flags.Backends = None,
    threads: flags.Threads = None,
    device: flags.Device = None,
    precision: flags.Precision = "single",
    as_json: flags.Json = False,
) -> None:
    """Show a model's layers: their work, memory and back ends."""
    if dot + asm + as_json > 1:
        raise InputError("give only one of --dot, --asm and --json")
    if asm:
        if input_files or any(each is not None for each in (shape, backends, threads, device)):
            raise InputError("--asm goes with no inputs, and no flags but --target and --precision")
        _show_assembly(model_file, target, precision)
        return
    if target is not None:
        raise InputError("--target picks the processor for --asm, which was not given")
    from sartor.tools.inspect import graphviz, render
    from sartor.tools.inspect.report import inspect_model

    options = flags.load_options(backends, threads, device, precision)
    report = inspect_model(
        model_file, input_files, flags.shapes(shape), options.backends, options.backend_options()
    )
    if dot:
        graphviz.show(report)
    elif as_json:
        terminal.show_json(report)
    else:
        render.show(report)
    if report.error:
        raise SartorError(report.error)


def _show_assembly(model_file: flags.ModelFile, target: str | None, precision: str) -> None:
    from sartor.tools.inspect.listing import listing

    kernels = listing(model_file, target, precision=precision)
    for number, listed in enumerate(kernels):
        comment = listed.comment
        for layer in listed.layers:
            terminal.say(f"{comment} {layer}")
        print(listed.assembly(number))
