"""Markdown for the docs."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.engines import Engine


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is text, and the others are figures."""
    rule = ["---", *["--:"] * (len(headers) - 1)]
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (headers, rule, *rows)
    ]
    return "\n".join([f"### {title}", "", *lines])


def conditions(engines: Iterable[type[Engine]], *threads: int) -> str:
    counts = " and ".join(map(str, threads))
    versions = ", ".join(f"{engine.name} {version(engine.distribution)}" for engine in engines)
    return f"{_processor()}, {counts} thread(s). Python {platform.python_version()}, {versions}."


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return named[1] if named else platform.processor() or platform.machine()
