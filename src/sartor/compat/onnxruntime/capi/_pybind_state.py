# ruff: noqa: F403
# mypy: implicit-reexport
"""Another name for the original's native module."""

from sartor.compat.onnxruntime.capi.onnxruntime_pybind11_state import *
