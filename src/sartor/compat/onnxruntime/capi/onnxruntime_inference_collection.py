"""The module in which ONNX Runtime defines its Python classes, for programs that import it."""

from sartor.compat.onnxruntime.session import InferenceSession
from sartor.compat.onnxruntime.values import IOBinding, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
