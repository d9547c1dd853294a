"""Pickles a model as its source, options and variables. Unpickling loads it again.

Importing this module registers it with `copyreg`, so that `Model` need not know about `load`.
"""

from __future__ import annotations

import copyreg
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sartor.frontends import read
from sartor.frontends.importer.side_files import SideFiles
from sartor.frontends.tflite import is_tflite
from sartor.runtime import loading
from sartor.runtime.cache.sources import CachedModelFile
from sartor.runtime.model import Model
from sartor.runtime.options import DEFAULT_BACKENDS, takes_device
from sartor.runtime.origin import Origin
from sartor.support import cache
from sartor.support.errors import ModelError, SartorError


class Recipe(Origin):
    """An origin that can load its model again. Users' pickles name this class and `load`."""

    @staticmethod
    def of_model(model: Model) -> Recipe:
        return Recipe(**vars(model._engine.origin))

    @staticmethod
    def of_file(
        source: Path | bytes, signature: str | None = None, in_group: bool = False
    ) -> Recipe:
        """Returns a recipe that loads the file later, and refuses if it has changed by then."""
        if isinstance(source, bytes):
            return Recipe(source, {})
        file = CachedModelFile(read(source), signature, cache.current(), in_group)
        return Recipe.of(source, file, {})

    def with_options(self, **options: Any) -> Recipe:
        return replace(self, options=options)

    def load(self) -> Model:
        """Loads the model. Raises ModelError if the source is a path whose contents changed."""
        try:
            model = loading.load(self.source, **_without_idle_options(self.options))
        except SartorError:
            if self._is_first_release_tflite():
                return self._converted().load()
            self._require_unchanged("load the model again")
            raise
        loaded = model._engine.origin
        if self.digest and (loaded.digest, loaded.side_files) != (self.digest, self.side_files):
            self._require_unchanged("load the model again")
            raise ModelError(f"cannot load {str(self.source)!r}: it changed while it was read")
        return model

    def _is_first_release_tflite(self) -> bool:
        """Whether this came from a pickle of the first release, and holds a TFLite file."""
        is_first_release = "side_files" not in vars(self)
        return is_first_release and isinstance(self.source, bytes) and is_tflite(self.source)

    def _converted(self) -> Recipe:
        """Returns the model as a `.sartor` file, which may hold all that the first release ran."""
        from sartor.frontends.serialized.conversion import unchecked_from_tflite

        return Recipe(b"".join(unchecked_from_tflite(read(self.source))), self.options)

    def portable(self) -> Recipe:
        """Returns a recipe with the file's bytes, since another machine may not have its path.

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
        """Checks the files against their digests, if any, and returns the model file's bytes."""
        if self.digest is None:
            return None
        path, side_files = self.source, self.side_files or {}
        try:
            data = read(path).data
        except SartorError:
            data = b""
        if hashlib.sha256(data).hexdigest() == self.digest:
            now = SideFiles(path.parent).digests(side_files)
            changed = [path.parent / each for each in now if now[each] != side_files[each]]
        else:
            changed = [path]
        if changed:
            raise ModelError(
                f"cannot {purpose}: {str(changed[0])!r} has changed or gone since it was loaded"
            )
        return data


def _without_idle_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drops a device or tuning that no back end takes, which first-release pickles may hold."""
    if takes_device(options.get("backends") or DEFAULT_BACKENDS):
        return options
    return {**options, "device": None, "tuning": None}


def _reduce(model: Model) -> tuple[Any, ...]:
    state = model._engine.state
    with state.lock:
        return (
            Recipe.of_model(model).portable().load,
            (),
            {"variables": [x.copy() for x in state.arrays]},
        )


copyreg.pickle(Model, _reduce)
