"""Converters for quantized operators, which match LiteRT's reference kernels bit for bit.

Those kernels compute multipliers in float64 and most lookup tables in float32. The last bit of
either shows in the results, so the code here keeps their types and their order of operations.
"""

from sartor.frontends.tflite.operators.quantized import (
    activations,
    blockwise,
    elementwise,
    layers,
    reductions,
    shapes,
)

__all__ = ["activations", "blockwise", "elementwise", "layers", "reductions", "shapes"]
