"""The ONNX importer. Importing a family's file puts its operators in the table."""

from sartor.frontends.onnx import (
    constants,
    control,
    elementwise,
    layers,
    microsoft,
    quantized,
    randomness,
    recurrent,
    reductions,
    resize,
    selection,
    shapes,
    transposed,
)
from sartor.frontends.onnx.reader import parse_onnx

__all__ = [
    "constants",
    "control",
    "elementwise",
    "layers",
    "microsoft",
    "parse_onnx",
    "quantized",
    "randomness",
    "recurrent",
    "reductions",
    "resize",
    "selection",
    "shapes",
    "transposed",
]
