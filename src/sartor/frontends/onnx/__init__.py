"""The ONNX importer. Importing a family's file puts its operators in the table."""

from sartor.frontends.onnx import (
    constants,
    elementwise,
    layers,
    microsoft,
    quantized,
    reductions,
    resize,
    shapes,
    transposed,
)
from sartor.frontends.onnx.reader import parse_onnx

__all__ = [
    "constants",
    "elementwise",
    "layers",
    "microsoft",
    "parse_onnx",
    "quantized",
    "reductions",
    "resize",
    "shapes",
    "transposed",
]
