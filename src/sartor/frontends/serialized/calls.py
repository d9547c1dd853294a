"""Saves a network as the calls that built it, and reads it by making the same calls again.

Reading therefore runs every check of `Network`. In the file, a tensor goes by its position among
the results of all calls. That differs from its id in the network, since ids also count arrays that
were given in place of tensors.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sartor.frontends.network import Network, Tensor
from sartor.frontends.network.arguments import as_constant_array, as_dtype, as_list
from sartor.frontends.network.recorder import returned_tensors
from sartor.frontends.network.recording import NetworkCall, TensorRef
from sartor.frontends.serialized import descriptors, values
from sartor.frontends.serialized.container import ArrayReader, ArrayWriter, Pieces, named_dtype
from sartor.frontends.serialized.fields import Fields, damaged, unexpected, unknown
from sartor.frontends.serialized.vocabulary import CALLS
from sartor.ir import Op, Quantization
from sartor.support import limits
from sartor.support.errors import SartorError, UnsupportedError, quoted


def pieces(calls: Sequence[NetworkCall]) -> Pieces:
    """Returns the `.sartor` file for these calls, as buffers to be written one after another."""
    results = [id for call in calls for id in call.results]
    writer, positions = ArrayWriter(), {id: position for position, id in enumerate(results)}
    return writer.pieces(
        {"kind": "network", "calls": [_write_call(x, positions, writer) for x in calls]}
    )


def _write_call(
    call: NetworkCall, positions: Mapping[int, int], writer: ArrayWriter
) -> dict[str, Any]:
    """Returns a call as JSON. Defaults are spelt out, so a release may change them freely."""
    if call.method not in CALLS:
        raise UnsupportedError(f"a .sartor file cannot hold a call of {call.method!r}")
    signature = inspect.signature(getattr(Network, call.method))
    bound = signature.bind(None, *call.args, **call.kwargs)
    bound.apply_defaults()
    given = {key: bound.arguments[key] for key in ("name", *CALLS[call.method].split())}
    dtype = None if given.get("dtype") is None else as_dtype(given["dtype"])
    if dtype is not None:
        given["dtype"] = dtype.name
    if call.method == "constant":
        given["values"] = as_constant_array(given["values"], dtype)
    special = partial(_write_argument, positions, writer)
    try:
        return {"call": call.method} | {key: values.to_json(x, special) for key, x in given.items()}
    except SartorError as error:
        raise type(error)(f"{call.method} {quoted(given['name'])}: {error}") from None


def _write_argument(positions: Mapping[int, int], writer: ArrayWriter, value: object) -> Any:
    """Returns the JSON for an argument that is not a plain value, or None for any other."""
    match value:
        case TensorRef():
            return {"tensor": positions[value.id]}
        case np.ndarray():
            return {"array": writer.add(value)}
        case np.bool_() | np.number():
            return {"scalar": values.to_json(value.item()), "dtype": as_dtype(value.dtype).name}
        case Quantization():
            return {"quantization": values.write_quantization(value, writer)}
        case Op():
            return descriptors.write(value)
        case slice():
            bounds = (value.start, value.stop, value.step)
            return {"slice": [None if each is None else int(each) for each in bounds]}
        case numbers.Real() if not isinstance(value, int | float):
            return values.to_json(float(value))
    return {"ellipsis": True} if value is ... else None


def read(graph: Fields, arrays: ArrayReader) -> Network:
    """Rebuilds the network from a file's graph and arrays."""
    with graph:
        calls = graph.list_of("calls", dict)
    limits.check("layers", len(calls), "the network has {} calls")
    network = Network()
    # The first release let a number that was too large for its float type become infinite.
    network._floats_may_overflow = True
    tensors: list[Tensor] = []
    special = partial(_read_argument, tensors, arrays)
    for call in calls:
        with Fields(call, "a call") as fields:
            if (method := fields.take("call", str)) not in CALLS:
                raise unknown("call", method)
            keys = [key for key in ("name", *CALLS[method].split()) if key in call]
            given = {key: values.from_json(fields.take(key, object), special) for key in keys}
        if given.get("dtype") is not None:
            given["dtype"] = named_dtype(given["dtype"])
        operands: tuple[Any, ...] = ()
        if method == "apply":
            operands = (given.pop("descriptor", None), *as_list(given.pop("inputs", ()), "inputs"))
        try:
            inspect.signature(getattr(network, method)).bind(*operands, **given)
        except TypeError as error:
            raise damaged(f"a call of {method!r} does not fit: {error}") from None
        tensors += returned_tensors(getattr(network, method)(*operands, **given))
    return network


def _read_argument(tensors: Sequence[Tensor], arrays: ArrayReader, value: dict[str, Any]) -> Any:
    """Undoes `_write_argument`, or returns None. `tensors` are the results of earlier calls."""
    if "descriptor" in value:
        return descriptors.read(value)
    match sorted(value.items()):
        case [("tensor", int(position))]:
            if not 0 <= position < len(tensors):
                raise unexpected(value, "the result of an earlier call")
            return tensors[position]
        case [("array", str(key))]:
            return arrays.get(key)
        case [("dtype", str(name)), ("scalar", number)]:
            with np.errstate(all="raise", under="ignore"):
                return named_dtype(name).type(values.from_json(number))
        case [("quantization", fields)]:
            return values.read_quantization(fields, arrays)
        case [("slice", [start, stop, step])]:
            return slice(start, stop, step)
        case [("ellipsis", True)]:
            return ...
    return None
