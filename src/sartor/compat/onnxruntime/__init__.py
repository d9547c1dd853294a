# ruff: noqa: F401
# mypy: implicit-reexport
"""ONNX Runtime's interface on Sartor: `import sartor.compat.onnxruntime as ort`."""

from sartor.compat.onnxruntime import capi
from sartor.compat.onnxruntime.capi._pybind_state import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from sartor.compat.onnxruntime.capi.onnxruntime_inference_collection import (
    InferenceSession,
    IOBinding,
    OrtValue,
)
from sartor.compat.onnxruntime.installation import preload_dlls

__version__ = get_version_string()
