"""A network, stored as the calls that built it. Reading makes the same calls, with their checks.

Tensors go by number, counting through the results of the calls.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sartor.frontends.network import Network, Tensor
from sartor.frontends.network.arguments import copied, element_type, listed
from sartor.frontends.network.journal import Call, Numbered
from sartor.frontends.serialized import descriptors, values
from sartor.frontends.serialized.container import Arrays, Pieces, Shelf, named_dtype
from sartor.frontends.serialized.fields import Fields, damaged, misplaced, unknown
from sartor.frontends.serialized.vocabulary import CALLS
from sartor.ir import Op, Quantization
from sartor.support import limits
from sartor.support.errors import SartorError, UnsupportedError, quoted


def pieces(calls: Sequence[Call]) -> Pieces:
    results = [number for call in calls for number in call.results]
    shelf, places = Shelf(), {number: place for place, number in enumerate(results)}
    return shelf.pieces({"kind": "network", "calls": [_write(x, places, shelf) for x in calls]})


def _write(call: Call, places: Mapping[int, int], shelf: Shelf) -> dict[str, Any]:
    """With every default spelt out, so that the file does not depend on them."""
    if call.method not in CALLS:
        raise UnsupportedError(f"a .sartor file cannot hold a call of {call.method!r}")
    signature = inspect.signature(getattr(Network, call.method))
    bound = signature.bind(None, *call.args, **call.kwargs)
    bound.apply_defaults()
    given = {key: bound.arguments[key] for key in ("name", *CALLS[call.method].split())}
    dtype = None if given.get("dtype") is None else element_type(given["dtype"])
    if dtype is not None:
        given["dtype"] = dtype.name
    if call.method == "constant":
        given["values"] = copied(given["values"], dtype)
    special = partial(_written, places, shelf)
    try:
        return {"call": call.method} | {key: values.written(x, special) for key, x in given.items()}
    except SartorError as error:
        raise type(error)(f"{call.method} {quoted(given['name'])}: {error}") from None


def _written(places: Mapping[int, int], shelf: Shelf, value: object) -> Any:
    match value:
        case Numbered():
            return {"tensor": places[value.number]}
        case np.ndarray():
            return {"array": shelf.put(value)}
        case np.bool_() | np.number():
            return {"scalar": values.written(value.item()), "dtype": element_type(value.dtype).name}
        case Quantization():
            return {"quantization": values.write_quantization(value, shelf)}
        case Op():
            return descriptors.write(value)
        case slice():
            bounds = (value.start, value.stop, value.step)
            return {"slice": [None if each is None else int(each) for each in bounds]}
        case numbers.Real() if not isinstance(value, int | float):
            return values.written(float(value))
    return {"ellipsis": True} if value is ... else None


def read(graph: Fields, arrays: Arrays) -> Network:
    with graph:
        calls = graph.each("calls", dict)
    limits.check("layers", len(calls), "the network has {} calls")
    network = Network()
    # The first release let a number that was too large for its float type become infinite.
    network._floats_may_overflow = True
    tensors: list[Tensor] = []
    special = partial(_read, tensors, arrays)
    for call in calls:
        with Fields(call, "a call") as fields:
            if (method := fields.take("call", str)) not in CALLS:
                raise unknown("call", method)
            keys = [key for key in ("name", *CALLS[method].split()) if key in call]
            given = {key: values.read(fields.take(key, object), special) for key in keys}
        if given.get("dtype") is not None:
            given["dtype"] = named_dtype(given["dtype"])
        operands: tuple[Any, ...] = ()
        if method == "apply":
            operands = (given.pop("descriptor", None), *listed(given.pop("inputs", ()), "inputs"))
        try:
            inspect.signature(getattr(network, method)).bind(*operands, **given)
        except TypeError as error:
            raise damaged(f"a call of {method!r} does not fit: {error}") from None
        made = getattr(network, method)(*operands, **given)
        tensors += [made] if isinstance(made, Tensor) else made or []
    return network


def _read(tensors: Sequence[Tensor], arrays: Arrays, value: dict[str, Any]) -> Any:
    if "descriptor" in value:
        return descriptors.read(value)
    match sorted(value.items()):
        case [("tensor", int(place))]:
            if not 0 <= place < len(tensors):
                raise misplaced(value, "the result of an earlier call")
            return tensors[place]
        case [("array", str(key))]:
            return arrays.get(key)
        case [("dtype", str(name)), ("scalar", number)]:
            with np.errstate(all="raise", under="ignore"):
                return named_dtype(name).type(values.read(number))
        case [("quantization", fields)]:
            return values.read_quantization(fields, arrays)
        case [("slice", [start, stop, step])]:
            return slice(start, stop, step)
        case [("ellipsis", True)]:
            return ...
    return None
