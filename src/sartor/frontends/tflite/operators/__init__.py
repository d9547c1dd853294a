"""The converters of TFLite's operators, in one file for each family.

Importing a family's file registers its converters, so the `operator` table is complete when it is
imported from here.
"""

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
from sartor.frontends.tflite.table import operator

__all__ = [
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "operator",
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
