"""Loads the Sartor model behind one subgraph, again if its outputs or its open axes change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sartor
from sartor.compat import environment
from sartor.compat.litert.errors import BadValueError
from sartor.compat.litert.model_info import ModelInfo
from sartor.frontends import parse
from sartor.frontends.importer.parsed import ParsedModel
from sartor.ir import Shape
from sartor.ir.substitution import substituted
from sartor.runtime.pickling import Recipe
from sartor.runtime.shape_inference import infer_outputs

# The shapes of all inputs, with None for each size that is left open.
ShapePattern = list[tuple[int | None, ...]]


class ModelLoader:
    """Keeps the latest model of a subgraph, and loads another when that one no longer fits.

    The first model is compiled for exactly the first input shapes. A dimension that then changes is
    left open, so that its further sizes need no new load.
    """

    def __init__(self, model_info: ModelInfo, subgraph_index: int, threads: int) -> None:
        self._source, self._info = model_info.source, model_info.graphs[subgraph_index]
        self._threads, self._group = threads, model_info.group
        signatures = model_info.signatures.items()
        keys = (key for key, each in signatures if each.subgraph == subgraph_index)
        self._signature = next(keys, None) if subgraph_index else None
        try:
            # Record the external weights' digests now, so that a reload detects a change.
            self._recipe = Recipe.of_file(self._source, self._signature, self._group is not None)
        except sartor.SartorError as error:
            raise BadValueError(str(error)) from None
        self._backends = environment.backends()
        self._pattern: ShapePattern = []
        self._outputs: list[int] = []
        self._model: sartor.Model | None = None
        self._inferred_for: Sequence[Shape] = ()
        self._inferred: dict[tuple[int, ...], dict[int, Sequence[Any]]] = {}

    def model_for(self, shapes: Sequence[Shape], outputs: list[int]) -> sartor.Model:
        """Returns a model that is compiled for these input shapes, and gives these tensors."""
        exact: ShapePattern = [*self._graph_shapes(shapes)]
        if self._model is not None:
            pattern = [
                _open_changed_sizes(old, new) for old, new in zip(self._pattern, exact, strict=True)
            ]
            if (pattern, outputs) == (self._pattern, self._outputs):
                self._model.prepare(exact)
                return self._model
            if pattern != exact:
                # A model that accepts only certain sizes may fail to load with open ones.
                with contextlib.suppress(sartor.SartorError):
                    return self._load(pattern, exact, outputs)
        return self._load(exact, exact, outputs)

    def output_shape(self, shapes: Sequence[Shape], index: int) -> Sequence[Any]:
        """Returns the shape of an output of the latest model, which is prepared for `shapes`."""
        assert self._model is not None
        number, latest = self._outputs.index(index), self._model._engine.latest
        if all(None not in each for each in self._pattern):
            return self._model.outputs[number].shape
        if latest is None or latest.loaded.executable.sites:  # its sizes may rest on guessed data
            return self.infer_shapes(shapes, self._outputs)[index]
        types = list(latest.loaded.executable.outputs.values())
        return substituted(types[number].shape, latest.sizes)

    def infer_shapes(
        self, shapes: Sequence[Shape], wanted: Sequence[int]
    ) -> dict[int, Sequence[Any]]:
        """Returns these tensors' shapes without compiling. A data-dependent size is no int."""
        if shapes != self._inferred_for:
            self._inferred_for, self._inferred = shapes, {}
        if (key := tuple(wanted)) not in self._inferred:
            pairs = zip(self._parsed.inputs, self._graph_shapes(shapes), strict=True)
            inputs = [replace(info, shape=shape) for info, shape in pairs]
            infos = infer_outputs(self._parsed, inputs, [self._info.names[i] for i in wanted])
            self._inferred[key] = {i: info.shape for i, info in zip(wanted, infos, strict=True)}
        return self._inferred[key]

    @functools.cached_property
    def _parsed(self) -> ParsedModel:
        return parse(self._source, self._signature, self._group is not None)

    def _graph_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Converts LiteRT's input shapes to those of Sartor's graph.

        The graph has no complex type. It holds a complex tensor as floats, with an extra last axis
        of size 2 for the real and the imaginary part.
        """
        kinds = (self._info.tensor(index).dtype.kind for index in self._info.inputs)
        return [(*s, 2) if kind == "c" else s for s, kind in zip(shapes, kinds, strict=True)]

    def _load(self, pattern: ShapePattern, exact: ShapePattern, outputs: list[int]) -> sartor.Model:
        names = self._info.names
        inputs = [names[index] for index in self._info.inputs]
        recipe = self._recipe.with_options(
            backends=self._backends,
            threads=self._threads,
            signature=self._signature,
            group=self._group,
            shapes=dict(zip(inputs, pattern, strict=True)),
            outputs=[names[index] for index in outputs],
        )
        model: sartor.Model = recipe.load()
        if pattern != exact:
            model.prepare(exact)
        self._model, self._pattern, self._outputs = model, pattern, outputs
        return model


def _open_changed_sizes(
    old: Sequence[int | None], new: tuple[int | None, ...]
) -> tuple[int | None, ...]:
    """Returns the shape with None wherever the two differ, or `new` if the rank has changed."""
    if len(old) != len(new):
        return new
    return tuple(a if a == b else None for a, b in zip(old, new, strict=True))
