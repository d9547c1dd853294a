"""Builds a typed graph from a file's nodes, by calling each node's converter in turn.

A node is postponed if it is a loop, or if its converter needs the contents of a tensor that is not
a constant. So are the nodes that depend on it. The graph is cut there, and the postponed nodes are
imported as the next part, once the runtime has run this one.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sartor.frontends.importer.compose.operands import NotConstantError
from sartor.frontends.importer.control_flow import TRIM, call_node, identity_node, numbered_names
from sartor.frontends.importer.nodes import Body, Inline, Node, Repeat, TensorList
from sartor.frontends.importer.parsed import Cut, Loop, Part
from sartor.frontends.importer.pending import Known, PendingNodes
from sartor.frontends.importer.support_check import Refusal, SupportCheck, needed_nodes, unsupported
from sartor.ir import Array, Graph, Shape, TensorType, Value
from sartor.ir.types import require_possible
from sartor.ops.core.randomness import KEY
from sartor.support import limits
from sartor.support.errors import UNFORESEEN, LimitError, ModelError, SartorError, UnsupportedError

# In a generated tensor name, this separates the part that users see from a unique suffix.
_SUFFIX_MARK = "\0"


class GraphImporter:
    """Builds one `Part` of a model.

    A node that fails leaves its outputs without values, and the import goes on with the others.
    That way one error can list everything that is unsupported.
    """

    def __init__(
        self, support: SupportCheck, work: PendingNodes, refusals: Sequence[Refusal] = ()
    ) -> None:
        self._support, self._work = support, work
        self._weights, self._serial = dict(work.weights), work.serial
        self._refusals = list(refusals)
        self._failure: ModelError | None = None
        self._values: dict[str, Value] = {}
        self._inputs: dict[str, Value] = {}  # by the names under which the run keeps them
        for name, each in work.known.items():
            self._values[name] = self._received(each, _display_name(name))
        self._keys: list[Value] = []
        self._needed, self._produced = set(work.wanted), set[str]()
        # Tensors that depend on weights alone are imported again in each part, so that the passes
        # can still see the layers that computed them.
        self._from_weights: set[str] = set()
        self._postponed: list[Node] = []
        self._asked: dict[Value, None] = {}
        self._only_sizes = True
        self._node_count = limits.Tally("layers", "the model has {} operators")
        self._loops: list[tuple[Node, Repeat]] = []

    def _received(self, known: Known, name: str) -> Value:
        """Makes the value for a tensor that comes from the caller or from an earlier part."""
        if known.items is not None:
            return TensorList([self._received(each, name) for each in known.items])
        value = known.value(name)
        return value if known.constant else self._inputs.setdefault(known.kept_as, value)

    def part(self, unchecked: Body | None = None) -> Part:
        """Imports the nodes, and returns the part.

        For a model's first part, `unchecked` is the body that the nodes come from, and their
        support is checked on the way. The nodes of later parts have passed that check already.
        """
        with limits.counting("layers", "the model comes to {} layers"):
            self._import_nodes(self._work.nodes, self._work.wanted, unchecked)
        if not self._refusals:
            for name in self._work.wanted:
                if self._has_value(name) and isinstance(self._values[name], TensorList):
                    self._refusals.append(("an output that is a sequence", _display_name(name)))
        try:
            if self._refusals:
                raise unsupported(self._refusals)
            if self._failure is not None:
                raise self._failure
        finally:
            self._failure = None  # its traceback would hold every caller's frame in a cycle
        if not all(name in self._values for name in self._work.wanted):
            return self._before_cut()
        return self._finished({name: self._values[name] for name in self._work.wanted})

    def _import_nodes(
        self, nodes: Sequence[Node], wanted: Sequence[str], unchecked: Body | None
    ) -> None:
        nodes = needed_nodes(nodes, wanted)
        self._node_count.add(len(nodes))
        self._needed.update(name for node in nodes for name in node.inputs if name)
        self._produced.update(name for node in nodes for name in node.outputs)
        for node in nodes:
            if unchecked and (refusals := self._support.refusals(node, unchecked)):
                self._refusals += refusals
            elif all(self._has_value(name) for name in node.inputs if name):
                self._convert(node)
            else:
                self._postponed.append(node)

    def _has_value(self, name: str) -> bool:
        """Whether the tensor has a value yet. A weight gets its value here, on first use."""
        if name not in self._values and name not in self._produced:
            if name in self._weights:
                self._values[name] = self._weights[name].value(_display_name(name))
                self._from_weights.add(name)
            else:
                missing = ModelError(f"tensor {_display_name(name)!r} has no source")
                self._failure = self._failure or missing
        return name in self._values

    def _convert(self, node: Node) -> None:
        """Calls the node's converter, and records its results, its failure or its postponement."""
        inputs = [self._values[name] if name else None for name in node.inputs]
        converter = self._support.converter(node)
        assert converter is not None
        try:
            results = converter.convert(node, inputs, self._new_key)
            if isinstance(results, Inline | Repeat):
                results.check(len(node.outputs))
            else:
                for result in results:
                    require_possible(result.type, "the result")
        except UnsupportedError as error:
            if isinstance(error, NotConstantError) and (
                asked := _required_inputs(error.value, inputs)
            ):
                self._asked |= asked
                self._only_sizes &= node.operator == TRIM
                self._postponed.append(node)
            else:
                self._refusals.append((f"{node.operator.strip()}: {error}", node.name))
            return
        except LimitError as error:
            raise LimitError(f"{node}: {error}") from None
        except SartorError as error:
            self._failure = self._failure or ModelError(f"{node}: {error}")
            return
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            if self._failure is None:
                self._failure = ModelError(f"{node}: {UNFORESEEN}: {error!r}")
                self._failure.__cause__ = error
            return
        if isinstance(results, Repeat):
            name_layers(results.operands, node.name)
            self._loops.append((node, results))
        elif isinstance(results, Inline):
            name_layers(results.inputs, node.name)
            self._inline(node, results)
        else:
            name_layers(_flattened([x for x in results if x not in inputs]), node.name)
            self._bind(node, inputs, results)

    def _bind(self, node: Node, inputs: Sequence[Value | None], results: Sequence[Value]) -> None:
        """Makes a converter's results the values of the node's output tensors."""
        for number, name in enumerate(node.outputs):
            if number >= len(results):
                if name in self._needed:
                    self._refusals.append((f"{node.operator} with {number + 1} outputs", node.name))
            elif name:
                if results[number] not in inputs:
                    results[number].name = _display_name(name)
                self._values[name] = results[number]
        is_constant = all(each.constant is not None for each in results)
        if is_constant and all(name in self._from_weights for name in node.inputs if name):
            self._from_weights.update(node.outputs)
            self._postponed.append(node)

    def _new_key(self) -> Value:
        self._keys.append(Value(KEY, "random key"))
        return self._keys[-1]

    def _new_suffix(self) -> str:
        self._serial += 1
        return f"{_SUFFIX_MARK}{self._serial}"

    def _inline(self, node: Node, inline: Inline) -> None:
        """Imports a subgraph in place of `node`, with a unique suffix on its tensors' names."""
        subgraph, suffix = inline.subgraph, self._new_suffix()
        outer = {self._values[name]: name for name in node.inputs if name}
        renamed = {"": ""}
        for name, value in zip(subgraph.inputs, inline.inputs, strict=True):
            renamed[name] = outer.get(value, name + suffix)
            self._values[renamed[name]] = value

        def rename(given: Sequence[str]) -> list[str]:
            return [renamed.get(name, name + suffix) for name in given]

        self._weights |= {name + suffix: each for name, each in subgraph.body.weights.items()}
        ends = zip(rename(subgraph.outputs), node.outputs, strict=False)
        nodes = [
            replace(each, inputs=rename(each.inputs), outputs=rename(each.outputs))
            for each in subgraph.body.nodes
        ] + [identity_node(source, name) for source, name in ends if name]
        nodes = [each if each.name else replace(each, name=node.name) for each in nodes]
        self._import_nodes(nodes, [name for name in node.outputs if name in self._needed], None)

    def _finished(self, outputs: Mapping[str, Value], cut: Cut | None = None) -> Part:
        graph = Graph([], outputs)
        given = set(outputs.values())
        takes = [n for n, each in self._inputs.items() if not cut or each.uses or each in given]
        graph.inputs = [*map(self._inputs.__getitem__, takes), *(k for k in self._keys if k.uses)]
        return Part(graph, takes, cut)

    def _before_cut(self) -> Part:
        """Ends the part at a cut. Its graph returns all that the postponed nodes will need."""
        kept = {value: name for name, value in self._inputs.items()}
        if at_hand := {kept[each]: each.type for each in self._asked if each in kept}:
            # Nothing has to run to learn these, and a cut would only stand in the way of fusion.
            resume = functools.partial(_resume, self._support, self._work, list(at_hand), {})
            return Part(Graph([], {}), [], Cut(resume, at_hand, only_sizes=self._only_sizes))
        outputs: dict[str, Value] = {}
        items = limits.Tally("layers", "the model's sequences hold {} tensors")

        def keep(value: Value) -> str:
            if value not in kept:
                kept[value] = value.name + self._new_suffix()
                outputs[kept[value]] = value
            return kept[value]

        def describe(value: Value) -> Known:
            if isinstance(value, TensorList):
                items.add(len(value.items))
                return Known(value.type, items=[describe(each) for each in value.items])
            if value.constant is None:
                return Known(value.type, keep(value))
            return Known(value.type, "", value.constant, value.probe)

        asked = {keep(each): each.type for each in self._asked}
        loops = []
        before: dict[str, TensorType | None] = {}
        for node, repeat in self._loops:
            given = [name or self._new_suffix() for name in node.outputs]
            given += [self._new_suffix() for _ in repeat.body.outputs[1 + len(given) :]]
            count, condition = (keep(x) if x else None for x in (repeat.count, repeat.condition))
            shared = [describe(each) for each in repeat.shared]
            work, takes = _loop_body(node, repeat, shared)
            types = [each.type for each in repeat.carried]
            begin = functools.partial(_begin_body, self._support, work, takes[2:], types)
            sources = [name for each in shared for name in each.kept_names()]
            carried = [keep(each) for each in repeat.carried]
            rows = [repeat.body.declared.get(n) for n in repeat.body.outputs[1 + len(carried) :]]
            loops.append(
                Loop(node.name, count, condition, carried, sources, given, takes, begin, rows)
            )
            before |= dict.fromkeys(given) | dict(zip(given, types, strict=False))

        nodes = needed_nodes(self._postponed, self._work.wanted)
        read = dict.fromkeys([*self._work.wanted, *(n for node in nodes for n in node.inputs)])
        known = {
            name: describe(self._values[name])
            for name in read
            if name in self._values and name not in self._from_weights
        }
        rest = replace(
            self._work, nodes=nodes, weights=self._weights, known=known, serial=self._serial
        )
        resume = functools.partial(_resume, self._support, rest, list(asked), before)
        entering = [[each.type for each in repeat.carried] for _, repeat in self._loops]
        cut = Cut(resume, asked, loops, entering, self._only_sizes and not loops)
        return self._finished(outputs, cut)


def _resume(
    support: SupportCheck,
    work: PendingNodes,
    asked: Sequence[str],
    before: Mapping[str, TensorType | None],
    answers: Sequence[Array],
    types: Sequence[TensorType],
) -> Part:
    """Imports the part after a cut, now that the runtime has the tensors that were asked for.

    `before` names the loops' outputs. For a carried tensor it holds the type on entering the loop,
    and for a scan output None.
    """
    shapes = [
        (-1, *type.shape[1:]) if old is None else old.shape
        for old, type in zip(before.values(), types, strict=True)
    ]
    work = work.answered(dict(zip(asked, answers, strict=True)))
    return GraphImporter(support, work.given(dict(zip(before, types, strict=True)), shapes)).part()


def _loop_body(
    node: Node, repeat: Repeat, shared: Sequence[Known]
) -> tuple[PendingNodes, list[str]]:
    """Returns a loop's body, ready for import, and the names of the tensors that it takes.

    The carried tensors may change shape between iterations, so `_begin_body` adds them later.
    """
    inputs = numbered_names("input", len(repeat.body.inputs))
    outputs = numbered_names("output", len(repeat.body.outputs))
    known = {
        inputs[0]: Known(TensorType((), np.dtype(np.int64)), inputs[0]),
        inputs[1]: Known(TensorType((), np.dtype(bool)), inputs[1]),
    }
    for name, each in zip(inputs[2 + len(repeat.carried) :], shared, strict=True):
        known[name] = each.renamed(name)
    only = replace(call_node(repeat.body, inputs, outputs), name=node.name)
    takes = [n for name in inputs for n in (known[name].kept_names() if name in known else [name])]
    return PendingNodes([only], {}, known, outputs), takes


def _begin_body(
    support: SupportCheck,
    work: PendingNodes,
    carried: Sequence[str],
    entering: Sequence[TensorType],
    shapes: Sequence[Shape],
) -> Part:
    types = {n: t.with_shape(s) for n, t, s in zip(carried, entering, shapes, strict=False)}
    return GraphImporter(support, work.given(types, [each.shape for each in entering])).part()


def _flattened(values: Sequence[Value]) -> list[Value]:
    """Replaces each sequence among the values with its items."""
    return [x for each in values for x in (each.items if isinstance(each, TensorList) else [each])]


def _display_name(name: str) -> str:
    return name.partition(_SUFFIX_MARK)[0]


def _required_inputs(value: Value, inputs: Collection[Value | None]) -> dict[Value, None]:
    """Returns those of a node's inputs that must be constants for `value` to be a constant."""
    found: dict[Value, None] = {}
    pending, seen = [value], set()
    while pending:
        if (each := pending.pop()).constant is None and each not in seen:
            seen.add(each)
            if each in inputs:
                found[each] = None
            elif each.producer is not None:
                pending += each.producer.inputs
    return found


def name_layers(results: Sequence[Value], name: str) -> None:
    """Gives `name` to the layers behind `results` that have none yet, and to their outputs."""
    pending = list(results)
    while pending:
        layer = pending.pop().producer
        if layer is not None and not layer.name:
            layer.name = name
            for output in layer.outputs:
                output.name = name
            pending += layer.inputs
