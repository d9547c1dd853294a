"""The typed graph: tensor types, layouts, constants, values and layers."""

from sartor.ir.constant import Constant
from sartor.ir.extents import Open, Shape, ceil_div, is_one
from sartor.ir.graph import (
    Graph,
    Layer,
    Op,
    Value,
    apply,
    apply_all,
    constant,
    shape_of,
    shared_constant,
)
from sartor.ir.layout import Layout
from sartor.ir.types import Array, DType, Quantization, TensorInfo, TensorType

__all__ = [
    "Array",
    "Constant",
    "DType",
    "Graph",
    "Layer",
    "Layout",
    "Op",
    "Open",
    "Quantization",
    "Shape",
    "TensorInfo",
    "TensorType",
    "Value",
    "apply",
    "apply_all",
    "ceil_div",
    "constant",
    "is_one",
    "shape_of",
    "shared_constant",
]
