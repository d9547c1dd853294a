"""Prints text, tables and JSON for the commands, and formats sizes and times.

Names from a user's files may hold control characters, so all printing goes through this module,
which escapes them. Rich is slow to import, so plain lines are printed without it.
"""

from __future__ import annotations

import dataclasses
import json
import math
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rich.console import Console


_UNWRAPPED = 10_000  # the width of a pipe or a file, where a row must stay on one line
_SHORTEST_NAME, _LONGEST_NAME = 16, 60
_MOST_STEPS = 6  # a layer with more fused operators shows only their number
# Unicode's bidirectional classes that change the direction of the text after them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str) -> str:
    """Escapes the characters that would control a terminal or change the order of a line's text."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in _REORDERING
        else character
        for character in text
    )


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """Cuts the middle out of a long name. Converters make such names by joining those of layers."""
    head = (most - 3) // 2
    return name if len(name) <= most else f"{name[:head]}...{name[head + 3 - most :]}"


def say(line: str = "", style: str = "") -> None:
    """Prints one line. `style` is a Rich style, which is used only on a terminal."""
    if style and sys.stdout.isatty():
        _console().out(printable(line), style=style, highlight=False)
    else:
        print(printable(line), flush=True)


def show_json(report: object) -> None:
    """Prints a report as JSON. The text is ASCII, so it holds nothing that controls a terminal."""
    print(json.dumps(jsonable(report), indent=2), flush=True)


def jsonable(value: Any) -> Any:
    """Turns dataclasses into dicts and tuples into lists, and NaN and infinities into None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show_error(message: str, heading: str = "error", style: str = "bold red") -> None:
    """Prints a message, which may have several lines, to standard error."""
    from rich.console import Console
    from rich.text import Text

    lines = "\n".join(printable(line) for line in message.split("\n"))
    Console(stderr=True).print(Text.assemble((f"{heading}: ", style), lines), soft_wrap=True)


def warn(message: str) -> None:
    show_error(message, "warning", "yellow")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()
) -> None:
    """Prints a table. The columns named in `numeric` are aligned to the right, and do not wrap."""
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(header, justify="right", no_wrap=True)
        if header in numeric
        else Column(header, overflow="fold")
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


def layer_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str]
) -> None:
    """Prints a table with one line for each layer.

    The last column is the layer's name, which is shortened to fit the terminal.
    """
    lines = [list(headers), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    room = _LONGEST_NAME
    if sys.stdout.isatty():
        room = max(
            shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths), _SHORTEST_NAME
        )
    for number, (*cells, name) in enumerate(lines):
        columns = zip(cells, widths, headers, strict=False)
        padded = (x.rjust(width) if h in numeric else x.ljust(width) for x, width, h in columns)
        say("  ".join([*padded, shortened(name, room)]).rstrip(), "" if number else "bold")


class _Typed(Protocol):
    @property
    def dtype(self) -> object: ...

    @property
    def shape(self) -> Sequence[object]: ...


def fused_name(op: str, fused: Sequence[str]) -> str:
    """Names a layer by its operator, or by its fused operators, as in Conv+Add."""
    if not fused:
        return op
    steps = "+".join(fused)
    return steps if len(fused) <= _MOST_STEPS and op in fused else f"{op} ({len(fused)} fused)"


def tensor_type(info: _Typed) -> str:
    """Formats an element type and a shape, as in float32[?, 3]."""
    sizes = ", ".join("?" if size is None else str(size) for size in info.shape)
    return f"{info.dtype}[{sizes}]"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"


def size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    unit, power = ("GiB", 30) if nbytes >> 30 else ("MiB", 20) if nbytes >> 20 else ("KiB", 10)
    return f"{nbytes / 2**power:.1f} {unit}"


def count(number: float) -> str:
    """Formats a number to three significant figures, as in 30.2 M."""
    for unit, power in (("T", 12), ("G", 9), ("M", 6), ("k", 3)):
        if number >= 0.9995 * 10**power:
            return f"{number / 10**power:.3g} {unit}"
    return f"{number:.3g}"


def _console() -> Console:
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
