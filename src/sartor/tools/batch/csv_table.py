"""Formats a batch's journal as results.csv, a table for spreadsheets."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from sartor.tools import terminal

FILE_NAME = "results.csv"
_COLUMNS = ("file", "result", "output", "item", "class", "score", "area", "label", "error")
_FORMULA_STARTS = ("=", "+", "-", "@")


def headings() -> bytes:
    return _csv([_COLUMNS])


def rows(entry: Mapping[str, Any]) -> bytes:
    """Formats a journal entry: a row for each class, or one row for a file without classes."""
    merged = [{**entry, **each} for each in entry["classes"] or [{}]]
    return _csv([_cell(row.get(column)) for column in _COLUMNS] for row in merged)


def is_edited(content: bytes, entries: Iterable[Mapping[str, Any]]) -> bool:
    """Whether a user has changed the table's headings, or a row of a file in the journal.

    A killed run can leave the last row cut short, or leave rows of files that the journal no longer
    has. Neither counts as an edit.
    """
    lines = content.splitlines()
    if lines and lines[0] != headings().rstrip():
        return True
    written = {line for entry in entries for line in rows(entry).splitlines()}
    files = set(map(_file, written))
    whole = lines[1:] if content.endswith(b"\n") else lines[1:-1]
    return any(line not in written and _file(line) in files for line in whole)


def _file(line: bytes) -> str:
    """Returns the first cell of a row, which is the input file's name."""
    try:
        return next(csv.reader([line.decode(errors="replace")]))[0]
    except (csv.Error, IndexError):
        return ""


def _cell(value: object) -> object:
    """Formats a cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return f"{value:.7g}" if isinstance(value, float) else value
    text = terminal.printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _csv(cells: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(cells)
    return text.getvalue().encode()
