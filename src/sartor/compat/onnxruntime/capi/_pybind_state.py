# ruff: noqa: F403
# mypy: implicit-reexport
"""The second name under which ONNX Runtime exposes its native module."""

from sartor.compat.onnxruntime.capi.onnxruntime_pybind11_state import *
