"""Saves compiled stages in the disk cache, so that the next process need not compile them.

A snapshot is a pickle. That is no less safe than the machine code in it: see `support.cache`.
Packed weights are in separate entries, which are memory-mapped and which many snapshots share.
"""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from sartor.backends.handles import ALIGNMENT, HOST
from sartor.backends.interface import Backend
from sartor.ir import Array
from sartor.support import cache

T = TypeVar("T")


@dataclass(frozen=True)
class _Packed:
    """Where in the cache one array of packed weights lies."""

    entry: str
    start: int
    nbytes: int
    digest: bytes


class _MissingError(Exception):
    """An entry that a snapshot refers to has gone."""


@dataclass(eq=False)
class Snapshots:
    """The snapshots of one model with one set of options. `facts` are their common cache key."""

    store: cache.Cache
    facts: tuple[object, ...] = ()
    backends: Sequence[Backend] = ()

    def __post_init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self._arrays: weakref.WeakValueDictionary[bytes, Array] = weakref.WeakValueDictionary()
        self._places: dict[int, tuple[weakref.ref[Array], _Packed]] = {}  # by the array's id
        self._shared = [HOST, *self.backends]
        for backend in self.backends:
            backend.adopt = functools.partial(_adopted, self._entries, self._arrays)

    @property
    def is_on(self) -> bool:
        return self.store.folder is not None

    def narrowed(self, *facts: object) -> Snapshots:
        """Returns the snapshots whose key has these further facts."""
        return replace(self, facts=(*self.facts, *facts))

    def name(self, *path: object) -> str:
        return cache.key("program", self.facts, path) if self.is_on else ""

    def remembered(self, what: str, make: Callable[[], T]) -> T:
        """Returns the cached result of `make`, which is called only if the cache has none."""
        name = self.name(what)
        found: T | None = self.fetch(name)
        if found is None:
            self.keep(name, found := make())
        return found

    def fetch(self, name: str) -> Any:
        if (data := self.store.read(name)) is None:
            return None
        try:
            return _Reader(io.BytesIO(data), self._referred).load()
        except _MissingError:
            return None

    def keep(self, name: str, thing: object) -> None:
        if not self.is_on:
            return
        weights = {id(each): each for backend in self.backends for each in backend.weights()}
        self._places = {key: at for key, at in self._places.items() if at[0]() is not None}
        if not self._pack([each for key, each in weights.items() if key not in self._places]):
            return
        references: dict[int, object] = {id(each): n for n, each in enumerate(self._shared)}
        references |= {key: vars(self._places[key][1]) for key in weights}
        written = io.BytesIO()
        try:
            _Writer(written, references).dump(thing)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
            return  # it holds a function of the user's, say
        self.store.write(name, [written.getbuffer()])

    def _pack(self, arrays: Sequence[Array]) -> bool:
        """Writes new weights into one entry, keyed by their digests. Returns whether it could."""
        if not arrays:
            return True
        digests = [_digest(each) for each in arrays]
        entry = cache.key("weights", digests)
        chunks = [x for each in arrays for x in (each, bytes(-each.nbytes % ALIGNMENT))]
        if self.store.read(entry) is None and not self.store.write(entry, chunks):
            return False
        start = 0
        for array, digest in zip(arrays, digests, strict=True):
            self._note(array, _Packed(entry, start, array.nbytes, digest))
            start += array.nbytes + -array.nbytes % ALIGNMENT
        return True

    def _note(self, array: Array, place: _Packed) -> None:
        self._arrays[place.digest] = array
        self._places[id(array)] = weakref.ref(array), place

    def _referred(self, reference: Any) -> object:
        if isinstance(reference, int):
            return self._shared[reference]
        place = _Packed(**reference)
        if (array := self._arrays.get(place.digest)) is None:
            array = self._entry(place.entry)[place.start : place.start + place.nbytes]
            self._note(array, place)
        return array

    def _entry(self, name: str) -> Array:
        if (entry := self._entries.get(name)) is None:
            if (data := self.store.read(name)) is None:
                raise _MissingError
            entry = np.frombuffer(data, np.uint8)
            if entry.ctypes.data % ALIGNMENT:  # a small one, which was read and not mapped
                aligned = HOST.allocate(entry.nbytes)
                aligned[:] = entry
                entry = np.frombuffer(aligned.data, np.uint8)  # so that its slices hold it
            self._entries[name] = entry
        return entry


def _adopted(entries: Collection[str], arrays: Mapping[bytes, Array], array: Array) -> Array:
    """Returns the cache's array with these bytes if one is in use, so that they are held once."""
    return arrays.get(_digest(array), array) if entries else array


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.data).digest()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, references: dict[int, object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._references = references

    def persistent_id(self, obj: object) -> object:
        return self._references.get(id(obj))


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, referred: Callable[[Any], object]) -> None:
        super().__init__(file)
        self._referred = referred

    def persistent_load(self, pid: Any) -> object:
        return self._referred(pid)


NO_SNAPSHOTS = Snapshots(cache.Cache(None))
