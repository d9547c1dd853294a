"""The arguments that say which model to load and where to run it, shared by the commands."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import sartor
from sartor.cli import terminal

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A TFLite or ONNX file.")]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="Pictures, .npy, .npz or .pb files, in the model's order or as NAME=FILE.",
    ),
]
Backends = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="In order of preference.", show_default="cpu,reference"),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="Threads of the cpu back end.", show_default="the usable cores"),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="D", help="The OpenCL device, by index or by part of its name."),
]
Precision = Annotated[
    str,
    typer.Option(metavar="P", help="half multiplies in float16, on processors that have it."),
]


def load(
    path: Path, backends: str | None, threads: int | None, device: str | None, precision: str
) -> sartor.Model:
    names = None if backends is None else backends.replace(",", " ").split()
    if device is not None and "opencl" not in (names or ()):
        raise sartor.InputError("--device picks an OpenCL device, so --backends must list opencl")
    return sartor.load(path, backends=names, threads=threads, device=device, precision=precision)


def show_placement(model: sartor.Model) -> None:
    """Says how many layers each back end ran, and why any fell back."""
    layers = Counter(layer.backend for layer in model.placement)
    terminal.say("Layers: " + ", ".join(f"{count} on {name}" for name, count in layers.items()))
    fallen = Counter((layer.op, layer.reason) for layer in model.placement if layer.reason)
    for (op, reason), count in fallen.items():
        terminal.say(f"  {count} {op} fell back: {reason}", "dim")
