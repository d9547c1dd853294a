"""The back ends, by name. Each is imported only when it is asked for."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

from sartor.backends.interface import Backend, Options
from sartor.support.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN = {
    "reference": "sartor.backends.reference:ReferenceBackend",
    "cpu": "sartor.backends.cpu:CpuBackend",
    "opencl": "sartor.backends.opencl:OpenClBackend",
}
ENTRY_POINT_GROUP = "sartor.backends"


def names() -> list[str]:
    """Those that are built in, then those of other packages."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(each.name for each in _entry_points())]))


def start(name: str, options: Options) -> Backend:
    if name in BUILT_IN:
        backend: Backend = pkgutil.resolve_name(BUILT_IN[name])(options)
        return backend
    offers = {each.value: each for each in _entry_points() if each.name == name}
    if not offers:
        raise BackendError(f"there is no back end {name!r}; choose from {', '.join(names())}")
    if len(offers) > 1:
        raise BackendError(f"several packages offer a back end {name!r}: {', '.join(offers)}")
    (entry,) = offers.values()
    return _start_outside(entry, options)


def _entry_points() -> list[EntryPoint]:
    """Importing the module and searching the installed packages both take long."""
    metadata = importlib.import_module("importlib.metadata")
    return list(metadata.entry_points(group=ENTRY_POINT_GROUP))


def _start_outside(entry: EntryPoint, options: Options) -> Backend:
    try:
        kind = entry.load()
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            raise TypeError("it is no subclass of sartor.workloads.Backend")
        if getattr(kind, "name", None) != entry.name:
            raise TypeError(f"its `name` must be {entry.name!r}")
        return kind(options)
    except BackendError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise BackendError(f"back end {entry.name!r} ({entry.value}) is broken: {cause}") from error
