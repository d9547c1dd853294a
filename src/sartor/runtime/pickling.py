"""A model is pickled as what it was loaded from, and is loaded anew on the other side."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sartor.frontends import read
from sartor.frontends.importer.parsed import ParsedModel
from sartor.frontends.importer.side_files import digests
from sartor.runtime.cache.sources import KnownFile
from sartor.runtime.options import DEFAULT_BACKENDS, takes_device
from sartor.runtime.preprocessing import Preprocess
from sartor.support import cache
from sartor.support.errors import ModelError, SartorError
from sartor.support.mapped_files import mapped

_MOST_KEPT_BYTES = 2**22  # of a network's arrays


@dataclass(frozen=True)
class Recipe:
    """What loads the same model again. Pickles name this class, its fields and `load`."""

    source: Any  # as `load` takes it, or the calls of a network
    options: Mapping[str, Any]
    # For a path, the digests of the file and of its external data when they were loaded. The first
    # release pickled a model with external data without either.
    digest: str | None = None
    side_files: Mapping[str, str | None] | None = None

    @staticmethod
    def of(source: Any, known: KnownFile | None, options: Mapping[str, Any]) -> Recipe:
        options = {name: _unshared(each) for name, each in options.items()}
        if known is None:
            return Recipe(_kept(source), options)
        if known.path is None:
            return Recipe(bytes(source), options)
        return Recipe(known.path, options, known.digest, known.side_files)

    @staticmethod
    def of_file(source: Path | bytes, signature: str | None = None) -> Recipe:
        """For loading a file later with any options, provided that it is then as it is now."""
        if isinstance(source, bytes):
            return Recipe(source, {})
        return Recipe.of(source, KnownFile(read(source), signature, cache.current()), {})

    def with_options(self, **options: Any) -> Recipe:
        return replace(self, options=options)

    def load(self) -> Any:
        """Raises ModelError if the source is a path whose contents have changed."""
        from sartor.runtime.loading import load

        try:
            model = load(self.source, **_without_idle_options(self.options))
        except SartorError:
            self._require_unchanged("load the model again")
            raise
        loaded = model._engine.recipe
        if self.digest and (loaded.digest, loaded.side_files) != (self.digest, self.side_files):
            self._require_unchanged("load the model again")
            raise ModelError(f"cannot load {str(self.source)!r}: it changed while it was read")
        return model

    def portable(self) -> Recipe:
        """With the file's bytes in place of its path, which another machine may not have.

        External data may be vast, so a model that has any keeps its path.
        """
        if isinstance(self.source, memoryview):
            return Recipe(bytes(self.source), self.options)
        if isinstance(self.source, tuple):
            from sartor.frontends.serialized.calls import pieces

            return Recipe(b"".join(pieces(self.source)), self.options)
        if not isinstance(self.source, Path) or self.digest is None:
            return self
        data = self._require_unchanged("pickle the model")
        return self if self.side_files else Recipe(data, self.options)

    def _require_unchanged(self, purpose: str) -> bytes | None:
        """Gives the file's bytes, or None if there is no digest to hold a file against."""
        if self.digest is None:
            return None
        path, side_files = self.source, self.side_files or {}
        try:
            data = bytes(read(path).data)
        except ModelError:
            data = b""
        if hashlib.sha256(data).hexdigest() == self.digest:
            now = digests(path.parent, side_files)
            changed = [path.parent / each for each in now if now[each] != side_files[each]]
        else:
            changed = [path]
        if changed:
            raise ModelError(
                f"cannot {purpose}: {str(changed[0])!r} has changed or gone since it was loaded"
            )
        return data


def _unshared(option: Any) -> Any:
    """An option that no longer follows what its owner does to the lists and dicts in it."""
    if isinstance(option, Mapping):
        return {key: _unshared(each) for key, each in option.items()}
    if isinstance(option, list):
        return [*map(_unshared, option)]
    return copy.deepcopy(option) if isinstance(option, Preprocess) else option


def _without_idle_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The first release passed over a device or a tuning that no back end took, and pickled it."""
    if takes_device(options.get("backends") or DEFAULT_BACKENDS):
        return options
    return {**options, "device": None, "tuning": None}


def _kept(network: Any) -> Any:
    """Its calls so far. Large ones wait in a nameless file, so that their weights can be freed."""
    if isinstance(network, ParsedModel):
        return network
    calls = tuple(network._calls)
    arguments = (each for call in calls for each in (*call.args, *call.kwargs.values()))
    if sum(each.nbytes for each in arguments if isinstance(each, np.ndarray)) <= _MOST_KEPT_BYTES:
        return calls
    import tempfile

    from sartor.frontends.serialized.calls import pieces

    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(pieces(calls))
            file.flush()
            return mapped(file, file.tell())
    except (OSError, SartorError):
        return calls
