"""`sartor inspect`."""

from typing import Annotated

import typer

from sartor import InputError
from sartor.cli import loading, terminal
from sartor.runtime.signature import example_shapes


def inspect(
    model_file: loading.ModelFile,
    asm: Annotated[
        bool, typer.Option("--asm", help="Print the cpu back end's code for it.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CPU", help="The processor for --asm, such as cortex-a76.", show_default="this"
        ),
    ] = None,
    precision: loading.Precision = "single",
) -> None:
    """Show a model's inputs, outputs and layers, or its machine code."""
    if asm:
        _show_code(model_file, target, precision)
        return
    if target is not None:
        raise InputError("--target picks the processor for --asm, which was not given")
    model = loading.load(model_file, None, None, None, precision)
    model.prepare(example_shapes(model.inputs))
    for heading, infos in (("input", model.inputs), ("output", model.outputs)):
        terminal.table([heading, "type"], [(i.name, terminal.tensor_type(i)) for i in infos])
        terminal.say()
    rows = [(each.op, each.backend, each.name) for each in model.placement]
    terminal.table(["layer", "back end", "name"], rows)
    terminal.say()
    loading.show_placement(model)


def _show_code(model_file: loading.ModelFile, target: str | None, precision: str) -> None:
    from sartor.runtime.listing import listing

    kernels = listing(model_file, target, precision=precision)
    for number, listed in enumerate(kernels):
        comment = "//" if listed.kernel.schedule.isa.architecture == "aarch64" else "#"
        for layer in listed.layers:
            terminal.say(f"{comment} {layer}")
        print(listed.assembly(number))
