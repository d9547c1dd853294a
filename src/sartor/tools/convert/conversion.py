"""Converts a model's file to a .sartor file."""

from pathlib import Path

from sartor import frontends
from sartor.frontends.serialized.conversion import converted
from sartor.support.atomic_write import replacing
from sartor.tools import destinations


def convert_file(model_file: Path, output: Path | None) -> tuple[Path, int]:
    """Writes the .sartor file, by default beside the model, and returns its path and size."""
    source = frontends.read(model_file)
    output = output or model_file.with_suffix(".sartor")
    destinations.check([output], model_file)
    pieces = converted(source)
    with replacing(output) as file:
        file.writelines(pieces)
    return output, sum(map(len, pieces))
