# ruff: noqa: F401, F403, N802
# mypy: implicit-reexport
"""PyArmNN's interface on Sartor: `import sartor.compat.pyarmnn as ann`."""

from sartor.compat.pyarmnn.constants import *
from sartor.compat.pyarmnn.descriptors import (
    ActivationDescriptor,
    ArgMinMaxDescriptor,
    BatchNormalizationDescriptor,
    BatchToSpaceNdDescriptor,
    ComparisonDescriptor,
    Convolution2dDescriptor,
    DepthToSpaceDescriptor,
    DepthwiseConvolution2dDescriptor,
    DetectionPostProcessDescriptor,
    ElementwiseUnaryDescriptor,
    FakeQuantizationDescriptor,
    FillDescriptor,
    FullyConnectedDescriptor,
    GatherDescriptor,
    InstanceNormalizationDescriptor,
    L2NormalizationDescriptor,
    LstmDescriptor,
    LstmInputParams,
    MeanDescriptor,
    NormalizationDescriptor,
    PadDescriptor,
    PermutationVector,
    PermuteDescriptor,
    Pooling2dDescriptor,
    QuantizedLstmInputParams,
    ReshapeDescriptor,
    ResizeDescriptor,
    SliceDescriptor,
    SoftmaxDescriptor,
    SpaceToBatchNdDescriptor,
    SpaceToDepthDescriptor,
    StackDescriptor,
    StandInDescriptor,
    StridedSliceDescriptor,
    TransposeConvolution2dDescriptor,
)
from sartor.compat.pyarmnn.descriptors import LstmDescriptor as UnidirectionalSequenceLstmDescriptor
from sartor.compat.pyarmnn.graph import IConnectableLayer, IInputSlot, IOutputSlot
from sartor.compat.pyarmnn.later_descriptors import (
    BatchMatMulDescriptor,
    BroadcastToDescriptor,
    ChannelShuffleDescriptor,
    Convolution3dDescriptor,
    ElementwiseBinaryDescriptor,
    LogicalBinaryDescriptor,
    Pooling3dDescriptor,
    QLstmDescriptor,
    ReduceDescriptor,
    ScatterNdDescriptor,
    TileDescriptor,
    TransposeDescriptor,
)
from sartor.compat.pyarmnn.network import INetwork
from sartor.compat.pyarmnn.parsers import IOnnxParser, ITfLiteParser, TfLiteParserOptions
from sartor.compat.pyarmnn.profiling import IProfiler, ProfilerData, get_profiling_data
from sartor.compat.pyarmnn.runtime import (
    BackendId,
    CreationOptions,
    IDeviceSpec,
    INetworkProperties,
    IOptimizedNetwork,
    IRuntime,
    Optimize,
    OptimizerOptions,
)
from sartor.compat.pyarmnn.tensors import (
    ConstTensor,
    Tensor,
    TensorInfo,
    TensorShape,
    dequantize,
    make_input_tensors,
    make_output_tensors,
    quantize,
    workload_tensors_to_ndarray,
)
from sartor.compat.pyarmnn.views import (
    ConcatDescriptor,
    CreateDescriptorForConcatenation,
    SplitterDescriptor,
)

# The release whose interface this is. Arm NN 20.08 gives its library's version here.
ARMNN_VERSION = __version__ = "22.0.0"


def GetVersion() -> str:
    return ARMNN_VERSION


def GetMajorVersion() -> str:
    return ARMNN_VERSION.split(".")[0]


def GetMinorVersion() -> str:
    return ARMNN_VERSION.split(".")[1]
