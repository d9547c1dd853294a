"""TFLite's operators on quantized tensors, with the arithmetic of LiteRT's reference kernels.

Those work multipliers out in float64 and most tables in float32, and the last bit of either shows
in the results.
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
