"""`sartor cache`: what the disk cache holds."""

from typing import Annotated

import typer

from sartor import InputError
from sartor.cli.loading import Json
from sartor.support.cache import current
from sartor.tools import terminal


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the disk cache. SARTOR_CACHE moves it, or turns it off."""
    store = current()
    if clear:
        store.trim(0)
        if left := store.entries():
            raise InputError(f"{len(left)} entries cannot be removed from {store.folder}")
    kinds: dict[str, dict[str, int]] = {}
    for entry in store.entries():
        totals = kinds.setdefault(entry.kind, {"entries": 0, "bytes": 0})
        totals["entries"] += 1
        totals["bytes"] += entry.nbytes
    total = sum(each["bytes"] for each in kinds.values())
    store.is_usable()  # which warns of a folder that is not trusted
    if as_json:
        folder = store.folder and str(store.folder)
        terminal.show_json({"folder": folder, "bytes": total, "limit": store.limit, "kinds": kinds})
    elif store.folder is None:
        terminal.say("SARTOR_CACHE has turned the cache off.")
    else:
        terminal.say(f"{store.folder}: {terminal.size(total)} of {terminal.size(store.limit)}")
        rows = [(k, v["entries"], terminal.size(v["bytes"])) for k, v in sorted(kinds.items())]
        if rows:
            terminal.table(["Kind", "Entries", "Size"], rows, numeric=["Entries", "Size"])
