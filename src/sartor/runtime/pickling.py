"""A model is pickled as what it was loaded from, and is loaded anew on the other side."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sartor.frontends import read
from sartor.frontends.parsed import ParsedModel
from sartor.runtime.sources import KnownFile
from sartor.support.errors import ModelError, SartorError
from sartor.support.mapping import mapped

_MOST_KEPT_BYTES = 2**22  # of a network's arrays


@dataclass(frozen=True)
class Recipe:
    source: Any  # as `load` takes it, or the calls of a network
    options: Mapping[str, Any]
    # Of a path's contents when they were loaded. Without it the path itself travels.
    digest: str | None = None

    @staticmethod
    def of(source: Any, known: KnownFile | None, options: Mapping[str, Any]) -> Recipe:
        options = {k: v.copy() if isinstance(v, list | dict) else v for k, v in options.items()}
        if known is None:
            return Recipe(_kept(source), options)
        if known.path is None:
            return Recipe(bytes(source), options)
        return Recipe(known.path, options, None if known.side_files else known.digest)

    def load(self) -> Any:
        from sartor.runtime.loading import load

        return load(self.source, **self.options)

    def portable(self) -> Recipe:
        """With the file's bytes in place of its path, which another machine may not have."""
        if isinstance(self.source, memoryview):
            return Recipe(bytes(self.source), self.options)
        if isinstance(self.source, tuple):
            from sartor.frontends.stored.calls import pieces

            return Recipe(b"".join(pieces(self.source)), self.options)
        if not isinstance(self.source, Path) or self.digest is None:
            return self
        data = read(self.source).data
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise ModelError(
                f"cannot pickle the model: {str(self.source)!r} has changed since it was loaded"
            )
        return Recipe(data, self.options)


def _kept(network: Any) -> Any:
    """Its calls so far. Large ones wait in a nameless file, so that their weights can be freed."""
    if isinstance(network, ParsedModel):
        return network
    calls = tuple(network._calls)
    arguments = (each for call in calls for each in (*call.operands, *call.options.values()))
    if sum(each.nbytes for each in arguments if isinstance(each, np.ndarray)) <= _MOST_KEPT_BYTES:
        return calls
    import tempfile

    from sartor.frontends.stored.calls import pieces

    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(pieces(calls))
            file.flush()
            return mapped(file, file.tell())
    except (OSError, SartorError):
        return calls
