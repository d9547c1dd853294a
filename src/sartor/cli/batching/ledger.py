"""The folder of a batch's results, which stays sound wherever a run is killed.

A file's outputs are whole before its line joins the journal, and only a whole line counts. The
table follows from the journal, and is made anew at each start.
"""

import csv
import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sartor import InputError, frontends
from sartor.cli import files, terminal
from sartor.cli.batching.finding import Item
from sartor.cli.classes import Classes
from sartor.ir import Array
from sartor.runtime.sources import KnownFile
from sartor.support import cache
from sartor.support.replacing import PARTIAL, replacing

Entry = dict[str, Any]  # a line of the journal

_COLUMNS = ("file", "result", "output", "item", "class", "score", "area", "label", "error")
_FORMULA_STARTS = ("=", "+", "-", "@")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def model_digest(source: Path | bytes) -> list[str | None]:
    """Of the file, and of those beside it that hold its weights."""
    known = KnownFile(frontends.read(source), None, cache.current())
    return [known.digest, *known.side_files.values()]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.table = folder, folder / "results.csv"
        self._journal, self._settings = folder / "results.jsonl", folder / "batch.json"
        self._outputs = folder / "outputs"
        self._entries: dict[str, Entry] = {}

    def start(self, settings: Mapping[str, Any], overwrite: bool) -> None:
        earlier = self._earlier_settings()
        settings = json.loads(json.dumps(settings))
        if not overwrite:
            self._entries = {each["file"]: each for each in self._read() if each["result"]}
        changed = [key for key in settings if earlier.get(key) != settings[key]]
        if changed and self._entries:
            raise InputError(
                f"{self.folder} has results for another {' and '.join(changed)}; "
                "give -o another folder, or --overwrite to replace them"
            )
        if earlier:
            self._sweep()
        with replacing(self._settings) as file:
            file.write(json.dumps(settings, indent=2).encode() + b"\n")

    def _earlier_settings(self) -> dict[str, Any]:
        """They mark the folder as a batch's. In any other, nothing may be replaced."""
        with suppress(FileNotFoundError, ValueError):
            earlier = json.loads(self._settings.read_bytes())
            if isinstance(earlier, dict) and {"model", "folder"} <= earlier.keys():
                return earlier
        for each in (self._settings, self._journal, self.table, self._outputs):
            if each.exists():
                raise InputError(f"{each} is in the way, and is not from a batch; give another -o")
        return {}

    def _read(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), self._journal.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    match json.loads(line):
                        case {"file": str(), "result": _, "stamp": _, "classes": list(rows)} as one:
                            if all(isinstance(row, dict) for row in rows):
                                yield one

    def _sweep(self) -> None:
        """Removes half-written files, and all results if none is to be kept."""
        self._rewrite()
        for path in (*self.folder.glob(f"{PARTIAL}*"), *self._outputs.rglob("*")):
            is_stale = not self._entries and path.suffix == ".npz"
            if (is_stale or path.name.startswith(PARTIAL)) and path.is_file():
                path.unlink()

    def _rewrite(self) -> None:
        for path, lines, head in ((self._journal, _lines, b""), (self.table, _rows, _HEADINGS)):
            with replacing(path) as file:
                file.writelines([head, *map(lines, self._entries.values())])

    def left_of(self, items: Iterable[Item]) -> list[Item]:
        """Those that are new, have changed or failed, or whose outputs are gone."""
        left = [
            item
            for item in items
            if self._entries.get(item.name, {}).get("stamp") != item.stamp
            or not self._result(item).is_file()
        ]
        for item in left:
            self._entries.pop(item.name, None)
        self._rewrite()
        return left

    def _result(self, item: Item) -> Path:
        """It has the input's whole name, since cat.jpg and cat.png may both be there."""
        return self._outputs / f"{item.name}.npz"

    def save(self, item: Item, outputs: Mapping[str, Array], classes: Sequence[Classes]) -> None:
        path = self._result(item)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        files.write_arrays(path, outputs)
        rows = [
            {"output": each.output, "item": number} | terminal.plain(row)
            for each in classes
            for number, table in enumerate(each.items)
            for row in table
        ]
        self._note(item, path.relative_to(self.folder).as_posix(), rows, None)

    def fail(self, item: Item, error: str) -> None:
        with suppress(OSError):  # the outputs for what the file held before
            self._result(item).unlink()
        self._note(item, None, [], error)

    def _note(
        self, item: Item, result: str | None, classes: Sequence[Entry], error: str | None
    ) -> None:
        entry: Entry = {"file": item.name, "stamp": item.stamp, "result": result}
        entry |= {"classes": classes, "error": error}
        for path, lines in ((self._journal, _lines), (self.table, _rows)):
            with path.open("ab") as file:
                file.write(lines(entry))


@contextmanager
def opened(folder: Path, settings: Mapping[str, Any], overwrite: bool) -> Iterator[Ledger]:
    """No other batch can write to the folder meanwhile."""
    try:
        if folder.suffix.lower() in (".csv", ".json", ".jsonl", ".npz") and not folder.is_dir():
            raise InputError(f"-o takes a folder, not {folder}; it will hold results.csv and more")
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _lock(descriptor, folder)
            ledger = Ledger(folder)
            ledger.start(settings, overwrite)
            yield ledger
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another batch is writing to {folder}") from None
    except OSError:
        pass  # some network file systems lock no folders


def _lines(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _rows(entry: Entry) -> bytes:
    """One for each class, or else one for the file."""
    rows = [entry | each for each in entry["classes"] or [{}]]
    return _csv([_cell(row.get(column)) for column in _COLUMNS] for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(value, str):
        return f"{value:.7g}" if isinstance(value, float) else value
    text = terminal.printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


_HEADINGS = _csv([_COLUMNS])
