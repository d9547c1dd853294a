"""`ParsedModel`, the interface between the front ends and the runtime.

A parsed model has been read, but has no typed graph until it is given input shapes. If its shapes
or branches depend on data, it is built as a series of graphs, which `Part`, `Cut` and `Loop`
describe.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sartor.ir import Array, Graph, Shape, TensorInfo, TensorType

NO_SIGNATURES = "only a TFLite file has signatures to pick from"


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that keeps its value from one run to the next, such as an LSTM's state."""

    label: str  # what the file calls it
    name: str  # the name of its value when a run starts
    updated: str  # the name of its value when the run ends
    type: TensorType
    initial: Array


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop that the runtime runs between two parts. Its fields refer to tensors by name.

    The body runs for as long as the count and the condition allow. It takes the iteration number,
    the condition, the loop-carried tensors and the shared (loop-invariant) tensors. It returns the
    next condition, the next carried tensors, and one row of each scan output.
    """

    name: str
    count: str | None
    condition: str | None  # if this is None, the condition that the body returns is ignored
    carried: Sequence[str]
    shared: Sequence[str]
    outputs: Sequence[str]  # the carried tensors, then the scanned ones
    body_inputs: Sequence[str]
    # The body's first part, for these shapes of the carried tensors.
    begin: Callable[[Sequence[Shape]], Part]
    declared_rows: Sequence[TensorType | None]  # as in `Subgraph.declared`


@dataclass(frozen=True)
class Cut:
    """What the runtime must do after one part, before the next part can be typed."""

    # Takes the asked tensors and the shapes of the loops' outputs, each with their types.
    resume: Callable[[Sequence[Array], Sequence[TensorType]], Part]
    asked: Mapping[str, TensorType] = field(default_factory=dict)
    loops: Sequence[Loop] = ()
    # For each loop, the types of the carried tensors as they enter.
    entering: Sequence[Sequence[TensorType]] = ()
    # Whether all that is asked are sizes, so that any answer shows what the next part is like.
    only_sizes: bool = False


@dataclass(frozen=True, eq=False)
class Part:
    """The graph for as much of a model as can be typed from what is known so far.

    A run keeps its tensors by name: at first the inputs and variables, then the results of each
    part and loop. The last part has no cut, and its graph returns all the model's outputs, in
    order.
    """

    graph: Graph
    takes: Sequence[str]  # the graph's inputs; any after these are keys for random numbers
    cut: Cut | None = None


class ParsedModel(ABC):
    """A model from which typed graphs can be built for any input shapes.

    It holds its weights as `Constant`s, so that all those graphs share them.
    """

    inputs: tuple[TensorInfo, ...]
    # The outputs as the file declares them. Their shapes are only hints.
    outputs: tuple[TensorInfo, ...]
    variables: Sequence[Variable] = ()
    # Inputs for which the file states not even a rank. They are listed as scalars.
    shapeless: Collection[str] = ()
    # What else the file declares, in a record that each format's importer defines. The program
    # cache pickles it, so it holds no weights and its class lives in a module that imports quickly.
    metadata: object = None

    def default_shapes(self) -> Sequence[Shape] | None:
        """Returns the input shapes that the file suggests, with a size for each open dimension."""
        return None

    @abstractmethod
    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        """Builds the typed graph from inputs of these shapes to the tensors with these names.

        The graph's inputs are in the order of `inputs`. One UnsupportedError lists everything that
        the outputs need and Sartor lacks. An invalid model is a ModelError, and an unknown name an
        InputError.
        """

    def begin(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Part:
        """Builds the first part of a model that may have state, or shapes that depend on data.

        The variables follow the inputs in `shapes`, and follow the outputs in the last part.
        """
        return Part(self.build(shapes, outputs), [info.name for info in self.inputs])

    def initial_shapes(self) -> list[Shape]:
        """Returns the shape that each variable has before the first run."""
        return [each.type.shape for each in self.variables]
