"""TFLite's operators on quantized tensors, with the arithmetic of LiteRT's reference kernels.

Those work some ratios of scales out in float32 and others in float64, and the last bit shows in
the results. Here a scale is a `np.float32` until `float` widens it.
"""

from sartor.frontends.tflite.quantized import activations, elementwise, layers, reductions, shapes

__all__ = ["activations", "elementwise", "layers", "reductions", "shapes"]
