"""The tensors of one subgraph, and running it.

A model gives only the tensors that it was loaded for. So when a script first reads an inner one,
the latest run is repeated on a model that gives it too, and later runs use that model. To make that
possible, the arrays that a run has taken are replaced, never written to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import sartor
from sartor.compat.litert.catalogue import Catalogue, Tensor
from sartor.compat.litert.errors import BadValueError, InterpreterError
from sartor.compat.litert.models import Models
from sartor.ir import Array, Shape
from sartor.support.errors import quoted

# A script that has asked for this many inner tensors is likely to go through all of them.
_MANY = 3
_UNALLOCATED = "call allocate_tensors() first"


class Subgraph:
    def __init__(self, catalogue: Catalogue, number: int, threads: int, gives_all: bool) -> None:
        self.entry = entry = catalogue.graphs[number]
        self._catalogue, self._gives_all = catalogue, gives_all
        self._models = Models(catalogue, number, threads)
        self._shapes = {index: entry.tensor(index).shape for index in entry.inputs}
        self._given = list(dict.fromkeys(entry.outputs))
        self._has_complex_inputs = any(entry.tensor(i).dtype.kind == "c" for i in entry.inputs)
        self._is_allocated = self._has_failed = False
        self._inputs: dict[int, Array] = {}
        self._model: sartor.Model | None = None
        self._stream: sartor.Stream | None = None  # only for a model with variables
        # What the latest run took, the variables before it, and what it gave.
        self._taken: dict[int, Array] | None = None
        self._before: dict[str, Array] = {}
        self._results: dict[str, Array] = {}
        self._names: dict[int, str] = {}  # of the tensors in `_given`

    def resize(self, index: int, sizes: Any, strict: bool) -> None:
        if type(sizes) is tuple and sizes == self._shapes.get(index):
            return
        sizes = np.array(sizes, np.int32)
        if sizes.ndim != 1:
            raise BadValueError(f"a shape has one dimension, not {sizes.ndim}")
        if (shape := tuple(sizes.tolist())) == self._shapes.get(index):
            return
        if index not in self._shapes:
            raise InterpreterError(f"tensor {index} is no input; those are {self.entry.inputs}")
        if min(shape, default=0) < 0:
            raise InterpreterError(f"input {index} cannot have the shape {list(shape)}")
        allowed = self.entry.tensor(index).signature or self._shapes[index]
        pairs = zip(allowed, shape, strict=False)
        if strict and (len(allowed) != len(shape) or any(a not in (-1, s) for a, s in pairs)):
            raise InterpreterError(
                f"input {index} has the signature {list(allowed)}, and `strict` lets only its -1s "
                f"change, so it cannot become {list(shape)}"
            )
        self._shapes[index] = shape
        self._is_allocated = self._has_failed = False
        self._taken, self._results = None, {}

    def allocate(self) -> None:
        """As in LiteRT, new shapes reset the variable tensors and leave the resources alone."""
        if self._is_allocated:
            return
        kept = self._resources()
        try:
            self._give((), everything=self._gives_all)
            if self._stream and kept:
                self._stream.set_state(kept)
        except sartor.SartorError as error:
            raise InterpreterError(str(error)) from None
        old = self._inputs
        self._inputs = {
            index: old[index]
            if index in old and old[index].shape == shape
            else np.zeros(shape, self.entry.tensor(index).dtype)
            for index, shape in self._shapes.items()
        }
        self._is_allocated = True

    def invoke(self) -> None:
        if not self._is_allocated:
            raise InterpreterError(f"the model is not ready: {_UNALLOCATED}")
        self._taken, self._results, self._has_failed = None, {}, True
        if self._stream is not None:
            self._before = self._stream._variables()
        self._results = self._run(self._inputs)
        self._taken, self._has_failed = self._inputs.copy(), False

    def reset_variables(self) -> None:
        if self._stream is not None:
            self._stream.set_state(self._resources())

    def set(self, index: int, value: Any) -> None:
        is_ready = self._is_allocated and index in self._inputs
        target = self._inputs[index] if is_ready else self._variable_to_set(index)
        array = np.asarray(value)
        if array.dtype != target.dtype and array.dtype.newbyteorder() != target.dtype:
            raise BadValueError(f"{self._label(index)} must be {target.dtype}, not {array.dtype}")
        if array.shape != target.shape:
            raise BadValueError(
                f"{self._label(index)} must have shape {list(target.shape)}, "
                f"not {list(array.shape)}"
            )
        if not is_ready:
            assert self._stream is not None
            self._stream.set_state(self._stream._variables() | {self.entry.names[index]: array})
        elif self._taken is not None and self._taken[index] is target:
            self._inputs[index] = array.astype(target.dtype, order="C")
        else:
            target[...] = array

    def writable(self, index: int) -> Array | None:
        """An input's own array, which the next run will take."""
        if not self._is_allocated or index not in self._inputs:
            return None
        if self._taken is not None and self._taken[index] is self._inputs[index]:
            self._inputs[index] = self._inputs[index].copy()
        return self._inputs[index]

    def get(self, index: int) -> Array:
        """The array is not the caller's to keep or change."""
        tensor = self.entry.tensor(index)
        if self._is_allocated and index in self._inputs:
            return self._inputs[index]
        found = self._variable(index) if tensor.is_variable else None
        if found is None and (found := self._results.get(self._names.get(index, ""))) is None:
            found = self._uncommon(index, tensor)
        is_pairs = tensor.dtype.kind == "c" and found.dtype.kind != "c"
        return found.view(tensor.dtype)[..., 0] if is_pairs else found

    def details(self, index: int) -> dict[str, Any]:
        return self.entry.tensor(index).details(int(index), self._shape(index))

    def _shape(self, index: int) -> Shape:
        """A size that follows the data is the file's until a run has shown it."""
        tensor = self.entry.tensor(index)
        if index in self._shapes:
            return self._shapes[index]
        if (result := self._results.get(self._names.get(index, ""))) is not None:
            found: Sequence[Any] = result.shape
        elif self._is_allocated:
            found = self._inferred(index, tensor)
        else:
            return tensor.shape
        sizes = found[: len(found) - (tensor.dtype.kind == "c")]
        declared = tensor.shape if len(tensor.shape) == len(sizes) else (1,) * len(sizes)
        return tuple(s if isinstance(s, int) else d for s, d in zip(sizes, declared, strict=True))

    def _inferred(self, index: int, tensor: Tensor) -> Sequence[Any]:
        assert self._model is not None
        shapes = list(self._shapes.values())
        if index in self._given:
            found = self._model.outputs[self._given.index(index)].shape
            is_open = any(None in info.shape for info in self._model.inputs)
            return self._models.shapes(shapes, self._given)[index] if is_open else found
        is_resized = any(self.entry.tensor(i).shape != s for i, s in self._shapes.items())
        if (is_resized or not tensor.shape) and index in self.entry.computed:
            with contextlib.suppress(sartor.SartorError):  # the outputs may not need the culprit
                return self._models.shapes(shapes, self.entry.computed)[index]
        return (*tensor.shape, 2) if tensor.dtype.kind == "c" else tensor.shape

    def _uncommon(self, index: int, tensor: Tensor) -> Array:
        """Any tensor but the inputs, the variables and those that the latest run gave."""
        if (constant := self.entry.constant(index)) is not None:
            return constant
        label = self._label(index)
        if not self._is_allocated:
            raise BadValueError(f"{label} has no value: {_UNALLOCATED}")
        if self._has_failed:
            raise BadValueError(f"{label} has no value, because the latest invoke() failed")
        if self._taken is None and index in self.entry.outputs:
            return np.zeros(self._shape(index), tensor.dtype)
        if index not in self.entry.computed:
            raise BadValueError(f"{label} has no value: no operator writes numbers to it")
        if self._taken is None:
            raise BadValueError(f"{label} has no value: call invoke() first")
        try:
            self._repeat_for(index, self._taken)
        except sartor.SartorError as error:
            raise BadValueError(f"{label} cannot be read: {error}") from None
        return self._results[self._names[index]]

    def _repeat_for(self, index: int, taken: dict[int, Array]) -> None:
        """Neither the variables nor the results that the script has seen change."""
        now = self._stream._variables() if self._stream else {}
        try:
            is_many = len(self._given) - len(set(self.entry.outputs)) >= _MANY
            self._give([index], everything=is_many)
            if self._catalogue.is_random:
                raise BadValueError(
                    "the model draws random numbers; read it after the next invoke()"
                )
            if self._stream:
                self._stream.set_state(self._before)
            self._results = self._run(taken) | self._results
        finally:
            if self._stream:
                self._stream.set_state(now)

    def _give(self, further: Sequence[int], everything: bool) -> None:
        """Moves to a model for the present shapes that gives these tensors too."""
        shapes, model = list(self._shapes.values()), None
        if everything:
            given = list(dict.fromkeys([*self._given, *self.entry.computed]))
            with contextlib.suppress(sartor.SartorError):  # the outputs may not need the culprit
                model = self._models.prepared(shapes, given)
        if model is None:
            given = list(dict.fromkeys([*self._given, *further]))
            model = self._models.prepared(shapes, given)
        self._model, self._given, stream = model, given, model.stream()
        self._stream = stream if stream._variables() else None
        self._names = {index: self.entry.names[index] for index in given}

    def _run(self, inputs: dict[int, Array]) -> dict[str, Array]:
        arrays = [*inputs.values()]
        if self._has_complex_inputs:
            arrays = [a[..., None].view(a.real.dtype) if a.dtype.kind == "c" else a for a in arrays]
        runner = self._stream or self._model
        assert runner is not None
        try:
            return runner.run(arrays)
        except sartor.SartorError as error:
            raise InterpreterError(str(error)) from None

    def _resources(self) -> dict[str, Array]:
        state = self._stream._variables() if self._stream else {}
        return {
            name: a for name, a in state.items() if name not in self._catalogue.variable_tensors
        }

    def _variable(self, index: int) -> Array | None:
        if not (self._stream and self._is_allocated and self.entry.tensor(index).is_variable):
            return None
        return self._stream._variables().get(self.entry.names[index])

    def _variable_to_set(self, index: int) -> Array:
        label = self._label(index)
        if not self._is_allocated:
            raise BadValueError(f"{label} cannot be set: {_UNALLOCATED}")
        if (variable := self._variable(index)) is None:
            raise BadValueError(f"{label} cannot be set: it is neither an input nor a variable")
        return variable

    def _label(self, index: int) -> str:
        return f"tensor {index} ({quoted(self.entry.tensor(index).name)})"
