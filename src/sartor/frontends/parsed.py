"""A model that has been read but not yet typed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sartor.ir import Graph, Shape, TensorInfo


class ParsedModel(ABC):
    """It holds its weights as `Constant`s, so that every graph built from it shares them."""

    inputs: tuple[TensorInfo, ...]
    # As the file declares them. Their shapes are hints.
    outputs: tuple[TensorInfo, ...]

    def default_shapes(self) -> Sequence[Shape] | None:
        """Sizes that the file suggests for its inputs, open dimensions included."""
        return None

    @abstractmethod
    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        """The typed graph from inputs of these shapes to the tensors with these names.

        The graph's inputs are in the order of `inputs`. Raises UnsupportedError, naming at once all
        that the outputs need and Sartor lacks; ModelError; or InputError for an unknown name.
        """
