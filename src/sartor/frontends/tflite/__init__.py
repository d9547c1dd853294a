"""The TFLite importer. Importing a family's file puts its operators in the table."""

from sartor.frontends.tflite.operators import (
    control,
    detection,
    elementwise,
    indexing,
    layers,
    quantized,
    randomness,
    recurrent,
    reductions,
    selection,
    shapes,
    signals,
    stablehlo,
    transposed,
    unpooling,
)
from sartor.frontends.tflite.reader import parse_tflite

__all__ = [
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "parse_tflite",
    "quantized",
    "randomness",
    "recurrent",
    "reductions",
    "selection",
    "shapes",
    "signals",
    "stablehlo",
    "transposed",
    "unpooling",
]
