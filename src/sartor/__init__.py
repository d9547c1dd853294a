"""Sartor runs TFLite and ONNX models on kernels that it writes for them at load time.

The names here are the public interface. The modules below are not, and may change in any release.
"""

from sartor.frontends.network import Network, Tensor
from sartor.ir import Quantization, TensorInfo
from sartor.runtime.arena import Arena
from sartor.runtime.model import Model, load
from sartor.runtime.specialisation import Placement
from sartor.support.errors import (
    BackendError,
    InputError,
    ModelError,
    SartorError,
    UnsupportedError,
)

__all__ = [
    "Arena",
    "BackendError",
    "InputError",
    "Model",
    "ModelError",
    "Network",
    "Placement",
    "Quantization",
    "SartorError",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "load",
]
