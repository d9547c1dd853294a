"""All printing goes through here, so that names from a user's files stay text."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sartor import TensorInfo

_UNWRAPPED = 10_000  # the width of a pipe or a file, where a row must stay on one line
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal or reorder a line."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in _REORDERING
        else character
        for character in text
    )


def say(line: str = "", style: str = "") -> None:
    _console().print(Text(printable(line), style), soft_wrap=True)


def complain(message: str, heading: str = "error", style: str = "bold red") -> None:
    lines = "\n".join(printable(line) for line in message.split("\n"))
    Console(stderr=True).print(Text.assemble((f"{heading}: ", style), lines), soft_wrap=True)


def warn(message: str) -> None:
    complain(message, "warning", "yellow")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()
) -> None:
    """The columns named in `numeric` are aligned to the right."""
    columns = [
        Column(header, justify="right" if header in numeric else "left", overflow="fold")
        for header in headers
    ]
    grid = Table(*columns, box=None, pad_edge=False, show_header=any(headers))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    console = _console()
    with console.capture() as padded:
        console.print(grid)
    for line in padded.get().splitlines():
        print(line.rstrip())


def tensor_type(info: TensorInfo) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in info.shape)
    return f"{info.dtype}[{sizes}]"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"


def size(nbytes: int) -> str:
    unit, power = ("GiB", 30) if nbytes >> 30 else ("MiB", 20) if nbytes >> 20 else ("KiB", 10)
    return f"{nbytes / 2**power:.1f} {unit}"


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
