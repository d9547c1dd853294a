"""The Sartor model behind one subgraph, as its input shapes and wanted tensors change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sartor
from sartor.compat import environment
from sartor.compat.litert.catalogue import Catalogue
from sartor.compat.litert.errors import BadValueError
from sartor.frontends import parse
from sartor.frontends.importer.parsed import ParsedModel
from sartor.ir import Shape
from sartor.runtime.pickling import Recipe
from sartor.runtime.signature import infer_outputs

Pattern = list[tuple[int | None, ...]]

_KEPT_SHAPES = 256


class Models:
    """The first shapes get kernels cut to them. A dimension that then changes is left open."""

    def __init__(self, catalogue: Catalogue, number: int, threads: int) -> None:
        self._source, self._entry = catalogue.source, catalogue.graphs[number]
        self._threads = threads
        keys = (key for key, each in catalogue.signatures.items() if each.graph == number)
        self._signature = next(keys, None) if number else None
        try:
            # Weights in other files are read at each load, and must stay as they are now.
            self._recipe = Recipe.of_file(self._source, self._signature)
        except sartor.SartorError as error:
            raise BadValueError(str(error)) from None
        self._backends = environment.backends()
        self._pattern: Pattern = []
        self._given: list[int] = []
        self._model: sartor.Model | None = None
        self._inferred: dict[Any, dict[int, Sequence[Any]]] = {}

    def prepared(self, shapes: Sequence[Shape], given: list[int]) -> sartor.Model:
        """A model that is compiled for these input shapes, and gives these tensors."""
        exact: Pattern = [*self._stored(shapes)]
        if self._model is not None:
            pattern = [_merged(old, new) for old, new in zip(self._pattern, exact, strict=True)]
            if (pattern, given) == (self._pattern, self._given):
                self._model.prepare(exact)
                return self._model
            if pattern != exact:
                with contextlib.suppress(sartor.SartorError):  # it may take only some sizes
                    return self._load(pattern, exact, given)
        return self._load(exact, exact, given)

    def shapes(self, shapes: Sequence[Shape], wanted: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Of these tensors, without compiling. A size that follows the data is no int."""
        key = (tuple(shapes), tuple(wanted))
        if key not in self._inferred:
            if len(self._inferred) >= _KEPT_SHAPES:
                self._inferred.clear()
            pairs = zip(self._parsed.inputs, self._stored(shapes), strict=True)
            inputs = [replace(info, shape=shape) for info, shape in pairs]
            infos = infer_outputs(self._parsed, inputs, [self._entry.names[i] for i in wanted])
            self._inferred[key] = {i: info.shape for i, info in zip(wanted, infos, strict=True)}
        return self._inferred[key]

    @functools.cached_property
    def _parsed(self) -> ParsedModel:
        return parse(self._source, self._signature)

    def _stored(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Sartor holds a complex number as a last axis of two."""
        kinds = (self._entry.tensor(index).dtype.kind for index in self._entry.inputs)
        return [(*s, 2) if kind == "c" else s for s, kind in zip(shapes, kinds, strict=True)]

    def _load(self, pattern: Pattern, exact: Pattern, given: list[int]) -> sartor.Model:
        names = self._entry.names
        inputs = [names[index] for index in self._entry.inputs]
        recipe = self._recipe.with_options(
            backends=self._backends,
            threads=self._threads,
            signature=self._signature,
            shapes=dict(zip(inputs, pattern, strict=True)),
            outputs=[names[index] for index in given],
        )
        model: sartor.Model = recipe.load()
        if pattern != exact:
            model.prepare(exact)
        self._model, self._pattern, self._given = model, pattern, given
        return model


def _merged(old: Sequence[int | None], new: tuple[int | None, ...]) -> tuple[int | None, ...]:
    if len(old) != len(new):
        return new
    return tuple(a if a == b else None for a, b in zip(old, new, strict=True))
