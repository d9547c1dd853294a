"""The TFLite importer. Importing a family's file puts its operators in the table."""

from sartor.frontends.tflite import (
    detection,
    elementwise,
    layers,
    quantized,
    reductions,
    shapes,
    transposed,
)
from sartor.frontends.tflite.reader import parse_tflite

__all__ = [
    "detection",
    "elementwise",
    "layers",
    "parse_tflite",
    "quantized",
    "reductions",
    "shapes",
    "transposed",
]
