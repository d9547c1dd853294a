"""The `.sartor` file: safetensors, with a graph as JSON in its metadata.

Every release must open what an earlier one stored. So a graph is in a vocabulary that is fixed
outside the code: the public calls of `Network`, or the operators of TFLite or of ONNX.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from sartor.frontends.importer.parsed import NO_SIGNATURES, ParsedModel
from sartor.frontends.serialized import container, values
from sartor.frontends.serialized.fields import checking, unknown
from sartor.support.errors import InputError

if TYPE_CHECKING:
    from sartor.frontends.network import Network


def network_bytes(network: Network) -> bytes:
    """The file for the network as it is now, with or without outputs."""
    from sartor.frontends.serialized import calls

    return b"".join(calls.pieces(network._calls))


def attachments(data: bytes) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The metadata that a TFLite file had, and the files that it names."""
    with checking():
        graph, arrays = container.read(data)
        metadata, files = (
            {name: values.read_bytes(key, arrays) for name, key in graph.named(field, str).items()}
            for field in ("metadata", "files")
        )
    return metadata, files


def parse_stored(data: bytes, signature: str | None) -> ParsedModel:
    """Weights are views of `data`."""
    with checking():
        graph, arrays = container.read(data)
        kind = graph.take("kind", str)
        if kind == "tflite":
            from sartor.frontends.serialized import tflite_graph

            return tflite_graph.read(graph, arrays, signature)
        if signature is not None:
            raise InputError(NO_SIGNATURES)
        if kind == "onnx":
            from sartor.frontends.serialized import onnx_graph

            return onnx_graph.read(graph, arrays)
        if kind == "network":
            from sartor.frontends.serialized import calls

            return calls.read(graph, arrays)._recording(needs_outputs=False)
        raise unknown("kind of graph", kind)
