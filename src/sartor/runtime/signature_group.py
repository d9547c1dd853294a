"""`SignatureGroup`, through which the signatures of one TFLite file share variables and weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sartor.backends.handles import HOST
from sartor.backends.interface import Backend
from sartor.runtime.cache.programs import ProgramCache
from sartor.runtime.cache.sources import CachedModelFile
from sartor.runtime.cache.weights import WeightStore
from sartor.runtime.state import SharedVariables
from sartor.support import forks
from sartor.support.errors import InputError


class SignatureGroup:
    """Models that are loaded with the same `group=` share their variables and their weights.

    They must be signatures of one TFLite file, such as a language model's prefill and decode.
    """

    def __init__(self) -> None:
        self._variables = SharedVariables()
        self._compiling = forks.lock()  # since one thread at a time may add weights
        self._file: object = None  # its digests
        self._weights: WeightStore | None = None

    def _join(
        self, file: CachedModelFile, cache: ProgramCache, backends: Sequence[Backend]
    ) -> ProgramCache:
        """Admits a model of this file, and returns its `cache` with the group's weights."""
        with self._compiling:
            if self._file not in (None, (file.digest, file.side_files)):
                raise InputError("the group holds the signatures of another file")
            self._file = file.digest, file.side_files
            weights = self._weights = self._weights or WeightStore(file.store)
        for backend in (each for each in backends if each.memory is HOST):
            backend.adopt = weights.adopt
        return replace(cache, shared_weights=weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Models that are pickled together join one new group, and restore their variables."""
        return SignatureGroup, ()


def checked_group(group: SignatureGroup | None) -> SignatureGroup | None:
    if not isinstance(group, SignatureGroup | None):
        raise InputError(f"group must be a SignatureGroup, not {type(group).__name__}")
    return group
