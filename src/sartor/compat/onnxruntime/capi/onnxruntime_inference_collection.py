"""The classes that the original writes in Python."""

from sartor.compat.onnxruntime.session import InferenceSession
from sartor.compat.onnxruntime.values import IOBinding, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
