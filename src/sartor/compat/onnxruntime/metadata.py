"""NodeArg and ModelMetadata, which show the importer's metadata in ONNX Runtime's form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sartor.compat.onnxruntime.element_types import type_name
from sartor.frontends.onnx.metadata import OnnxMetadata, ValueInfo

Dimension = int | str | None

_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that states no version


@dataclass(frozen=True, repr=False)
class NodeArg:
    """The name, type and shape of one of a session's inputs or outputs."""

    name: str
    type: str
    _shape: tuple[Dimension, ...]

    @property
    def shape(self) -> list[Dimension]:
        """Returns a new list each time, because programs write sizes into its open dimensions."""
        return list(self._shape)

    def _reshaped(self, shape: Iterable[Dimension]) -> NodeArg:
        return NodeArg(self.name, self.type, tuple(shape))

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(value: ValueInfo) -> NodeArg:
    """As in ONNX Runtime, a value of unknown rank has an empty shape, like a scalar."""
    return NodeArg(value.name, type_name(value.element_type), value.shape or ())


def model_metadata(metadata: OnnxMetadata) -> ModelMetadata:
    return ModelMetadata(
        metadata.producer_name,
        metadata.graph_name,
        metadata.domain,
        metadata.doc_string,
        metadata.graph_doc_string,
        _NO_VERSION if metadata.model_version is None else metadata.model_version,
        dict(metadata.metadata_props),
    )
