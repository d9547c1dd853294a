"""Turns TFLite's variables, which operators overwrite, into tensors that are each written once.

A variable is a resource that VAR_HANDLE names, or a tensor that is marked as one. Each write gets a
new name, and a subgraph takes and gives the variables that it touches after its own tensors.

A recurrent operator overwrites its variable inputs. So its converter returns their new values after
its outputs, in the order of those inputs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sartor import ops
from sartor.frontends.importer.control_flow import function_node, identity_node
from sartor.frontends.importer.file_model import FileModel
from sartor.frontends.importer.nodes import OPAQUE, Body, Node, Subgraph, Unreadable, Weights
from sartor.frontends.importer.parsed import Variable
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.ir import Array, TensorInfo, TensorType, Value, apply
from sartor.ir.types import require_possible
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import UnsupportedError, quoted

_RECURRENT = {"LSTM", "RNN", "SVDF"} | {
    f"{ways}DIRECTIONAL_SEQUENCE_{cell}" for ways in ("UNI", "BI") for cell in ("LSTM", "RNN")
}

VariableTensors = Mapping[Subgraph, Mapping[str, TensorType]]


def _start(variable: str) -> str:
    return f"{variable}\0start"


@dataclass
class _Scope:
    """One subgraph, as it is rewritten for one call."""

    subgraph: Subgraph
    handles: dict[str, str]  # the variable that each resource tensor stands for
    nodes: list[Node] = field(default_factory=list)
    latest: dict[str, str] = field(default_factory=dict)  # each variable's name so far

    def read(self, variable: str) -> str:
        return self.latest.setdefault(variable, _start(variable))

    def closed(self, variables: Sequence[str], gives: bool = True) -> Subgraph:
        own = self.subgraph
        inputs = [name for name in own.inputs if name not in self.handles]
        outputs = [name for name in own.outputs if name not in self.handles]
        return Subgraph(
            replace(own.body, nodes=self.nodes),
            [*inputs, *map(_start, variables)],
            [*outputs, *(map(self.read, variables) if gives else ())],
        )


def without_writes(main: Subgraph, tensors: VariableTensors) -> tuple[Body, list[Variable]]:
    """The main graph's body, and the variables that last from one run to the next."""
    rewriter = _Rewriter(tensors)
    scope = rewriter.rewritten(main, {})
    read = {name for node in scope.nodes for name in node.inputs}
    variables, weights = [], dict(main.body.weights)
    for name, latest in scope.latest.items():
        if _start(name) in read:
            label = name.partition("\0")[0]
            require(name in rewriter.initial, f"variable {quoted(label)} has no first value")
            type, initial = rewriter.initial[name]
            if latest == _start(name):  # nothing writes to it
                weights[latest] = Weights.of(initial, type.quantization)
            else:
                variables.append(Variable(label, _start(name), f"{name}\0end", type, initial))
                scope.nodes.append(
                    function_node(_stored, [latest, _start(name)], [variables[-1].updated])
                )
    return replace(main.body, nodes=scope.nodes, weights=weights), variables


class _Rewriter:
    def __init__(self, tensors: VariableTensors) -> None:
        self.initial: dict[str, tuple[TensorType, Array]] = {}
        self._numbers = itertools.count()
        self._initialisers: set[Subgraph] = set()
        self._tensors: dict[Subgraph, dict[str, str]] = {}
        for number, (subgraph, types) in enumerate(tensors.items()):
            own = self._tensors[subgraph] = {name: f"{name}\0{number}" for name in types}
            self.initial |= {own[name]: (type, _zeros(type)) for name, type in types.items()}

    def rewritten(self, subgraph: Subgraph, handles: dict[str, str]) -> _Scope:
        scope, own = _Scope(subgraph, handles), self._tensors[subgraph]
        for node in subgraph.body.nodes:
            if own.keys() & {*node.inputs, *node.outputs}:
                node = self._on_variable_tensors(scope, node, own)
            self._rewrite(scope, node)
        scope.nodes += [identity_node(scope.read(variable), name) for name, variable in own.items()]
        return scope

    def _written(self, scope: _Scope, variable: str) -> str:
        scope.latest[variable] = f"{variable}\0{next(self._numbers)}"
        return scope.latest[variable]

    def _on_variable_tensors(self, scope: _Scope, node: Node, own: Mapping[str, str]) -> Node:
        inputs = [scope.read(own[name]) if name in own else name for name in node.inputs]
        outputs = list(node.outputs)
        if node.operator.removeprefix(QUANTIZED) in _RECURRENT:
            require(outputs, f"{node} has no output")
            outputs += [name for name in node.inputs if name in own]
        outputs = [self._written(scope, own[name]) if name in own else name for name in outputs]
        return replace(node, inputs=inputs, outputs=outputs)

    def _rewrite(self, scope: _Scope, node: Node) -> None:
        handles, attributes = scope.handles, node.attributes
        subgraphs = {key: each for key, each in attributes.items() if isinstance(each, Subgraph)}
        match node.operator.removeprefix(QUANTIZED), node.inputs, node.outputs:
            case "VAR_HANDLE", [], [handle]:
                parts = (attributes.get(key) or b"" for key in ("shared_name", "container"))
                handles[handle] = b"\0in ".join(parts).decode(errors="replace")
            case "READ_VARIABLE", [handle], [name] if handle in handles:
                read = functools.partial(_read, node.declared[0])
                source = scope.read(handles[handle])
                scope.nodes.append(replace(function_node(read, [source], [name]), name=node.name))
            case "ASSIGN_VARIABLE", [handle, source], [] if handle in handles and source:
                scope.nodes.append(identity_node(source, self._written(scope, handles[handle])))
            case "CALL_ONCE", _, _:
                require("init_subgraph" in subgraphs, "a CALL_ONCE has no subgraph")
                self._initialise(scope, subgraphs["init_subgraph"])
            case _:
                scope.nodes.append(self._calling(scope, node, subgraphs) if subgraphs else node)

    def _initialise(self, outer: _Scope, subgraph: Subgraph) -> None:
        """It has no inputs, so all that it computes folds to constants."""
        if subgraph in self._initialisers:
            return
        self._initialisers.add(subgraph)
        scope = self.rewritten(subgraph, {})
        if not scope.latest:
            return
        infos = tuple(TensorInfo(name, (), OPAQUE) for name in scope.latest.values())
        model = FileModel((), infos, replace(subgraph.body, nodes=scope.nodes), operator)
        values = model.build([], list(scope.latest.values())).outputs
        for variable, name in scope.latest.items():
            contents = values[name].constant
            if contents is None or variable in outer.latest:
                raise UnsupportedError("CALL_ONCE must come first, and give variables constants")
            self.initial[variable] = values[name].type, np.array(contents.array(), order="C")

    def _calling(self, outer: _Scope, node: Node, subgraphs: Mapping[str, Subgraph]) -> Node:
        operands = node.inputs[node.operator.removeprefix(QUANTIZED) == "IF" :]
        scopes = {}
        for key, subgraph in subgraphs.items():
            pairs = zip(subgraph.inputs, operands, strict=False)
            handles = {
                name: outer.handles[given] for name, given in pairs if given in outer.handles
            }
            scopes[key] = self.rewritten(subgraph, handles)
        variables = list(dict.fromkeys(name for each in scopes.values() for name in each.latest))
        attributes = dict(node.attributes)
        given: dict[str, str] = {}
        for key, scope in scopes.items():
            is_test = key == "cond_subgraph"
            writes = any(name != _start(each) for each, name in scope.latest.items())
            attributes[key] = scope.closed(variables, gives=not is_test)
            if is_test and writes:
                attributes[key] = Unreadable("a condition that writes to variables")
            for name, inner in zip(node.outputs, scope.subgraph.outputs, strict=False):
                variable = scope.handles.get(inner)
                if variable and given.setdefault(name, variable) != variable:
                    attributes[key] = Unreadable("branches that give different variables")
        outer.handles |= given
        inputs = [name for name in node.inputs if name not in outer.handles]
        inputs += map(outer.read, variables)
        outputs = [name for name in node.outputs if name not in given]
        outputs += [self._written(outer, each) for each in variables]
        return replace(node, inputs=inputs, outputs=outputs, attributes=attributes)


def _zeros(type: TensorType) -> Array:
    """LiteRT starts an int8 tensor at its zero point, and any other at a stored 0."""
    require_possible(type, "a variable tensor")
    limits.count("arena_bytes", type.nbytes)
    quantization = type.quantization if type.dtype == np.int8 else None
    return np.full(type.shape, quantization.zero_point[0] if quantization else 0, type.dtype)


def _read(declared: TensorType, value: Value) -> Value:
    require(value.type.dtype == declared.dtype, f"{value.type} is read as {declared.dtype}")
    if value.type.quantization == declared.quantization:
        return value
    return apply(ops.Relabel(declared.quantization), value)


def _stored(new: Value, old: Value) -> Value:
    require(new.type.dtype == old.type.dtype, f"a variable of {old.type} is given {new.type}")
    return new
