"""ONNX Runtime's functions that describe the installation, and its global switches.

The switches for logging, telemetry and CUDA have no effect here.
"""

from __future__ import annotations

from typing import Any

from sartor.compat.onnxruntime.errors import LibraryError
from sartor.compat.onnxruntime.session import PROVIDER

VERSION = "1.32.0"  # the release of ONNX Runtime whose interface this package follows

_SEVERITIES = range(5)


def get_available_providers() -> list[str]:
    """Returns only the CPU's, since callers' tensors are on the host whatever runs the model."""
    return [PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Sartor's stand-in for ONNX Runtime {VERSION}"


def set_default_logger_severity(severity: int) -> None:
    if severity not in _SEVERITIES:
        raise LibraryError(f"a severity is from 0 to 4, not {severity!r}")


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing, because Sartor keeps no log."""


def disable_telemetry_events() -> None:
    """Does nothing, because Sartor sends no telemetry."""


enable_telemetry_events = disable_telemetry_events


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Does nothing, because Sartor needs none of CUDA's libraries."""
