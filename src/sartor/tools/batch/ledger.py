"""The folder of a batch's results, which stays sound wherever a run is killed.

A file's outputs are whole before its line joins the journal, and only a whole line counts. The
table follows from the journal, and is made anew at each start. Only files that a batch wrote are
ever removed or replaced, and only if this batch does not read them.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sartor import InputError, frontends
from sartor.ir import Array
from sartor.runtime.cache.sources import CachedModelFile
from sartor.support import cache
from sartor.support.atomic_write import is_partial, replacing
from sartor.tools import destinations, terminal
from sartor.tools.batch import table
from sartor.tools.batch.finding import Item
from sartor.tools.batch.result_files import ResultFiles
from sartor.tools.data.classes import Classes

Entry = dict[str, Any]  # a line of the journal

# Version 1 had no "version" in its settings, no "sha256" in its journal and no mark on its results.
_VERSION = 2


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def model_digest(source: Path | bytes) -> list[str | None]:
    """Of the file, and of those beside it that hold its weights."""
    known = CachedModelFile(frontends.read(source), None, cache.current())
    return [known.digest, *known.side_files.values()]


@dataclass(frozen=True)
class Batch:
    """What a batch is asked to do."""

    settings: Mapping[str, Any]  # all that affects the results, besides the inputs
    items: Sequence[Item]
    model: Path
    labels: Path | None
    output_names: Sequence[str]


class Ledger:
    def __init__(self, folder: Path, batch: Batch) -> None:
        self.folder, self.batch, self.table = folder, batch, folder / "results.csv"
        self._journal, self._settings = folder / "results.jsonl", folder / "batch.json"
        self._results = ResultFiles(folder / "outputs")
        self.left: list[Item] = []  # the items that have no result yet

    def start(self, overwrite: bool) -> None:
        """Finds what is left to do, and drops outdated results. A refusal changes nothing."""
        earlier, entries = self._earlier_settings(), self._read_entries()
        finished = {each["file"]: each for each in entries if each["result"]}
        settings = json.loads(json.dumps(self.batch.settings))
        changed = [key for key in settings if earlier.get(key) != settings[key]]
        if changed and not overwrite and (finished or self._has_marked_results()):
            raise InputError(
                f"{self.folder} has results for another {' and '.join(changed)}; "
                "give -o another folder, or --overwrite to replace them"
            )
        kept = {} if overwrite else dict(finished)
        self.left = [x for x in self.batch.items if not self._is_done(x, kept.get(x.name))]
        wanted = {item.name for item in self.left}

        def is_own(name: str) -> bool:
            if name in finished and "sha256" not in finished[name]:
                return self._results.exists(name)
            if "version" not in earlier and name in wanted and not changed:
                # Version 1 may have been stopped between a result and its line in the journal.
                return self._results.holds_only(name, self.batch.output_names)
            return self._results.is_marked(name)

        outdated = set(filter(is_own, wanted.union(self._results.names() if overwrite else ())))
        removed = [*map(self._results.path, sorted(outdated)), *self._partial_files(earlier)]
        read = [self.batch.labels, *(item.path for item in self.batch.items)]
        # Results that are links to one file are not a mistake here, so each file counts once.
        distinct = {each.stat().st_ino: each for each in removed}.values()
        destinations.check(
            [self._settings, self._journal, self.table, *distinct], self.batch.model, read
        )
        for name in sorted(wanted - outdated):
            self._results.check_free(name)

        for path in removed:
            path.unlink()
        if earlier:
            self._rewrite([entry for name, entry in kept.items() if name not in wanted])
        with replacing(self._settings) as file:
            file.write(json.dumps(settings | {"version": _VERSION}, indent=2).encode() + b"\n")
        if not earlier:  # the settings come first, since they mark the folder as a batch's
            self._rewrite([])

    def _earlier_settings(self) -> dict[str, Any]:
        """They mark the folder as a batch's. In any other, nothing may be replaced."""
        with suppress(FileNotFoundError, ValueError):
            earlier = json.loads(self._settings.read_bytes())
            if isinstance(earlier, dict) and {"model", "folder"} <= earlier.keys():
                return earlier
        for each in (self._settings, self._journal, self.table, self._results.folder):
            if os.path.lexists(each):
                raise InputError(f"{each} is in the way, and is not from a batch; give another -o")
        return {}

    def _read_entries(self) -> list[Entry]:
        """The whole lines of the journal. It refuses a journal or a table that is a user's work."""
        journal = _content(self._journal)
        entries = [*filter(None, map(_entry, journal.splitlines()))]
        if b"\n" in journal.lstrip() and not entries:
            raise InputError(f"{self._journal} is not a batch's journal; move it out of the way")
        if table.is_edited(_content(self.table), entries):
            raise InputError(
                f"{self.table} has been changed since a batch wrote it; "
                "rename or remove it, and the batch will write a new one"
            )
        return entries

    def _has_marked_results(self) -> bool:
        return any(map(self._results.is_marked, self._results.names()))

    def _is_done(self, item: Item, entry: Entry | None) -> bool:
        """Whether the item's result is there, and is for what the file holds now."""
        if entry is None or entry["stamp"] != item.stamp or not self._results.exists(item.name):
            return False
        # Another file can have the same size and time, as those from one archive often do.
        is_untouched = "sha256" not in entry or entry.get("inode") == item.inode
        return is_untouched or entry["sha256"] == item.digest()

    def _partial_files(self, earlier: Mapping[str, Any]) -> list[Path]:
        """The half-written files that an earlier batch left when it was killed."""
        paths = [*self.folder.glob(".*"), *self._results.folder.rglob(".*")] if earlier else []
        return [each for each in paths if is_partial(each) and each.is_file()]

    def _rewrite(self, entries: Sequence[Entry]) -> None:
        with replacing(self._journal) as file:
            file.writelines(map(_line, entries))
        with replacing(self.table) as file:
            file.writelines([table.headings(), *map(table.rows, entries)])

    def save(self, item: Item, outputs: Mapping[str, Array], classes: Sequence[Classes]) -> None:
        self._results.write(item.name, outputs)
        rows = [
            {"output": each.output, "item": number} | terminal.plain(row)
            for each in classes
            for number, best in enumerate(each.items)
            for row in best
        ]
        result = self._results.path(item.name).relative_to(self.folder).as_posix()
        self._note(item, result, rows, None)

    def fail(self, item: Item, error: str) -> None:
        self._note(item, None, [], error)

    def _note(
        self, item: Item, result: str | None, classes: Sequence[Entry], error: str | None
    ) -> None:
        entry: Entry = {"file": item.name, "stamp": item.stamp, "result": result}
        entry |= {"classes": classes, "error": error}
        if result is not None:
            entry |= {"inode": item.inode, "sha256": item.digest()}
        for path, lines in ((self._journal, _line), (self.table, table.rows)):
            with path.open("ab") as file:
                file.write(lines(entry))


@contextmanager
def opened(folder: Path, batch: Batch, overwrite: bool) -> Iterator[Ledger]:
    """No other batch can write to the folder meanwhile."""
    try:
        if folder.suffix.lower() in (".csv", ".json", ".jsonl", ".npz") and not folder.is_dir():
            raise InputError(f"-o takes a folder, not {folder}; it will hold results.csv and more")
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _lock(descriptor, folder)
            ledger = Ledger(folder, batch)
            ledger.start(overwrite)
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


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _entry(line: bytes) -> Entry | None:
    """None for a line that is cut short or damaged."""
    with suppress(ValueError):
        match json.loads(line):
            case {"file": str(), "result": _, "stamp": _, "classes": list(rows)} as entry:
                return dict(entry) if all(isinstance(row, dict) for row in rows) else None
    return None


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"
