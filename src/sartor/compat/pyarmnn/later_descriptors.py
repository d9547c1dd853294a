# ruff: noqa: N815
"""The parameters of the layers that came after PyArmNN 20.08."""

from __future__ import annotations

from dataclasses import dataclass, field

from sartor.compat.pyarmnn import constants as c
from sartor.compat.pyarmnn.descriptors import PermutationVector, _Convolution, _LstmParts, _Record
from sartor.compat.pyarmnn.descriptors import Pooling2dDescriptor as _Pooling2d
from sartor.compat.pyarmnn.tensors import TensorShape


@dataclass
class BatchMatMulDescriptor(_Record):
    m_TransposeX: bool = False
    m_TransposeY: bool = False
    m_AdjointX: bool = False
    m_AdjointY: bool = False
    m_DataLayoutX: int = c.DataLayout_NCHW
    m_DataLayoutY: int = c.DataLayout_NCHW


@dataclass
class BroadcastToDescriptor(_Record):
    m_BroadcastToShape: TensorShape = field(default_factory=TensorShape._unset)


@dataclass
class ChannelShuffleDescriptor(_Record):
    m_NumGroups: int = 0
    m_Axis: int = 0


@dataclass
class _Depth(_Record):
    m_PadFront: int = 0
    m_PadBack: int = 0
    m_StrideZ: int = 0


@dataclass
class Convolution3dDescriptor(_Depth, _Convolution):
    m_DilationZ: int = 1
    m_DataLayout: int = c.DataLayout_NDHWC


@dataclass
class ElementwiseBinaryDescriptor(_Record):
    m_Operation: int = c.BinaryOperation_Add


@dataclass
class LogicalBinaryDescriptor(_Record):
    m_Operation: int = c.LogicalBinaryOperation_LogicalAnd


@dataclass
class Pooling3dDescriptor(_Depth, _Pooling2d):
    m_PoolDepth: int = 0
    m_DataLayout: int = c.DataLayout_NCDHW


@dataclass
class QLstmDescriptor(_LstmParts):
    m_CellClip: float = 0.0
    m_ProjectionClip: float = 0.0


@dataclass
class ReduceDescriptor(_Record):
    m_KeepDims: bool = False
    m_vAxis: list[int] = field(default_factory=list)
    m_ReduceOperation: int = c.ReduceOperation_Sum


@dataclass
class ScatterNdDescriptor(_Record):
    m_Function: int = c.ScatterNdFunction_Update
    m_InputEnabled: bool = True
    m_Axis: int = 0
    m_AxisEnabled: bool = False


@dataclass
class TileDescriptor(_Record):
    m_Multiples: list[int] = field(default_factory=list)


@dataclass
class TransposeDescriptor(_Record):
    """Axis `a` of the output is axis `m_DimMappings[a]` of the input, unlike in a Permute."""

    m_DimMappings: PermutationVector = field(default_factory=lambda: PermutationVector(()))
