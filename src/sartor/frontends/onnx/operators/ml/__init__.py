"""The numeric operators of `ai.onnx.ml`, which exporters for scikit-learn and the like write.

They keep their parameters in attributes. Where ONNX's specification leaves a case open, they follow
ONNX Runtime, against which those exporters are tested.
"""

from sartor.frontends.onnx.operators.ml import features, linear, support_vectors, trees

__all__ = ["features", "linear", "support_vectors", "trees"]
