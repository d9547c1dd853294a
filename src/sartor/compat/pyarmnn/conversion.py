"""Converts the connected layers of an `INetwork` to a `sartor.Network`."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sartor
from sartor.compat.pyarmnn import constants as c
from sartor.compat.pyarmnn.errors import LibraryError, as_library_error, require
from sartor.compat.pyarmnn.graph import IConnectableLayer, IOutputSlot
from sartor.compat.pyarmnn.layers.context import LayerContext
from sartor.compat.pyarmnn.layers.table import CONVERTERS, TAKE_QUANTIZED
from sartor.compat.pyarmnn.tensors import TensorInfo


@dataclass(frozen=True)
class BindingPoint:
    """An input or output of a network: the Sartor model's name for it, and the script's view."""

    name: str
    info: TensorInfo


@dataclass(frozen=True)
class ModelSource:
    """What `sartor.load` needs to load a network, and its inputs and outputs by binding id."""

    model: Any
    inputs: Mapping[int, BindingPoint]
    outputs: Mapping[int, BindingPoint]
    shapes: Mapping[str, Sequence[int]] | None = None


class _NetworkWithLayerNames(sartor.Network):
    """Names every call after the Arm NN layer that is being converted, which may need several."""

    layer_name = ""

    def _default_name(self, kind: str) -> str:
        return self.layer_name


def convert_layers(layers: Sequence[IConnectableLayer]) -> ModelSource:
    """Builds the network, and checks each layer's outputs against what the script declared."""
    net = _NetworkWithLayerNames()
    tensors: dict[IOutputSlot, sartor.Tensor] = {}
    infos: dict[IOutputSlot, TensorInfo] = {}
    inputs, outputs = {}, {}
    for layer in _topological_order(layers):
        net.layer_name = layer.GetName() or f"{layer._kind}_{layer.GetGuid()}"
        sources = _connected_slots(layer)
        with as_library_error(str(layer)):
            declared = [_declared_info(slot) for slot in layer._outputs]
            infos.update(zip(layer._outputs, declared, strict=True))
            if layer._kind == "Input":
                (info,) = declared
                port = inputs[layer._parameters] = BindingPoint(f"input {layer._parameters}", info)
                shape, quantization = tuple(info.GetShape()), info._quantization
                results = [net.input(port.name, shape, info._dtype, quantization=quantization)]
            elif layer._kind == "Output":
                (source,) = sources
                port = outputs[layer._parameters] = BindingPoint(
                    f"output {layer._parameters}", infos[source]
                )
                net.output(tensors[source], port.name)
                results = []
            else:
                results = _convert_layer(net, layer, [tensors[each] for each in sources], declared)
        tensors.update(zip(layer._outputs, results, strict=True))
    require(outputs, "the network has no output layer")
    return ModelSource(net, inputs, outputs)


def _connected_slots(layer: IConnectableLayer) -> list[IOutputSlot]:
    """Returns the output slot that feeds each of the layer's inputs."""
    sources = [slot._source for slot in layer._inputs]
    if None in sources:
        raise LibraryError(f"input {sources.index(None)} of {layer} is not connected")
    return [each for each in sources if each is not None]


def _topological_order(layers: Sequence[IConnectableLayer]) -> list[IConnectableLayer]:
    """Returns the inputs, the outputs and the layers that those need, each after its sources."""
    known, needs = set(layers), {}
    pending = [each for each in layers if each._kind in ("Input", "Output")]
    while pending:
        if (layer := pending.pop()) not in needs:
            require(layer in known, f"{layer} belongs to another network")
            needs[layer] = [each._owner for each in _connected_slots(layer)]
            pending += needs[layer]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise LibraryError(f"{error.args[1][0]} depends on itself") from None


def _declared_info(slot: IOutputSlot) -> TensorInfo:
    """Returns a copy of the `TensorInfo` that the script set on the slot."""
    require(slot.IsTensorInfoSet(), f"output {slot.CalculateIndexOnOwner()} has no TensorInfo")
    info = TensorInfo(slot.GetTensorInfo())
    if slot._owner._kind == "Softmax" and info.GetDataType() == c.DataType_QAsymmU8:
        info.SetQuantizationScale(1 / 256)  # Arm NN's optimiser overrides the script too
        info.SetQuantizationOffset(0)
    return info


def _convert_layer(
    net: sartor.Network,
    layer: IConnectableLayer,
    inputs: list[sartor.Tensor],
    declared: Sequence[TensorInfo],
) -> list[sartor.Tensor]:
    require(declared, "it has no outputs")
    for each in layer._constants:
        info = declared[0] if layer._kind == "Constant" else each.GetInfo()
        inputs.append(net.constant(each._array(), quantization=_constant_quantization(info, layer)))
    if layer._kind not in TAKE_QUANTIZED:
        inputs = [net.dequantize(each) if each.quantization else each for each in inputs]
    context = LayerContext(net, layer._parameters, declared[0], bool(layer._constants))
    results = CONVERTERS[layer._kind](context, *inputs)
    results = results if isinstance(results, list) else [results]
    return [_as_declared(net, *pair) for pair in zip(results, declared, strict=True)]


def _constant_quantization(
    info: TensorInfo, layer: IConnectableLayer
) -> sartor.Quantization | None:
    """Returns a constant's quantization. A Signed32 bias has one too, unless its scale is 0."""
    is_bias = info.GetDataType() == c.DataType_Signed32 and layer._kind != "Constant"
    if is_bias and info.GetQuantizationScale() != 0:
        return sartor.Quantization((info.GetQuantizationScale(),), (info.GetQuantizationOffset(),))
    return info._quantization


def _as_declared(net: sartor.Network, x: sartor.Tensor, info: TensorInfo) -> sartor.Tensor:
    """Checks a result's shape, and converts it to the declared type and quantization."""
    shape = tuple(info.GetShape())
    x = x if x.shape else net.reshape(x, [1])
    require(x.shape == shape, f"its output has shape {list(x.shape)}, not {list(shape)} as was set")
    if info._quantization is not None:
        return net.quantize(x, info._quantization, info._dtype)
    x = net.dequantize(x) if x.quantization else x
    fits = x.dtype.kind == info._dtype.kind
    require(fits, f"its output is {x.dtype}, not {info._dtype} as was set")
    return x if x.dtype == info._dtype else net.cast(x, info._dtype)
