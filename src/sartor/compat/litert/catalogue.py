"""What a TFLite file says of its tensors, operators and signatures, by the file's own indices."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tflite

from sartor.compat.litert.errors import BadValueError
from sartor.frontends.importer.names import text, unique_names
from sartor.frontends.importer.nodes import dtype_named
from sartor.ir import Array, DType, Shape
from sartor.support.errors import SartorError

if TYPE_CHECKING:
    from sartor.frontends.tflite.records import GraphRecord

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()
}
_TYPE_NAMES |= {19: "int2", 20: "uint4"}  # the `tflite` package is older than these
_UNLIKE_NUMPY = {"string": "S", "resource": "O", "variant": "O"}
_UNLIKE_NUMPY |= {"int2": "int8", "int4": "int8", "uint4": "uint8"}
_EXTERNAL_BUFFERS = 22  # the place of that field in the model's vtable
_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "STABLEHLO_RNG_BIT_GENERATOR"}


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except SartorError as error:
        raise BadValueError(str(error)) from None
    # These are what the schema's accessors raise for an offset that leads out of the file.
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise BadValueError("the TFLite file is truncated or damaged") from None


def _vector(found: Any, dtype: Any = np.int32) -> Array:
    """The accessors give 0 for one that is absent."""
    return np.array(found if isinstance(found, np.ndarray) else (), dtype)


def checked_index(index: int, count: int, what: str) -> int:
    if not 0 <= (index := operator.index(index)) < count:
        raise BadValueError(f"there is no {what} {index}: the model has {count}")
    return index


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    signature: Shape  # its shape, with -1 for open dimensions
    dtype: DType
    is_variable: bool
    table: Any

    def details(self, index: int, shape: Shape) -> dict[str, Any]:
        with _reading():
            table = self.table.Quantization()
            scales = _vector(table and table.ScaleAsNumpy(), np.float32)
            zero_points = _vector(scales.size and table.ZeroPointAsNumpy())
            is_one = scales.size == zero_points.size == 1
            return {
                "name": self.name,
                "index": index,
                "shape": np.array(shape, np.int32),
                "shape_signature": np.array(self.signature or shape, np.int32),
                "dtype": self.dtype.type,
                "quantization": (float(scales[0]), int(zero_points[0])) if is_one else (0.0, 0),
                "quantization_parameters": {
                    "scales": scales,
                    "zero_points": zero_points,
                    "quantized_dimension": table.QuantizedDimension() if scales.size else 0,
                    "block_size": 0,
                },
                "sparsity_parameters": _sparsity(self.table.Sparsity()),
            }


def _sparsity(table: Any) -> dict[str, Any]:
    if table is None:
        return {}
    levels = map(table.DimMetadata, range(table.DimMetadataLength()))
    return {
        "traversal_order": _vector(table.TraversalOrderAsNumpy()),
        **({"block_map": _vector(table.BlockMapAsNumpy())} if table.BlockMapLength() else {}),
        "dim_metadata": list(map(_level, levels)),
    }


def _level(table: Any) -> dict[str, Any]:
    if (format := table.Format()) == tflite.DimensionType.DENSE:
        return {"format": format, "dense_size": table.DenseSize()}
    return {
        "format": format,
        "array_segments": _indices(table.ArraySegmentsType(), table.ArraySegments()),
        "array_indices": _indices(table.ArrayIndicesType(), table.ArrayIndices()),
    }


def _indices(kind: int, union: Any) -> Array:
    vector = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}[kind]()
    vector.Init(union.Bytes, union.Pos)
    return _vector(vector.ValuesAsNumpy())


@dataclass(frozen=True)
class Signature:
    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class GraphEntry:
    """One subgraph. Its tensors and operators are read when they are first asked for."""

    def __init__(self, data: bytes, path: Path | None, number: int, table: Any) -> None:
        self._data, self._number, self._table = data, number, table
        self._folder = path and path.parent
        self._tensors: dict[int, Tensor] = {}
        self.count: int = table.TensorsLength()
        self.inputs: list[int] = _vector(table.InputsAsNumpy()).tolist()
        self.outputs: list[int] = _vector(table.OutputsAsNumpy()).tolist()

    def tensor(self, index: int) -> Tensor:
        if (index := checked_index(index, self.count, "tensor")) not in self._tensors:
            with _reading():
                table = self._table.Tensors(index)
                kind = _TYPE_NAMES.get(table.Type(), "variant")
                is_plain = kind in _UNLIKE_NUMPY or kind.startswith("complex")
                self._tensors[index] = Tensor(
                    text(table.Name()),
                    tuple(_vector(table.ShapeAsNumpy()).tolist()),
                    tuple(_vector(table.ShapeSignatureAsNumpy()).tolist()),
                    np.dtype(_UNLIKE_NUMPY.get(kind, kind)) if is_plain else dtype_named(kind),
                    bool(table.IsVariable()),
                    table,
                )
        return self._tensors[index]

    @functools.cached_property
    def names(self) -> list[str]:
        """What `sartor.load` calls each tensor."""
        with _reading():
            own = [text(self._table.Tensors(index).Name()) for index in range(self.count)]
            return unique_names(own, (*self.inputs, *self.outputs))

    @functools.cached_property
    def record(self) -> GraphRecord:
        """Its operators and weights. That needs the importer, which a warm start does without."""
        from sartor.frontends.tflite.reader import opened

        with _reading(), opened(self._data, self._folder) as (_, read):
            return read(self._number)

    @functools.cached_property
    def computed(self) -> list[int]:
        """The tensors of numbers that operators write."""
        written = (index for each in self.record.operators for index in each.outputs)
        return [index for index in written if self.tensor(index).dtype.kind not in "OS"]

    def constant(self, index: int) -> Array | None:
        tensor, stored = self.tensor(index), self.record.tensors[index]
        if stored.data.size == 0:
            return None
        if stored.unreadable:
            raise BadValueError(f"tensor {index} is one of the {stored.unreadable.what}")
        with _reading():
            return stored.data.reshape(-1).view(tensor.dtype).reshape(tensor.shape)


class Catalogue:
    def __init__(self, data: bytes, path: Path | None) -> None:
        if data[4:8] != b"TFL3":
            raise BadValueError("the model is not a TFLite file")
        with _reading():
            model = tflite.Model.GetRootAs(data)
            # Weights in other files are found from the model's path. Any other model needs none.
            self.source = path if path and model._tab.Offset(_EXTERNAL_BUFFERS) else data
            numbers = range(model.SubgraphsLength())
            self.graphs = [GraphEntry(data, path, n, model.Subgraphs(n)) for n in numbers]
            checked_index(0, len(self.graphs), "subgraph")
            signed = map(model.SignatureDefs, range(model.SignatureDefsLength()))
            self.signatures = {
                text(each.SignatureKey()): Signature(
                    checked_index(each.SubgraphIndex(), len(self.graphs), "subgraph"),
                    _ports(each.Inputs, each.InputsLength()),
                    _ports(each.Outputs, each.OutputsLength()),
                )
                for each in signed
            }

    @functools.cached_property
    def is_random(self) -> bool:
        return any(op.name in _RANDOM for graph in self.graphs for op in graph.record.operators)

    @functools.cached_property
    def variable_tensors(self) -> set[str]:
        """Their labels in a stream's state. Any other label there is a resource's."""
        return {
            graph.names[index]
            for graph in self.graphs
            for index in range(graph.count)
            if graph.tensor(index).is_variable
        }

    def resources(self, graph: int) -> tuple[set[bytes], bool]:
        """The names of those that a run of this subgraph touches, and whether it writes to any."""
        names, writes, reached = set(), False, [graph]
        for number in reached:
            entry = self.graphs[checked_index(number, len(self.graphs), "subgraph")]
            for each in entry.record.operators:
                writes |= each.name == "ASSIGN_VARIABLE"
                if each.name == "VAR_HANDLE":
                    names.add(each.options.get("shared_name") or b"")
                elif each.name != "CALL_ONCE":
                    options = each.options.items()
                    called = {value for key, value in options if key.endswith("_subgraph_index")}
                    reached += called.difference(reached)
        return names, writes


def _ports(item: Any, count: int) -> dict[str, int]:
    """LiteRT lists them in the order of their names."""
    ports = map(item, range(count))
    return dict(sorted((text(each.Name()), each.TensorIndex()) for each in ports))
