"""Operators that only move or pick stored values, whatever scale the output claims."""

from __future__ import annotations

import inspect
from typing import Any

from sartor import ops
from sartor.frontends.converters import Function
from sartor.frontends.nodes import Node
from sartor.frontends.tflite import elementwise, layers, reductions, shapes  # noqa: F401
from sartor.frontends.tflite.quantized.scales import quantized
from sartor.frontends.tflite.table import operator
from sartor.ir import Quantization, Value, apply
from sartor.ops.base import require

_MOVING = (
    *("BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "EXPAND_DIMS", "FILL", "GATHER"),
    *("MIRROR_PAD", "PACK", "PADV2", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2"),
    *("SELECT", "SELECT_V2", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE"),
    *("STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"),
)
_ON_PLAIN_INTEGERS = (
    *("ARG_MAX", "ARG_MIN", "CAST", "MAXIMUM", "MINIMUM", "RANK", "REDUCE_MAX", "REDUCE_MIN"),
    "SHAPE",
)


def labelled(x: Value, quantization: Quantization | None) -> Value:
    return x if x.type.quantization == quantization else apply(ops.Relabel(quantization), x)


def _on_stored_values(function: Function, moves: bool) -> Function:
    """The plain converter, with its signature and `node`, and the outputs' own quantizations."""
    signature = inspect.signature(function, eval_str=True)
    parameters = dict(signature.parameters)
    takes_node = "node" in parameters

    def convert(*inputs: Value | None, node: Node, **attributes: Any) -> list[Value]:
        output = node.declared[0]
        per_tensor = output.quantization is not None and output.quantization.axis is None
        common = output.quantization if moves and per_tensor else None
        given = [
            x and labelled(x, common if x.type.dtype == output.dtype else None) for x in inputs
        ]
        results = function(*given, **attributes, **({"node": node} if takes_node else {}))
        results = [results] if isinstance(results, Value) else results
        pairs = list(zip(results, node.declared, strict=False))
        for result, declared in pairs:
            require(result.type.dtype == declared.dtype, f"its output cannot be {declared.dtype}")
        return [labelled(result, declared.quantization) for result, declared in pairs]

    parameters["node"] = inspect.Parameter("node", inspect.Parameter.KEYWORD_ONLY)
    vars(convert)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return convert


for name in (*_MOVING, *_ON_PLAIN_INTEGERS):
    converter = operator.find(Node(name, "", (), (), {}))
    assert converter is not None
    quantized(name, converter.ignores)(_on_stored_values(converter.function, name in _MOVING))
