# ruff: noqa: N802, N803, N815
"""PyArmNN's TFLite and ONNX parsers, which read a file with Sartor's importers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import sartor
from sartor.compat.pyarmnn.conversion import BindingPoint, ModelSource
from sartor.compat.pyarmnn.errors import LibraryError, as_library_error, require
from sartor.compat.pyarmnn.network import INetwork
from sartor.compat.pyarmnn.tensors import Binding, TensorInfo, to_armnn_info
from sartor.frontends import parse


@dataclass
class TfLiteParserOptions:
    """Options that have no effect: Sartor always infers shapes, and refuses unknown operators."""

    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False


def _parse_file(path: str | os.PathLike[str]) -> ModelSource:
    """Reads a model, and numbers its inputs and then its outputs to give them binding ids.

    Arm NN has no open dimensions, so each takes the size that the file suggests, or else 1.
    """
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
    ports = [BindingPoint(info.name, to_armnn_info(info)) for info in (*inputs, *outputs)]
    bound = list(enumerate(ports))
    sizes = {info.name: shape for info, shape in zip(inputs, shapes, strict=True)}
    return ModelSource(parsed, dict(bound[: len(inputs)]), dict(bound[len(inputs) :]), sizes)


class _Parser:
    """The base of both parsers.

    It keeps only the last model's binding points, so the weights are freed with their network.
    """

    _ports: dict[str, Mapping[int, BindingPoint]] | None = None

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        network = INetwork()
        with as_library_error():
            network._parsed = _parse_file(graphFile)
        self._ports = {"input": network._parsed.inputs, "output": network._parsed.outputs}
        return network

    def _ports_of(self, side: str, subgraph: int) -> Mapping[int, BindingPoint]:
        """Returns the binding points by id, where `side` is "input" or "output"."""
        if self._ports is None:
            raise LibraryError("the parser has not read a model")
        require(subgraph == 0, f"the model has no subgraph {subgraph}")
        return self._ports[side]

    def _binding(self, side: str, name: str, subgraph: int = 0) -> Binding:
        ports = self._ports_of(side, subgraph)
        for number, port in ports.items():
            if port.name == name:
                return number, TensorInfo(port.info)
        names = ", ".join(repr(port.name) for port in ports.values())
        raise LibraryError(f"the model has no {side} {name!r}; it has {names}")


class ITfLiteParser(_Parser):
    """Reads TFLite files. A script sees only the main subgraph of a model."""

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        pass

    def GetSubgraphCount(self) -> int:
        return int(self._ports is not None)

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(port.name for port in self._ports_of("input", subgraphId).values())

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(port.name for port in self._ports_of("output", subgraphId).values())

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding("input", name, subgraphId)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding("output", name, subgraphId)


class IOnnxParser(_Parser):
    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return self._binding("input", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return self._binding("output", name)
