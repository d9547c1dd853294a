"""The untyped form of a model file, which is the same for every format.

A reader produces these records, in which nodes refer to tensors by name. `Inline` and `Repeat` are
what a converter returns for control flow.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from sartor.ir import Array, Constant, DType, Quantization, TensorType, Value
from sartor.ir.constant import SMALL
from sartor.ir.types import require_possible
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import quoted

# The element types that a graph can hold. Readers name every type as NumPy would.
TypeName = Literal[
    "bool",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
Integers = tuple[int, ...]

_DTYPES: dict[str, DType] = {name: np.dtype(name) for name in get_args(TypeName)}
OPAQUE = np.dtype(object)
_ITEMS_FOR_A_LAYER = 100


def dtype_named(name: str) -> DType:
    """Returns the NumPy type with this name, or `OPAQUE` if a graph cannot hold that type."""
    return _DTYPES.get(name, OPAQUE)


@dataclass(frozen=True)
class Weights:
    """A constant tensor of the file. Each graph gets its own `Value`, and all share the data."""

    type: TensorType
    constant: Constant

    @staticmethod
    def of(array: Array, quantization: Quantization | None = None) -> Weights:
        """Wraps an array. A small one is copied, so that it does not keep the file in memory."""
        if array.size <= SMALL or not array.flags.aligned:
            array = array.copy()
        return Weights(TensorType(array.shape, array.dtype, quantization), Constant.of(array))

    @staticmethod
    def from_bytes(data: bytes | Array, type: TensorType, what: str) -> Weights:
        """Views `data` as little-endian elements of `type`. `what` names the tensor in errors."""
        require_possible(type, what)
        require(
            len(data) == type.nbytes,
            f"{what} is {type} and needs {type.nbytes} bytes, but has {len(data)}",
        )
        in_file = np.dtype(np.uint8) if type.dtype == bool else type.dtype.newbyteorder("<")
        array = np.frombuffer(data, in_file).astype(type.dtype, copy=False)
        return Weights.of(array.reshape(type.shape), type.quantization)

    def value(self, name: str = "") -> Value:
        return Value(self.type, name, self.constant)


class TensorList(Value):
    """A sequence of tensors whose length is known. It exists only while a graph is imported.

    Converters pass it on as they do a tensor, but only its items ever join a graph.
    """

    def __init__(self, items: Sequence[Value]) -> None:
        super().__init__(TensorType((len(items),), OPAQUE))
        self.items = tuple(items)
        # Each insertion copies the list, so a long list counts towards the limit on layers.
        limits.count("layers", len(items) // _ITEMS_FOR_A_LAYER)


@dataclass(frozen=True)
class Unreadable:
    """A placeholder for a tensor or an attribute that Sartor cannot represent.

    It is an error only if an output that the user asks for depends on it.
    """

    what: str  # in words that follow "with", such as "string tensors"


@dataclass(frozen=True)
class Node:
    """One operator of the file. An optional input or output that is left out is named ""."""

    operator: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    version: int = 0  # the version of the operator set (ONNX's opset)
    # The outputs' types, where the format states them. Their shapes are hints.
    declared: Sequence[TensorType] = ()
    custom_options: bytes = b""  # a TFLite custom operator's options, still encoded

    def __str__(self) -> str:
        return f"{self.operator.strip()} {quoted(self.name)}"


@dataclass(frozen=True)
class Body:
    """The nodes and the constant tensors of one graph of the file."""

    nodes: Sequence[Node]
    weights: Mapping[str, Weights]
    unreadable: Mapping[str, Unreadable]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A graph that is a node's attribute, such as a branch or the body of a loop.

    It has no access to the outer scope: the reader turns whatever it reads there into inputs.
    """

    body: Body
    inputs: Sequence[str]
    outputs: Sequence[str]
    # How many of the last inputs stand for tensors that, in the file, it reads from an outer scope.
    captured: int = 0
    # The types of the inputs and outputs for which the file states a rank. Dynamic sizes are 0.
    declared: Mapping[str, TensorType] = field(default_factory=dict)

    def check(self, inputs: int, outputs: int) -> None:
        """Requires that it takes exactly `inputs` tensors, and returns at least `outputs`."""
        has = len(self.inputs), len(self.outputs)
        require(has[0] == inputs, f"its subgraph takes {has[0]} input(s), not {inputs}")
        require(has[1] >= outputs, f"its subgraph gives {has[1]} output(s), not {outputs}")


@dataclass(frozen=True)
class Inline:
    """A converter returns this to have its node replaced by a subgraph on these inputs."""

    subgraph: Subgraph
    inputs: Sequence[Value]

    def check(self, outputs: int) -> None:
        self.subgraph.check(len(self.inputs), outputs)


@dataclass(frozen=True)
class Choose:
    """A converter returns this if its node runs one of two subgraphs on these inputs."""

    condition: Value
    then: Subgraph
    otherwise: Subgraph
    inputs: Sequence[Value]

    def check(self, outputs: int) -> None:
        for each in (self.then, self.otherwise):
            each.check(len(self.inputs), outputs)


@dataclass(frozen=True)
class Repeat:
    """A converter returns this if its node runs a body for as long as a count and a condition allow.

    The body takes the trip's number, the condition, the carried tensors and the shared ones. It
    gives the next condition, the next carried tensors, and a row of each tensor that is collected.
    A loop without a `condition` ignores the body's.
    """

    body: Subgraph
    count: Value | None
    condition: Value | None
    carried: Sequence[Value]
    shared: Sequence[Value]

    def check(self, outputs: int) -> None:
        carried = len(self.carried)
        self.body.check(2 + carried + len(self.shared), 1 + max(outputs, carried))
        for value, kinds, what in ((self.count, "iu", "count"), (self.condition, "b", "condition")):
            if value is not None:
                fits = value.type.size == 1 and value.type.dtype.kind in kinds
                require(fits, f"the {what} cannot be {value.type}")
