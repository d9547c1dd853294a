"""The ONNX importer. Importing a family's file puts its operators in the table.

None of them imports `onnx`, so a converted model loads without it. `reader` reads a file.
"""

from sartor.frontends.onnx import sequences
from sartor.frontends.onnx.operators import (
    attention,
    constants,
    control,
    einsum,
    elementwise,
    fused,
    indexing,
    layers,
    microsoft,
    ml,
    normalization,
    quantized,
    randomness,
    recurrent,
    reductions,
    resize,
    retired,
    sampling,
    selection,
    shapes,
    signals,
    transposed,
    windows,
)

__all__ = [
    "attention",
    "constants",
    "control",
    "einsum",
    "elementwise",
    "fused",
    "indexing",
    "layers",
    "microsoft",
    "ml",
    "normalization",
    "quantized",
    "randomness",
    "recurrent",
    "reductions",
    "resize",
    "retired",
    "sampling",
    "selection",
    "sequences",
    "shapes",
    "signals",
    "transposed",
    "windows",
]
