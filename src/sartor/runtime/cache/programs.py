"""A model's executables in the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from sartor.backends.interface import Backend
from sartor.compiler.executable import Executable
from sartor.support import cache

T = TypeVar("T")


@dataclass(eq=False)
class ProgramCache:
    """The entries of one model with one set of options, which `facts` spell out."""

    store: cache.Cache
    facts: tuple[object, ...] = ()
    backends: Sequence[Backend] = ()

    def narrowed(self, *facts: object) -> ProgramCache:
        return replace(self, facts=(*self.facts, *facts))

    def remembered(self, what: str, make: Callable[[], T]) -> T:
        return make()

    def fetch(self, what: str) -> object:
        return None

    def store_value(self, what: str, value: object) -> None:
        pass

    def fetch_next(self) -> Executable | None:
        """Returns the next stored executable that this model has not yet had, if there is one."""
        return None

    def keep(self, executable: Executable) -> Executable:
        """Stores an executable, and returns the one to use in its place."""
        return executable


NO_CACHE = ProgramCache(cache.Cache(None))
