"""Provides ONNX's protobuf message classes as `proto`, without importing the `onnx` package.

Importing `onnx` takes a second, nearly all of it for element types that few models have. Its
generated module needs only protobuf, which returns the same classes if `onnx` is imported later.
"""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING


def _generated() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = folders and importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", folders)
    if not spec or not spec.loader:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as proto
else:
    proto = _generated()

__all__ = ["proto"]
