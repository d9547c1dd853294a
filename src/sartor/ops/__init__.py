"""The graph's operators. Each is its descriptor, shape rule, NumPy reference and lowering."""

from sartor.ops.activations import Clamp, Elu, HardSigmoid, LeakyRelu, PRelu
from sartor.ops.detection import DetectionPostProcess
from sartor.ops.elementwise import (
    Binary,
    BinaryFunction,
    Cast,
    Reinterpret,
    Select,
    Unary,
    UnaryFunction,
)
from sartor.ops.fixed_point import Requantize, Rounding
from sartor.ops.indexing import Gather, GatherElements, GatherND, Pad, PadMode
from sartor.ops.linear import Conv, ConvTranspose, MatMul
from sartor.ops.matrices import Determinant
from sartor.ops.narrowing import Narrow
from sartor.ops.normalization import BatchNorm, Softmax
from sartor.ops.pooling import Pool, Pooling
from sartor.ops.quantization import Dequantize, Quantize, Rescale, Ties
from sartor.ops.recurrence import Recurrence
from sartor.ops.reductions import ArgExtreme, Reduce, Reduction
from sartor.ops.regions import RegionPool, RegionPooling
from sartor.ops.resize import Coordinates, Interpolation, Resize
from sartor.ops.scatter import ScatterND
from sartor.ops.series import Cumulative, Fourier, TopK
from sartor.ops.sliding import Sliding
from sartor.ops.stored_arithmetic import CentredProduct, QuantizedAdd, QuantizedDiv
from sartor.ops.stored_layer_norm import WordLayerNorm
from sartor.ops.stored_resize import QuantizedResize
from sartor.ops.stored_rows import ByteL2Normalization, ByteLogSoftmax, ByteSoftmax, WordSoftmax
from sartor.ops.tables import Lookup
from sartor.ops.views import Broadcast, Concat, Region, Relabel, Reshape, Split, Transpose

__all__ = [
    "ArgExtreme",
    "BatchNorm",
    "Binary",
    "BinaryFunction",
    "Broadcast",
    "ByteL2Normalization",
    "ByteLogSoftmax",
    "ByteSoftmax",
    "Cast",
    "CentredProduct",
    "Clamp",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Coordinates",
    "Cumulative",
    "Dequantize",
    "DetectionPostProcess",
    "Determinant",
    "Elu",
    "Fourier",
    "Gather",
    "GatherElements",
    "GatherND",
    "HardSigmoid",
    "Interpolation",
    "LeakyRelu",
    "Lookup",
    "MatMul",
    "Narrow",
    "PRelu",
    "Pad",
    "PadMode",
    "Pool",
    "Pooling",
    "Quantize",
    "QuantizedAdd",
    "QuantizedDiv",
    "QuantizedResize",
    "Recurrence",
    "Reduce",
    "Reduction",
    "Region",
    "RegionPool",
    "RegionPooling",
    "Reinterpret",
    "Relabel",
    "Requantize",
    "Rescale",
    "Reshape",
    "Resize",
    "Rounding",
    "ScatterND",
    "Select",
    "Sliding",
    "Softmax",
    "Split",
    "Ties",
    "TopK",
    "Transpose",
    "Unary",
    "UnaryFunction",
    "WordLayerNorm",
    "WordSoftmax",
]
