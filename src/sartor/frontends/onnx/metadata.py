"""What an ONNX file declares about itself, as its `ParsedModel.metadata`.

The program cache keeps these records, so that a warm start has them without parsing the file. This
module therefore imports neither protobuf nor the rest of the importer.
"""

from typing import NamedTuple


class ValueInfo(NamedTuple):
    """An input or output of the graph, exactly as the file declares it."""

    name: str
    element_type: int  # ONNX's number for it, or 0 if the value is not a tensor
    # Each dimension is a size, a symbolic name or None. The shape is None if the rank is unknown.
    shape: tuple[int | str | None, ...] | None


class OnnxMetadata(NamedTuple):
    """The descriptive fields of the file's `ModelProto`, and the interface of its graph."""

    producer_name: str
    producer_version: str
    domain: str
    model_version: int | None
    doc_string: str
    metadata_props: dict[str, str]
    graph_name: str
    graph_doc_string: str
    inputs: tuple[ValueInfo, ...]  # those that have no initializer, and so must be fed
    overridable_initializers: tuple[ValueInfo, ...]  # the others, which are constants to Sartor
    outputs: tuple[ValueInfo, ...]
