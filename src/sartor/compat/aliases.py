"""`install`, which makes imports such as `import onnxruntime` load Sartor's stand-in."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sartor.support.errors import InputError

_STAND_INS = {
    "ai_edge_litert": "sartor.compat.litert",
    "tflite_runtime": "sartor.compat.litert",
    "onnxruntime": "sartor.compat.onnxruntime",
    "pyarmnn": "sartor.compat.pyarmnn",
}


class _AliasFinder:
    """A finder and loader for `sys.meta_path`, which imports a stand-in on first use."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package not in self.names:
            return None
        if (own := importlib.util.find_spec(_STAND_INS[package] + dot + rest)) is None:
            return None
        spec = ModuleSpec(name, self, origin=own.origin, loader_state=own.name)  # type: ignore[arg-type]
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Puts the stand-in itself in `sys.modules`, so that both names share its classes."""
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Answers libraries that ask `importlib.metadata` for a runtime's version.

        It answers only a query by name, so a listing of installed packages shows no stand-in.
        """
        name = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if name in self.names:
            from importlib.metadata import Distribution

            version = importlib.import_module(_STAND_INS[name]).__version__
            files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}

            class StandIn(Distribution):
                def read_text(self, filename: str) -> str | None:
                    return files.get(filename)

                def locate_file(self, path: Any) -> Any:
                    raise FileNotFoundError(path)

            yield StandIn()


_ALIASES = _AliasFinder()


def install(*names: str) -> None:
    """From now on, importing these packages or their submodules gives the stand-ins.

    The default is all of `ai_edge_litert`, `tflite_runtime`, `onnxruntime` and `pyarmnn`. If one of
    them is imported already, its importers would go on using it, so nothing is installed.
    """
    for name in names:
        if not isinstance(name, str) or name not in _STAND_INS:
            raise InputError(f"there is no stand-in for {name!r}, only for {', '.join(_STAND_INS)}")
    names = names or tuple(_STAND_INS)
    for name in names:
        if sys.modules.get(name) not in (None, sys.modules.get(_STAND_INS[name])):
            raise InputError(
                f"the real {name} is imported already: call install() before anything imports it, "
                "or name only the other packages"
            )
    _ALIASES.names.update(names)
    if _ALIASES not in sys.meta_path:
        sys.meta_path.insert(0, _ALIASES)  # type: ignore[arg-type, unused-ignore]
