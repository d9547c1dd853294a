"""A model that has been read but not yet typed, and the parts in which it is then built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sartor.ir import Array, Graph, Shape, TensorInfo, TensorType


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that lasts from one run to the next."""

    label: str  # what the file calls it
    name: str  # of its value when a run starts
    updated: str  # and when it ends
    type: TensorType
    initial: Array


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs a body for as long as a count and a condition allow. Tensors go by their names.

    The body takes the iteration's number, the condition, the carried tensors and the shared ones.
    It gives the next condition, the next carried tensors, and a row of each scanned one.
    """

    name: str
    count: str | None
    condition: str | None  # without one, the body's is ignored
    carried: Sequence[str]
    shared: Sequence[str]
    outputs: Sequence[str]  # the carried tensors, then the scanned ones
    body_inputs: Sequence[str]
    # The body's first part, for these shapes of the carried tensors.
    begin: Callable[[Sequence[Shape]], Part]
    declared_rows: Sequence[TensorType | None]  # as in `Subgraph.declared`


@dataclass(frozen=True)
class Cut:
    """What has to happen after a part, before the next can be typed."""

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
    """As much of a model as can be typed from what is known so far.

    A run keeps its tensors by name: at first the inputs and variables, then what each part and loop
    gives. The last part has no cut, and its graph gives all the outputs, in order.
    """

    graph: Graph
    takes: Sequence[str]  # the graph's inputs; any after these are keys for random numbers
    cut: Cut | None = None


class ParsedModel(ABC):
    """It holds its weights as `Constant`s, so that every graph built from it shares them."""

    inputs: tuple[TensorInfo, ...]
    # As the file declares them. Their shapes are hints.
    outputs: tuple[TensorInfo, ...]
    variables: Sequence[Variable] = ()
    # Inputs for which the file states not even a rank. Until it is given they pose as scalars.
    shapeless: Collection[str] = ()
    # What else the file declares, in a record that each format's importer defines. The program
    # cache pickles it, so it holds no weights and its class lives in a module that imports quickly.
    metadata: object = None

    def default_shapes(self) -> Sequence[Shape] | None:
        """Sizes that the file suggests for its inputs, open dimensions included."""
        return None

    @abstractmethod
    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        """The typed graph from inputs of these shapes to the tensors with these names.

        The graph's inputs are in the order of `inputs`. Raises UnsupportedError, naming at once all
        that the outputs need and Sartor lacks; ModelError; or InputError for an unknown name.
        """

    def begin(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Part:
        """Like `build`, for a model that may have state, or shapes that depend on data.

        The variables follow the inputs in `shapes`, and follow the outputs in the last part.
        """
        return Part(self.build(shapes, outputs), [info.name for info in self.inputs])

    def initial_shapes(self) -> list[Shape]:
        return [each.type.shape for each in self.variables]
