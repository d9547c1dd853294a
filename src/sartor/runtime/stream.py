"""A sequence of runs with a state of its own, on a model that other streams share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sartor.ir import Array, TensorInfo
from sartor.runtime import signature
from sartor.runtime.signature import Arrays, on_host
from sartor.runtime.state import State
from sartor.support.errors import InputError

if TYPE_CHECKING:
    from sartor.runtime.model import Model


class Stream:
    """Made by `Model.stream`. Its runs take turns, and one that fails keeps its tensors."""

    inputs: tuple[TensorInfo, ...]  # those of the model that are not carried

    def __init__(self, model: Model, carry: Mapping[str, str]) -> None:
        engine = model._engine
        _check_carry(model, carry)
        self._model, self._carry = model, dict(carry)
        self._fed = {info.name: info for info in model.inputs if info.name in carry.values()}
        self.inputs = tuple(info for info in model.inputs if info.name not in self._fed)
        self._names = [info.name for info in self.inputs]
        self._state = State(engine.variables, engine.seed)
        self._carried: dict[str, Array] = {}
        self._hidden: dict[str, int] = {}  # the number of each of the model's variables
        for number, variable in enumerate(engine.variables):
            name = variable.label
            while name in self._hidden or name in self._fed:
                name += f"#{number}"
            self._hidden[name] = number

    def run(self, inputs: Arrays, out: Arrays | None = None) -> dict[str, Any]:
        """As `Model.run`, without the inputs that are carried."""
        if not self._carry:
            with self._state.lock:
                return self._model._engine.run(inputs, out, self._state, self._model._profiler)
        listed = inputs if isinstance(inputs, list | tuple | Mapping) else [inputs]
        if isinstance(listed, Mapping) and (both := self._fed.keys() & listed.keys()):
            raise InputError(f"input {min(both)!r} is carried; `set_state` gives it a value")
        given = dict(zip(self._names, signature.in_order(self.inputs, listed, "array")))  # noqa: B905
        with self._state.lock:
            for name, info in self._fed.items():
                carried = self._carried.get(name)
                given[name] = self._zeros(info, given) if carried is None else carried
            results = self._model._engine.run(given, out, self._state, self._model._profiler)
            if self._carry:
                self._carried = {
                    name: np.array(on_host(results[output]), order="C")
                    for output, name in self._carry.items()
                }
        return results

    def reset(self) -> None:
        """Makes the next run as the first."""
        with self._state.lock:
            self._state.reset()
            self._carried.clear()

    def get_state(self) -> dict[str, Array]:
        """Copies of the model's variables, and of the carried inputs that have a value by now."""
        with self._state.lock:
            state = self._carried | self._variables()
            return {name: array.copy() for name, array in state.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes copies of some or all that `get_state` gives. The others go back to their start."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state must be a dict by name, not {type(state).__name__}")
        arrays = {name: self._checked(name, array) for name, array in state.items()}
        with self._state.lock:
            self._carried = {name: arrays[name] for name in self._fed if name in arrays}
            pairs = zip(self._hidden, self._model._engine.variables, strict=True)
            self._state.arrays = [arrays.get(name, each.initial) for name, each in pairs]

    def _variables(self) -> dict[str, Array]:
        """Without copies: a run puts new arrays in their place, and leaves these as they are."""
        return dict(zip(self._hidden, self._state.arrays))  # noqa: B905 - `strict` is slow

    def _checked(self, name: str, given: Any) -> Array:
        if name in self._hidden:
            type = self._model._engine.variables[self._hidden[name]].type
            may_change = self._model._engine.parsed is not None
            info = TensorInfo(name, (None,) * type.rank if may_change else type.shape, type.dtype)
        elif name in self._fed:
            info = self._fed[name]
        else:
            names = ", ".join(map(repr, [*self._fed, *self._hidden])) or "nothing"
            raise InputError(f"the stream's state has no {name!r}; it has {names}")
        (array,) = signature.checked_arrays([info], [given])
        signature.opened([info], [array.shape])
        return np.array(on_host(array), order="C")

    def _zeros(self, info: TensorInfo, given: Mapping[str, Any]) -> Array:
        """An open dimension takes the size of its namesake among the other inputs, or else 1."""
        arrays = signature.checked_arrays(self.inputs, [given[name] for name in self._names])
        sizes = {
            dimension: size
            for other, array in zip(self.inputs, arrays, strict=True)
            for dimension, size in zip(other.shape, array.shape, strict=False)
            if isinstance(dimension, str)
        }
        shape = [s if isinstance(s, int) else sizes.get(s or "", 1) for s in info.shape]
        return info.quantize(np.zeros(shape))


def _check_carry(model: Model, carry: Mapping[str, str]) -> None:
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
