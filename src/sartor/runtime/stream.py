"""A sequence of runs with a state of its own, on a model that other streams share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from sartor.ir import Array, Shape, TensorInfo
from sartor.runtime import signature
from sartor.runtime.execution.engine import Engine
from sartor.runtime.signature import Arrays, on_host
from sartor.runtime.state import State
from sartor.support.errors import InputError
from sartor.support.profiler import Profiler


class _SharedModel(Protocol):
    """What a stream needs of its `Model`.

    A stream keeps the model and not its engine, so that closing the model closes its streams too.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    _profiler: Profiler | None

    @property
    def _engine(self) -> Engine: ...


class Stream:
    """A sequence of runs with a state of its own, made by `Model.stream`.

    Its runs happen one at a time. A run that fails leaves the variables and the carried tensors as
    they were.
    """

    inputs: tuple[TensorInfo, ...]  # those of the model that are not carried

    def __init__(self, model: _SharedModel, carry: Mapping[str, str]) -> None:
        engine = model._engine
        _check_carry(model, carry)
        self._model, self._carry = model, dict(carry)
        self._carried_inputs = {
            info.name: info for info in model.inputs if info.name in carry.values()
        }
        self.inputs = tuple(info for info in model.inputs if info.name not in self._carried_inputs)
        self._names = [info.name for info in self.inputs]
        self._state = State(engine.variables, engine.seed)
        self._carried: dict[str, Array] = {}
        self._variable_numbers: dict[str, int] = {}  # by a name that is unique in the state
        for number, variable in enumerate(engine.variables):
            name = variable.label
            while name in self._variable_numbers or name in self._carried_inputs:
                name += f"#{number}"
            self._variable_numbers[name] = number

    def run(self, inputs: Arrays, out: Arrays | None = None) -> dict[str, Any]:
        """Runs like `Model.run`, but `inputs` leaves out those that are carried."""
        if not self._carry:
            with self._state.lock:
                return self._model._engine.run(inputs, out, self._state, self._model._profiler)
        listed = inputs if isinstance(inputs, list | tuple | Mapping) else [inputs]
        if isinstance(listed, Mapping) and (both := self._carried_inputs.keys() & listed.keys()):
            raise InputError(f"input {min(both)!r} is carried; `set_state` gives it a value")
        given = dict(zip(self._names, signature.in_order(self.inputs, listed, "array")))  # noqa: B905
        with self._state.lock:
            given |= self._carried
            if len(self._carried) < len(self._carry):
                results = self._first_run(given, out)
            else:
                results = self._model._engine.run(given, out, self._state, self._model._profiler)
            self._carried = {
                name: np.array(on_host(results[output]), order="C")
                for output, name in self._carry.items()
            }
        return results

    def reset(self) -> None:
        """Resets the state, so that the next run behaves like the first."""
        with self._state.lock:
            self._state.reset()
            self._carried.clear()

    def get_state(self) -> dict[str, Array]:
        """Returns copies of the variables, and of the carried inputs that already have a value."""
        with self._state.lock:
            state = self._carried | self._variables()
            return {name: array.copy() for name, array in state.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Copies in some or all of the arrays that `get_state` returns, and resets the others."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state must be a dict by name, not {type(state).__name__}")
        arrays = {name: self._checked(name, array) for name, array in state.items()}
        with self._state.lock:
            self._carried = {name: arrays[name] for name in self._carried_inputs if name in arrays}
            pairs = zip(self._variable_numbers, self._model._engine.variables, strict=True)
            self._state.arrays = [arrays.get(name, each.initial) for name, each in pairs]

    def _variables(self) -> dict[str, Array]:
        """Returns the variables by name."""
        return dict(zip(self._variable_numbers, self._state.arrays))  # noqa: B905 - `strict` is slow

    def _checked(self, name: str, given: Any) -> Array:
        if name in self._variable_numbers:
            type = self._model._engine.variables[self._variable_numbers[name]].type
            may_change = self._model._engine.may_compile_again
            info = TensorInfo(name, (None,) * type.rank if may_change else type.shape, type.dtype)
        elif name in self._carried_inputs:
            info = self._carried_inputs[name]
        else:
            names = (
                ", ".join(map(repr, [*self._carried_inputs, *self._variable_numbers])) or "nothing"
            )
            raise InputError(f"the stream's state has no {name!r}; it has {names}")
        (array,) = signature.checked_arrays([info], [given])
        signature.check_shapes([info], [array.shape])
        return np.array(on_host(array), order="C")

    def _first_run(self, given: dict[str, Any], out: Arrays | None) -> dict[str, Any]:
        """Runs with zeros for the carried inputs that have no value yet."""
        model, engine = self._model, self._model._engine
        infos = [info for info in model.inputs if info.name in given]
        pairs = zip(infos, signature.checked_arrays(infos, given), strict=True)
        arrays = {info.name: array for info, array in pairs}
        known = [arrays[info.name].shape if info.name in arrays else None for info in model.inputs]
        carry = {output: name for output, name in self._carry.items() if name not in arrays}

        def run(shapes: Sequence[Shape]) -> dict[str, Any]:
            pairs = zip(model.inputs, shapes, strict=True)
            zeros = {i.name: i.quantize(np.zeros(s)) for i, s in pairs if i.name not in arrays}
            return engine.run(arrays | zeros, out, self._state, model._profiler)

        shapes = engine.first_shapes(carry, known)
        try:
            return run(shapes)
        except InputError:
            if (others := engine.first_shapes(carry, known, again=True)) == shapes:
                raise
        return run(others)


def _check_carry(model: _SharedModel, carry: Mapping[str, str]) -> None:
    if not isinstance(carry, Mapping) or not all(isinstance(x, str) for x in carry.values()):
        raise InputError(f"carry must be a dict from output names to input names, not {carry!r}")
    outputs, inputs = ({info.name: info for info in side} for side in (model.outputs, model.inputs))
    signature.listed_outputs(list(outputs), carry)
    signature.check_names(model.inputs, dict.fromkeys(carry.values()))
    if len(set(carry.values())) < len(carry):
        raise InputError("carry has two outputs for one input")
    for source, target in ((outputs[output], inputs[name]) for output, name in carry.items()):
        pairs = zip(source.shape, target.shape, strict=False)
        fits = all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)
        kinds = {(len(info.shape), info.dtype, info.quantization) for info in (source, target)}
        if not fits or len(kinds) > 1:
            raise InputError(
                f"output {source.name!r} differs from input {target.name!r} "
                "in its type, shape or quantization"
            )
