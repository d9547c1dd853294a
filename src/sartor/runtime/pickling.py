"""A model is pickled as what it was loaded from, and is loaded anew on the other side."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sartor.frontends import read
from sartor.runtime.sources import KnownFile
from sartor.support.errors import ModelError


@dataclass(frozen=True)
class Recipe:
    source: Any  # as `load` takes it
    options: Mapping[str, Any]
    # Of a path's contents when they were loaded. Without it the path itself travels.
    digest: str | None = None

    @staticmethod
    def of(source: Any, known: KnownFile | None, options: Mapping[str, Any]) -> Recipe:
        options = {k: v.copy() if isinstance(v, list | dict) else v for k, v in options.items()}
        if known is None or known.path is None:
            is_buffer = isinstance(source, bytearray | memoryview)
            return Recipe(bytes(source) if is_buffer else source, options)
        return Recipe(known.path, options, None if known.side_files else known.digest)

    def load(self) -> Any:
        from sartor.runtime.loading import load

        return load(self.source, **self.options)

    def portable(self) -> Recipe:
        """With the file's bytes in place of its path, which another machine may not have."""
        if not isinstance(self.source, Path) or self.digest is None:
            return self
        data = read(self.source).data
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise ModelError(
                f"cannot pickle the model: {str(self.source)!r} has changed since it was loaded"
            )
        return Recipe(data, self.options)
