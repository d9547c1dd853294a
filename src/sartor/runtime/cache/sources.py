"""A model file that is identified by its digest, so that a warm start need not parse it."""

from __future__ import annotations

import gc
import hashlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from sartor.frontends import ModelFile
from sartor.frontends.importer.parsed import Observations, ParsedModel, Variable
from sartor.frontends.importer.side_files import Stamp, collecting_side_files, digests, stamp
from sartor.ir import Graph, Shape, TensorInfo
from sartor.runtime.cache.programs import ProgramCache
from sartor.runtime.signature import is_open
from sartor.support import cache, limits
from sartor.support.errors import ModelError

# From this file size on, a garbage collection to free the model's weights is worth its time.
_WORTH_COLLECTING = cache.MAPPED_FROM


@dataclass(frozen=True)
class _Summary:
    """All that the runtime asks of a parsed model before it builds a graph. The cache holds it."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    variables: Sequence[Variable]
    default_shapes: Sequence[Shape] | None
    side_files: dict[str, str | None]  # the digest of each
    shapeless: Collection[str]
    metadata: object


class CachedModelFile(ParsedModel):
    """Stands in for a parsed model, and answers from the disk cache for as long as it can.

    If the cache has seen the file, it is parsed only when a graph is needed. Otherwise it is parsed
    at once. Side files are the files of external data that the model names.
    """

    def __init__(self, file: ModelFile, signature: str | None, store: cache.Cache) -> None:
        self._source: ModelFile | ParsedModel = file
        self._signature, self.store, self._nbytes = signature, store, len(file.data)
        self.digest = hashlib.sha256(file.data).hexdigest()
        self.path = file.path and file.path.absolute()
        self.given_bytes = None if self.path else bytes(file.data)  # a source that has no path
        self._folder = self.path and self.path.parent
        summaries = ProgramCache(store, (self.digest, signature, limits.current()))
        summary = summaries.fetch("summary")
        # Side files are read twice, for their digests and for their weights. Their stamps are taken
        # before the first reading, to detect a change between the two.
        self._stamps = self._current_stamps(summary.side_files if summary else ())
        if summary is None or summary.side_files != digests(self._folder, summary.side_files):
            with collecting_side_files() as opened:
                self._stamps = opened
                parsed = self.parsed
            described = parsed.inputs, parsed.outputs, parsed.variables, parsed.default_shapes()
            side_files = digests(self._folder, opened)
            summary = _Summary(*described, side_files, parsed.shapeless, parsed.metadata)
            self._require_same_side_files()
            summaries.store_value("summary", summary)
            if not opened and any(map(is_open, parsed.inputs)):
                store.write(cache.key("source", self.digest), [file.data])  # for `detach_from_file`
        self._summary: _Summary = summary
        self.inputs, self.outputs = summary.inputs, summary.outputs
        self.variables, self.side_files = summary.variables, summary.side_files
        self.shapeless, self.metadata = summary.shapeless, summary.metadata
        self.facts = (*summaries.facts, self.side_files)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Collects garbage, since graphs are reference cycles that hold the file's weights."""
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

    def _current_stamps(self, locations: Iterable[str]) -> dict[str, Stamp]:
        return {each: stamp(self._folder / each) if self._folder else None for each in locations}

    def _require_same_side_files(self) -> None:
        for location, now in self._current_stamps(self._stamps).items():
            if now != self._stamps[location]:
                raise ModelError(
                    f"cannot load {str(self.path)!r}: {location!r} changed while it was being read"
                )

    def detach_from_file(self) -> None:
        """Prepares for compiling new shapes later, when the files may have changed or gone.

        A model with side files is parsed now. Otherwise the bytes that were read move to the disk
        cache, where they are mapped and take no memory.
        """
        if isinstance(file := self._source, ParsedModel) or self.side_files:
            _ = self.parsed
            return
        entry = cache.key("source", self.digest)
        copy = self.store.read(entry)
        if copy is None and self.store.write(entry, [file.data]):
            copy = self.store.read(entry)
        self._source = replace(file, data=copy or file.data)

    def default_shapes(self) -> Sequence[Shape] | None:
        return self._summary.default_shapes

    def build(
        self, shapes: Sequence[Shape], outputs: Sequence[str], seen: Observations | None = None
    ) -> Graph:
        return self.parsed.build(shapes, outputs, seen)


def fully_parsed(model: ParsedModel) -> ParsedModel:
    """Returns the importer's own model where `model` only stands in for it, or else `model`."""
    return model.parsed if isinstance(model, CachedModelFile) else model
