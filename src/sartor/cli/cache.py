"""The flags of `sartor cache`. Its work is done in `sartor.tools.cache`."""

from typing import Annotated

import typer

from sartor.cli.flags import Json
from sartor.tools import terminal
from sartor.tools.cache import report


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the disk cache. SARTOR_CACHE moves it, or turns it off."""
    if clear:
        report.clear()
    summary = report.summarise()
    if as_json:
        terminal.show_json(summary)
    elif summary.folder is None:
        terminal.say("SARTOR_CACHE has turned the cache off.")
    else:
        used, limit = terminal.size(summary.bytes), terminal.size(summary.limit)
        terminal.say(f"{summary.folder}: {used} of {limit}")
        kinds = sorted(summary.kinds.items())
        if rows := [(kind, usage.entries, terminal.size(usage.bytes)) for kind, usage in kinds]:
            terminal.table(["Kind", "Entries", "Size"], rows, numeric=["Entries", "Size"])
