# ruff: noqa: N802, N803, N815
"""The TFLite and ONNX parsers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import sartor
from sartor.compat.pyarmnn.conversion import Port, Source
from sartor.compat.pyarmnn.errors import LibraryError, reported, require
from sartor.compat.pyarmnn.network import INetwork
from sartor.compat.pyarmnn.tensors import Binding, TensorInfo, described
from sartor.frontends import parse


@dataclass
class TfLiteParserOptions:
    """Neither has an effect: shapes are always inferred, and unknown operators always refused."""

    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False


def _read(path: str | os.PathLike[str]) -> Source:
    """Arm NN has no open dimensions, so each takes the size that the file suggests, or 1."""
    parsed = parse(path)
    shapes = parsed.default_shapes() or [
        tuple(size if isinstance(size, int) else 1 for size in info.shape) for info in parsed.inputs
    ]
    inputs = [replace(info, shape=shape) for info, shape in zip(parsed.inputs, shapes, strict=True)]
    graph = parsed.build(shapes, [info.name for info in parsed.outputs])
    outputs = [
        sartor.TensorInfo(name, value.shape, value.type.dtype, value.type.quantization)
        for name, value in graph.outputs.items()
        if all(name != each.updated for each in parsed.variables)
    ]
    ports = [Port(info.name, described(info)) for info in (*inputs, *outputs)]
    bound = list(enumerate(ports))
    sizes = {info.name: shape for info, shape in zip(inputs, shapes, strict=True)}
    return Source(parsed, dict(bound[: len(inputs)]), dict(bound[len(inputs) :]), sizes)


class _Parser:
    """It keeps only the ports, so that the weights go when the network does."""

    _ports: dict[str, Mapping[int, Port]] | None = None

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        network = INetwork()
        with reported():
            network._parsed = _read(graphFile)
        self._ports = {"input": network._parsed.inputs, "output": network._parsed.outputs}
        return network

    def _side(self, side: str, subgraph: int) -> Mapping[int, Port]:
        if self._ports is None:
            raise LibraryError("the parser has not read a model")
        require(subgraph == 0, f"the model has no subgraph {subgraph}")
        return self._ports[side]

    def _binding(self, side: str, name: str, subgraph: int = 0) -> Binding:
        ports = self._side(side, subgraph)
        for number, port in ports.items():
            if port.name == name:
                return number, TensorInfo(port.info)
        names = ", ".join(repr(port.name) for port in ports.values())
        raise LibraryError(f"the model has no {side} {name!r}; it has {names}")


class ITfLiteParser(_Parser):
    """Only a model's main subgraph shows."""

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        pass

    def GetSubgraphCount(self) -> int:
        return int(self._ports is not None)

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(port.name for port in self._side("input", subgraphId).values())

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(port.name for port in self._side("output", subgraphId).values())

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding("input", name, subgraphId)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding("output", name, subgraphId)


class IOnnxParser(_Parser):
    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return self._binding("input", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return self._binding("output", name)
