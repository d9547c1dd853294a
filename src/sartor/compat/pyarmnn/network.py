# ruff: noqa: N802, N803
"""INetwork. Its arguments have PyArmNN's names, since scripts may pass them by name."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import NoReturn

from sartor.compat.pyarmnn import descriptors as d
from sartor.compat.pyarmnn import later_descriptors as later
from sartor.compat.pyarmnn.conversion import Source, converted
from sartor.compat.pyarmnn.errors import LibraryError, require, require_type
from sartor.compat.pyarmnn.graph import IConnectableLayer as Layer
from sartor.compat.pyarmnn.recurrent import FOUR_GATES, lstm_fields, with_tanh
from sartor.compat.pyarmnn.tensors import ConstTensor
from sartor.compat.pyarmnn.views import ConcatDescriptor, SplitterDescriptor

Name = str | None


def _lacking(kind: str) -> NoReturn:
    raise LibraryError(f"Sartor has no {kind} layer so far")


def _lstm_constants(descriptor: d.LstmDescriptor, params: object) -> list[ConstTensor]:
    fields = [field for group in lstm_fields(descriptor).values() for field in group]
    for field in fields:
        require(getattr(params, field) is not None, f"{field} is not set")
    return [getattr(params, field) for field in fields]


class INetwork:
    """Layers are only noted here. `Optimize` checks them, once they have been connected."""

    def __init__(self) -> None:
        self._layers: list[Layer] = []
        self._parsed: Source | None = None

    def _source(self) -> Source:
        return self._parsed or converted(self._layers)

    def _add(
        self,
        kind: str,
        name: Name,
        parameters: object = None,
        constants: Sequence[ConstTensor] = (),
        *,
        inputs: int = 1,
        outputs: int = 1,
    ) -> Layer:
        require(self._parsed is None, "a network that a parser made takes no further layers")
        require_type(name or "", str)
        for each in constants:
            require_type(each, ConstTensor)
        parameters, constants = copy.deepcopy((parameters, constants))
        self._layers.append(Layer(kind, name or "", parameters, constants, (inputs, outputs)))
        return self._layers[-1]

    def _described(
        self,
        kind: str,
        name: Name,
        descriptor: object,
        constants: Sequence[ConstTensor] = (),
        inputs: int = 1,
    ) -> Layer:
        wanted = f"{kind.replace('LogSoftmax', 'Softmax')}Descriptor"
        require_type(descriptor, getattr(d, wanted, None) or getattr(later, wanted))
        return self._add(kind, name, descriptor, constants, inputs=inputs)

    def _weighted(
        self, kind: str, name: Name, descriptor: object, weights: ConstTensor | Name, biases: object
    ) -> Layer:
        """A name may come in place of either. Without weights, both are inputs of the layer."""
        if weights is None or isinstance(weights, str):
            require(biases is None, "biases that are a constant need weights that are one")
            inputs = 2 + bool(getattr(descriptor, "m_BiasEnabled", False))
            return self._described(kind, weights or name, descriptor, inputs=inputs)
        if isinstance(biases, str):
            name, biases = biases, None
        if not getattr(descriptor, "m_BiasEnabled", False):
            return self._described(kind, name, descriptor, [weights])
        if not isinstance(biases, ConstTensor):
            raise LibraryError(f"a {kind} layer with m_BiasEnabled needs a ConstTensor of biases")
        return self._described(kind, name, descriptor, [weights, biases])

    def _bound(self, kind: str, name: Name, id: int) -> Layer:
        taken = any((each._kind, each._parameters) == (kind, id) for each in self._layers)
        require(not taken, f"there is an {kind.lower()} with id {id} already")
        inputs = int(kind == "Output")
        return self._add(kind, name, operator.index(id), inputs=inputs, outputs=1 - inputs)

    def AddInputLayer(self, id: int, name: Name = None) -> Layer:
        return self._bound("Input", name, id)

    def AddOutputLayer(self, id: int, name: Name = None) -> Layer:
        return self._bound("Output", name, id)

    def AddConstantLayer(self, input: ConstTensor, name: Name = None) -> Layer:
        return self._add("Constant", name, None, [input], inputs=0)

    def AddConcatLayer(self, concatDescriptor: ConcatDescriptor, name: Name = None) -> Layer:
        require_type(concatDescriptor, ConcatDescriptor)
        return self._add("Concat", name, concatDescriptor, inputs=concatDescriptor.GetNumViews())

    def AddSplitterLayer(self, splitterDescriptor: SplitterDescriptor, name: Name = None) -> Layer:
        require_type(splitterDescriptor, SplitterDescriptor)
        count = splitterDescriptor.GetNumViews()
        return self._add("Splitter", name, splitterDescriptor, outputs=count)

    def AddStackLayer(self, descriptor: d.StackDescriptor, name: Name = None) -> Layer:
        require_type(descriptor, d.StackDescriptor)
        return self._add("Stack", name, descriptor, inputs=descriptor.m_NumInputs)

    def AddBatchNormalizationLayer(
        self,
        desc: d.BatchNormalizationDescriptor,
        mean: ConstTensor,
        variance: ConstTensor,
        beta: ConstTensor,
        gamma: ConstTensor,
        name: Name = None,
    ) -> Layer:
        return self._described("BatchNormalization", name, desc, [mean, variance, beta, gamma])

    def AddConvolution2dLayer(
        self,
        convolution2dDescriptor: d.Convolution2dDescriptor,
        weights: ConstTensor | Name = None,
        biases: ConstTensor | Name = None,
        name: Name = None,
    ) -> Layer:
        return self._weighted("Convolution2d", name, convolution2dDescriptor, weights, biases)

    def AddDepthwiseConvolution2dLayer(
        self,
        convolution2dDescriptor: d.DepthwiseConvolution2dDescriptor,
        weights: ConstTensor | Name = None,
        biases: ConstTensor | Name = None,
        name: Name = None,
    ) -> Layer:
        return self._weighted(
            "DepthwiseConvolution2d", name, convolution2dDescriptor, weights, biases
        )

    def AddTransposeConvolution2dLayer(
        self,
        descriptor: d.TransposeConvolution2dDescriptor,
        weights: ConstTensor,
        biases: ConstTensor | Name = None,
        name: Name = None,
    ) -> Layer:
        return self._weighted("TransposeConvolution2d", name, descriptor, weights, biases)

    def AddFullyConnectedLayer(
        self,
        fullyConnectedDescriptor: d.FullyConnectedDescriptor,
        weights: ConstTensor | Name = None,
        biases: ConstTensor | Name = None,
        name: Name = None,
    ) -> Layer:
        return self._weighted("FullyConnected", name, fullyConnectedDescriptor, weights, biases)

    def AddActivationLayer(
        self, activationDescriptor: d.ActivationDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Activation", name, activationDescriptor)

    def AddArgMinMaxLayer(self, desc: d.ArgMinMaxDescriptor, name: Name = None) -> Layer:
        return self._described("ArgMinMax", name, desc)

    def AddBatchToSpaceNdLayer(
        self, batchToSpaceNdDescriptor: d.BatchToSpaceNdDescriptor, name: Name = None
    ) -> Layer:
        return self._described("BatchToSpaceNd", name, batchToSpaceNdDescriptor)

    def AddComparisonLayer(
        self, comparisonDescriptor: d.ComparisonDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Comparison", name, comparisonDescriptor, inputs=2)

    def AddDepthToSpaceLayer(
        self, depthToSpaceDescriptor: d.DepthToSpaceDescriptor, name: Name = None
    ) -> Layer:
        return self._described("DepthToSpace", name, depthToSpaceDescriptor)

    def AddElementwiseUnaryLayer(
        self, elementwiseUnaryDescriptor: d.ElementwiseUnaryDescriptor, name: Name = None
    ) -> Layer:
        return self._described("ElementwiseUnary", name, elementwiseUnaryDescriptor)

    def AddFillLayer(self, fillDescriptor: d.FillDescriptor, name: Name = None) -> Layer:
        return self._described("Fill", name, fillDescriptor)

    def AddGatherLayer(self, descriptor: d.GatherDescriptor, name: Name = None) -> Layer:
        return self._described("Gather", name, descriptor, inputs=2)

    def AddInstanceNormalizationLayer(
        self, desc: d.InstanceNormalizationDescriptor, name: Name = None
    ) -> Layer:
        return self._described("InstanceNormalization", name, desc)

    def AddL2NormalizationLayer(
        self, desc: d.L2NormalizationDescriptor, name: Name = None
    ) -> Layer:
        return self._described("L2Normalization", name, desc)

    def AddLogSoftmaxLayer(
        self, logSoftmaxDescriptor: d.SoftmaxDescriptor, name: Name = None
    ) -> Layer:
        return self._described("LogSoftmax", name, logSoftmaxDescriptor)

    def AddMeanLayer(self, meanDescriptor: d.MeanDescriptor, name: Name = None) -> Layer:
        return self._described("Mean", name, meanDescriptor)

    def AddNormalizationLayer(
        self, normalizationDescriptor: d.NormalizationDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Normalization", name, normalizationDescriptor)

    def AddPadLayer(self, padDescriptor: d.PadDescriptor, name: Name = None) -> Layer:
        return self._described("Pad", name, padDescriptor)

    def AddPermuteLayer(self, permuteDescriptor: d.PermuteDescriptor, name: Name = None) -> Layer:
        return self._described("Permute", name, permuteDescriptor)

    def AddPooling2dLayer(
        self, pooling2dDescriptor: d.Pooling2dDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Pooling2d", name, pooling2dDescriptor)

    def AddReshapeLayer(self, reshapeDescriptor: d.ReshapeDescriptor, name: Name = None) -> Layer:
        return self._described("Reshape", name, reshapeDescriptor)

    def AddResizeLayer(self, resizeDescriptor: d.ResizeDescriptor, name: Name = None) -> Layer:
        return self._described("Resize", name, resizeDescriptor)

    def AddSliceLayer(self, sliceDescriptor: d.SliceDescriptor, name: Name = None) -> Layer:
        return self._described("Slice", name, sliceDescriptor)

    def AddSoftmaxLayer(self, softmaxDescriptor: d.SoftmaxDescriptor, name: Name = None) -> Layer:
        return self._described("Softmax", name, softmaxDescriptor)

    def AddSpaceToBatchNdLayer(
        self, spaceToBatchNdDescriptor: d.SpaceToBatchNdDescriptor, name: Name = None
    ) -> Layer:
        return self._described("SpaceToBatchNd", name, spaceToBatchNdDescriptor)

    def AddSpaceToDepthLayer(
        self, spaceToDepthDescriptor: d.SpaceToDepthDescriptor, name: Name = None
    ) -> Layer:
        return self._described("SpaceToDepth", name, spaceToDepthDescriptor)

    def AddStridedSliceLayer(
        self, stridedSliceDescriptor: d.StridedSliceDescriptor, name: Name = None
    ) -> Layer:
        return self._described("StridedSlice", name, stridedSliceDescriptor)

    def AddAdditionLayer(self, name: Name = None) -> Layer:
        return self._add("Addition", name, inputs=2)

    def AddSubtractionLayer(self, name: Name = None) -> Layer:
        return self._add("Subtraction", name, inputs=2)

    def AddMultiplicationLayer(self, name: Name = None) -> Layer:
        return self._add("Multiplication", name, inputs=2)

    def AddDivisionLayer(self, name: Name = None) -> Layer:
        return self._add("Division", name, inputs=2)

    def AddMaximumLayer(self, name: Name = None) -> Layer:
        return self._add("Maximum", name, inputs=2)

    def AddMinimumLayer(self, name: Name = None) -> Layer:
        return self._add("Minimum", name, inputs=2)

    def AddPreluLayer(self, name: Name = None) -> Layer:
        return self._add("Prelu", name, inputs=2)

    def AddFloorLayer(self, name: Name = None) -> Layer:
        return self._add("Floor", name)

    def AddQuantizeLayer(self, name: Name = None) -> Layer:
        return self._add("Quantize", name)

    def AddDequantizeLayer(self, name: Name = None) -> Layer:
        return self._add("Dequantize", name)

    def AddRankLayer(self, name: Name = None) -> Layer:
        return self._add("Rank", name)

    def AddBatchMatMulLayer(
        self, descriptor: later.BatchMatMulDescriptor, name: Name = None
    ) -> Layer:
        return self._described("BatchMatMul", name, descriptor, inputs=2)

    def AddBroadcastToLayer(
        self, descriptor: later.BroadcastToDescriptor, name: Name = None
    ) -> Layer:
        return self._described("BroadcastTo", name, descriptor)

    def AddChannelShuffleLayer(
        self, channelShuffleDescriptor: later.ChannelShuffleDescriptor, name: Name = None
    ) -> Layer:
        return self._described("ChannelShuffle", name, channelShuffleDescriptor)

    def AddConvolution3dLayer(
        self, convolution3dDescriptor: later.Convolution3dDescriptor, name: Name = None
    ) -> Layer:
        return self._weighted("Convolution3d", name, convolution3dDescriptor, None, None)

    def AddElementwiseBinaryLayer(
        self, elementwiseBinaryDescriptor: later.ElementwiseBinaryDescriptor, name: Name = None
    ) -> Layer:
        return self._described("ElementwiseBinary", name, elementwiseBinaryDescriptor, inputs=2)

    def AddLogicalBinaryLayer(
        self, logicalBinaryDescriptor: later.LogicalBinaryDescriptor, name: Name = None
    ) -> Layer:
        return self._described("LogicalBinary", name, logicalBinaryDescriptor, inputs=2)

    def AddPooling3dLayer(
        self, pooling3dDescriptor: later.Pooling3dDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Pooling3d", name, pooling3dDescriptor)

    def AddReduceLayer(self, reduceDescriptor: later.ReduceDescriptor, name: Name = None) -> Layer:
        return self._described("Reduce", name, reduceDescriptor)

    def AddScatterNdLayer(self, descriptor: later.ScatterNdDescriptor, name: Name = None) -> Layer:
        return self._described("ScatterNd", name, descriptor, inputs=3)

    def AddTileLayer(self, descriptor: later.TileDescriptor, name: Name = None) -> Layer:
        return self._described("Tile", name, descriptor)

    def AddTransposeLayer(
        self, transposeDescriptor: later.TransposeDescriptor, name: Name = None
    ) -> Layer:
        return self._described("Transpose", name, transposeDescriptor)

    def AddCastLayer(self, name: Name = None) -> Layer:
        return self._add("Cast", name)

    def AddGatherNdLayer(self, name: Name = None) -> Layer:
        return self._add("GatherNd", name, inputs=2)

    def AddReverseV2Layer(self, name: Name = None) -> Layer:
        return self._add("ReverseV2", name, inputs=2)

    def AddShapeLayer(self, name: Name = None) -> Layer:
        return self._add("Shape", name)

    def AddDetectionPostProcessLayer(
        self, descriptor: d.DetectionPostProcessDescriptor, anchors: ConstTensor, name: Name = None
    ) -> Layer:
        require_type(descriptor, d.DetectionPostProcessDescriptor)
        return self._add("DetectionPostProcess", name, descriptor, [anchors], inputs=2, outputs=4)

    def AddLstmLayer(
        self, descriptor: d.LstmDescriptor, params: d.LstmInputParams, name: Name = None
    ) -> Layer:
        require_type(descriptor, d.LstmDescriptor)
        return self._lstm("Lstm", name, descriptor, params, outputs=4)

    def AddUnidirectionalSequenceLstmLayer(
        self, descriptor: d.LstmDescriptor, params: d.LstmInputParams, name: Name = None
    ) -> Layer:
        require_type(descriptor, d.LstmDescriptor)
        return self._lstm("UnidirectionalSequenceLstm", name, descriptor, params)

    def AddQLstmLayer(
        self, descriptor: later.QLstmDescriptor, params: d.LstmInputParams, name: Name = None
    ) -> Layer:
        require_type(descriptor, later.QLstmDescriptor)
        return self._lstm("QLstm", name, with_tanh(descriptor), params)

    def _lstm(
        self,
        kind: str,
        name: Name,
        descriptor: d.LstmDescriptor,
        params: d.LstmInputParams,
        outputs: int = 3,
    ) -> Layer:
        require_type(params, d.LstmInputParams)
        constants = _lstm_constants(descriptor, params)
        if descriptor.m_ProjectionEnabled:
            require(params.m_ProjectionWeights is not None, "m_ProjectionWeights is not set")
            projection = (params.m_ProjectionWeights, params.m_ProjectionBias)
            constants += [each for each in projection if each is not None]
        return self._add(kind, name, descriptor, constants, inputs=3, outputs=outputs)

    def AddQuantizedLstmLayer(self, params: d.QuantizedLstmInputParams, name: Name = None) -> Layer:
        require_type(params, d.QuantizedLstmInputParams)
        constants = _lstm_constants(FOUR_GATES, params)
        return self._add("QuantizedLstm", name, FOUR_GATES, constants, inputs=3, outputs=2)

    def AddMergeLayer(self, *arguments: object, **named: object) -> Layer:
        _lacking("Merge")

    def AddSwitchLayer(self, *arguments: object, **named: object) -> Layer:
        _lacking("Switch")

    def AddStandInLayer(self, *arguments: object, **named: object) -> Layer:
        _lacking("StandIn")
