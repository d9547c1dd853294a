"""Sartor as a back end of ONNX's, for `onnx.backend.test.BackendTest` and tools of its kind.

Keywords of `prepare` and `run_model` that `sartor.load` has go to it. The runner's own, such as
its tolerances, are passed over.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import sartor

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: sartor.Model, outputs: Sequence[str]) -> None:
        self._model, self._outputs = model, outputs
        self._results = base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by place and by name."""
        if isinstance(inputs, list | tuple):
            inputs = [np.asarray(each) for each in inputs]
        results = self._model.run(inputs)
        return self._results(*(results[name] for name in self._outputs))


def supports_device(device: str) -> bool:
    """ONNX's name for the host. `backends=` chooses among Sartor's own back ends."""
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    if not supports_device(device):
        raise sartor.BackendError(f"the device must be 'CPU', not {device!r}")
    known = inspect.signature(sartor.load).parameters
    chosen = {name: value for name, value in options.items() if name in known}
    outputs = chosen.get("outputs") or [each.name for each in model.graph.output]
    return _Prepared(sartor.load(model.SerializeToString(), **chosen), outputs)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node, of the newest operator set unless told. Its outputs' types are inferred."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise sartor.InputError(f"the node takes {len(names)} input(s), not {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    arrays = {name: np.asarray(each) for name, each in inputs.items()}
    graph = helper.make_graph(
        [node],
        node.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    versions = {node.domain: 1} | {"": opset_version or onnx.defs.onnx_opset_version()}
    imports = [helper.make_opsetid(*each) for each in versions.items()]
    return run_model(helper.make_model(graph, opset_imports=imports), arrays, device, **options)
