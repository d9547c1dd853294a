"""`sartor convert`."""

from pathlib import Path
from typing import Annotated

import typer

from sartor import frontends
from sartor.cli import loading
from sartor.support.atomic_write import replacing
from sartor.tools import destinations, terminal


def convert(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A TFLite or ONNX file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write.",
            show_default="MODEL, ending in .sartor",
        ),
    ] = None,
    as_json: loading.Json = False,
) -> None:
    """Write a model as a .sartor file."""
    from sartor.frontends.serialized.conversion import converted

    source = frontends.read(model_file)
    output = output or model_file.with_suffix(".sartor")
    destinations.check([output], model_file)
    pieces = converted(source)
    with replacing(output) as file:
        file.writelines(pieces)
    nbytes = sum(map(len, pieces))
    if as_json:
        terminal.show_json({"file": str(output), "bytes": nbytes})
    else:
        terminal.say(f"Saved to {output}, {terminal.size(nbytes)}")
