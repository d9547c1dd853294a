"""A model file, known by its content, which a warm start need not parse."""

from __future__ import annotations

import gc
import hashlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from sartor.frontends import ModelFile
from sartor.frontends.importer.parsed import ParsedModel, Part, Variable
from sartor.frontends.importer.side_files import Stamp, collecting_side_files, digests, stamp
from sartor.ir import Graph, Shape, TensorInfo
from sartor.runtime.cache.snapshots import Snapshots
from sartor.runtime.signature import is_open
from sartor.support import cache, limits
from sartor.support.errors import ModelError

_WORTH_COLLECTING = cache.MAPPED_FROM  # bytes of a file


@dataclass(frozen=True)
class _Outline:
    """All that is asked of a parsed model before any graph is built."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    variables: Sequence[Variable]
    default_shapes: Sequence[Shape] | None
    side_files: dict[str, str | None]  # the digest of each
    shapeless: Collection[str]
    metadata: object


class KnownFile(ParsedModel):
    """It parses the file when a graph is first needed, or at once if the cache has not seen it."""

    def __init__(self, file: ModelFile, signature: str | None, store: cache.Cache) -> None:
        self._source: ModelFile | ParsedModel = file
        self._signature, self._store, self._nbytes = signature, store, len(file.data)
        self.digest = hashlib.sha256(file.data).hexdigest()
        self.path = file.path and file.path.absolute()
        self._folder = self.path and self.path.parent
        outlines = Snapshots(store, (self.digest, signature, limits.current()))
        outline = outlines.fetch(name := outlines.name("outline"))
        # The side files are read twice, for their digests and for their weights. Their stamps
        # from before the first reading show whether both saw the same contents.
        self._stamps = self._present_stamps(outline.side_files if outline else ())
        if outline is None or outline.side_files != digests(self._folder, outline.side_files):
            with collecting_side_files() as opened:
                self._stamps = opened
                parsed = self.parsed
            described = parsed.inputs, parsed.outputs, parsed.variables, parsed.default_shapes()
            side_files = digests(self._folder, opened)
            outline = _Outline(*described, side_files, parsed.shapeless, parsed.metadata)
            self._require_same_side_files()
            outlines.keep(name, outline)
            if not opened and any(map(is_open, parsed.inputs)):
                store.write(cache.key("source", self.digest), [file.data])  # for `keep_for_later`
        self._outline: _Outline = outline
        self.inputs, self.outputs = outline.inputs, outline.outputs
        self.variables, self.side_files = outline.variables, outline.side_files
        self.shapeless, self.metadata = outline.shapeless, outline.metadata
        self.facts = (*outlines.facts, self.side_files)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Graphs are cycles, and those that were built hold the file's weights or its mapping."""
        if isinstance(self._source, ParsedModel) and self._nbytes >= _WORTH_COLLECTING:
            vars(self).clear()
            if not is_finalizing():
                gc.collect()

    @property
    def parsed(self) -> ParsedModel:
        if not isinstance(source := self._source, ParsedModel):
            source = source.parse(self._signature)
            self._require_same_side_files()
            self._source = source
        return source

    def _present_stamps(self, locations: Iterable[str]) -> dict[str, Stamp]:
        return {each: stamp(self._folder / each) if self._folder else None for each in locations}

    def _require_same_side_files(self) -> None:
        for location, now in self._present_stamps(self._stamps).items():
            if now != self._stamps[location]:
                raise ModelError(
                    f"cannot load {str(self.path)!r}: {location!r} changed while it was being read"
                )

    def keep_for_later(self) -> None:
        """Other shapes may come after the file has changed or gone, so it must not be needed.

        The bytes move to the cache, where they take no memory.
        """
        if isinstance(file := self._source, ParsedModel) or self.side_files:
            _ = self.parsed
            return
        entry = cache.key("source", self.digest)
        copy = self._store.read(entry)
        if copy is None and self._store.write(entry, [file.data]):
            copy = self._store.read(entry)
        self._source = replace(file, data=copy or file.data)

    def default_shapes(self) -> Sequence[Shape] | None:
        return self._outline.default_shapes

    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        return self.parsed.build(shapes, outputs)

    def begin(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Part:
        return self.parsed.begin(shapes, outputs)
