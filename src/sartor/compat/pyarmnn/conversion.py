"""From connected layers to a `sartor.Network`."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sartor
from sartor.compat.pyarmnn import constants as c
from sartor.compat.pyarmnn import later_layers, layers
from sartor.compat.pyarmnn.errors import LibraryError, reported, require
from sartor.compat.pyarmnn.graph import IConnectableLayer, IOutputSlot
from sartor.compat.pyarmnn.layers import Call
from sartor.compat.pyarmnn.tensors import TensorInfo

LAYERS = layers.LAYERS | later_layers.LAYERS
ON_STORED_VALUES = layers.ON_STORED_VALUES | later_layers.ON_STORED_VALUES


@dataclass(frozen=True)
class Port:
    """An input or an output: the model's name for it, and how a script sees it."""

    name: str
    info: TensorInfo


@dataclass(frozen=True)
class Source:
    """What to give `sartor.load`, and the ports by their binding ids."""

    model: Any
    inputs: Mapping[int, Port]
    outputs: Mapping[int, Port]
    shapes: Mapping[str, Sequence[int]] | None = None


class _Builder(sartor.Network):
    """All that one of Arm NN's layers becomes has that layer's name."""

    layer_name = ""

    def _default_name(self, kind: str) -> str:
        return self.layer_name


def converted(layers: Sequence[IConnectableLayer]) -> Source:
    net = _Builder()
    tensors: dict[IOutputSlot, sartor.Tensor] = {}
    infos: dict[IOutputSlot, TensorInfo] = {}
    inputs, outputs = {}, {}
    for layer in _in_order(layers):
        net.layer_name = layer.GetName() or f"{layer._kind}_{layer.GetGuid()}"
        sources = _sources(layer)
        with reported(str(layer)):
            declared = [_declared(slot) for slot in layer._outputs]
            infos.update(zip(layer._outputs, declared, strict=True))
            if layer._kind == "Input":
                (info,) = declared
                port = inputs[layer._parameters] = Port(f"input {layer._parameters}", info)
                shape, quantization = tuple(info.GetShape()), info._quantization
                made = [net.input(port.name, shape, info._dtype, quantization=quantization)]
            elif layer._kind == "Output":
                (source,) = sources
                port = outputs[layer._parameters] = Port(
                    f"output {layer._parameters}", infos[source]
                )
                net.output(tensors[source], port.name)
                made = []
            else:
                made = _applied(net, layer, [tensors[each] for each in sources], declared)
        tensors.update(zip(layer._outputs, made, strict=True))
    require(outputs, "the network has no output layer")
    return Source(net, inputs, outputs)


def _sources(layer: IConnectableLayer) -> list[IOutputSlot]:
    sources = [slot._source for slot in layer._inputs]
    if None in sources:
        raise LibraryError(f"input {sources.index(None)} of {layer} is not connected")
    return [each for each in sources if each is not None]


def _in_order(layers: Sequence[IConnectableLayer]) -> list[IConnectableLayer]:
    """The inputs, and what the outputs need."""
    known, needs = set(layers), {}
    pending = [each for each in layers if each._kind in ("Input", "Output")]
    while pending:
        if (layer := pending.pop()) not in needs:
            require(layer in known, f"{layer} belongs to another network")
            needs[layer] = [each._owner for each in _sources(layer)]
            pending += needs[layer]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise LibraryError(f"{error.args[1][0]} depends on itself") from None


def _declared(slot: IOutputSlot) -> TensorInfo:
    require(slot.IsTensorInfoSet(), f"output {slot.CalculateIndexOnOwner()} has no TensorInfo")
    info = TensorInfo(slot.GetTensorInfo())
    if slot._owner._kind == "Softmax" and info.GetDataType() == c.DataType_QAsymmU8:
        info.SetQuantizationScale(1 / 256)  # Arm NN's optimiser overrules the script here
        info.SetQuantizationOffset(0)
    return info


def _applied(
    net: sartor.Network,
    layer: IConnectableLayer,
    inputs: list[sartor.Tensor],
    declared: Sequence[TensorInfo],
) -> list[sartor.Tensor]:
    require(declared, "it has no outputs")
    for each in layer._constants:
        info = declared[0] if layer._kind == "Constant" else each.GetInfo()
        inputs.append(net.constant(each._array(), quantization=_stored_as(info, layer)))
    if layer._kind not in ON_STORED_VALUES:
        inputs = [net.dequantize(each) if each.quantization else each for each in inputs]
    call = Call(net, layer._parameters, declared[0], bool(layer._constants))
    results = LAYERS[layer._kind](call, *inputs)
    results = results if isinstance(results, list) else [results]
    return [_as_declared(net, *pair) for pair in zip(results, declared, strict=True)]


def _stored_as(info: TensorInfo, layer: IConnectableLayer) -> sartor.Quantization | None:
    """A Signed32 bias is quantized too, if it has a scale."""
    is_bias = info.GetDataType() == c.DataType_Signed32 and layer._kind != "Constant"
    if is_bias and info.GetQuantizationScale() != 0:
        return sartor.Quantization((info.GetQuantizationScale(),), (info.GetQuantizationOffset(),))
    return info._quantization


def _as_declared(net: sartor.Network, x: sartor.Tensor, info: TensorInfo) -> sartor.Tensor:
    shape = tuple(info.GetShape())
    x = x if x.shape else net.reshape(x, [1])
    require(x.shape == shape, f"its output has shape {list(x.shape)}, not {list(shape)} as was set")
    if info._quantization is not None:
        return net.quantize(x, info._quantization, info._dtype)
    x = net.dequantize(x) if x.quantization else x
    fits = x.dtype.kind == info._dtype.kind
    require(fits, f"its output is {x.dtype}, not {info._dtype} as was set")
    return x if x.dtype == info._dtype else net.cast(x, info._dtype)
