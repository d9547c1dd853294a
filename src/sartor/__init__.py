"""Sartor runs TFLite and ONNX models on kernels that it writes for them at load time.

The names here and in `sartor.workloads` are public. Other modules may change in any release.
"""

from sartor.frontends.custom import Operator
from sartor.frontends.network import Network, Tensor
from sartor.ir import Quantization, TensorInfo
from sartor.runtime.arena import Arena
from sartor.runtime.loading import load
from sartor.runtime.model import Model
from sartor.runtime.observation import LayerOutput
from sartor.runtime.preprocessing import Preprocess
from sartor.runtime.specialisation import Placement
from sartor.runtime.stream import Stream
from sartor.support.errors import (
    BackendError,
    InputError,
    ModelError,
    SartorError,
    UnsupportedError,
)
from sartor.support.profiler import Event, Phase, Profiler, WorkloadInfo

__all__ = [
    "Arena",
    "BackendError",
    "Event",
    "InputError",
    "LayerOutput",
    "Model",
    "ModelError",
    "Network",
    "Operator",
    "Phase",
    "Placement",
    "Preprocess",
    "Profiler",
    "Quantization",
    "SartorError",
    "Stream",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "WorkloadInfo",
    "load",
]
