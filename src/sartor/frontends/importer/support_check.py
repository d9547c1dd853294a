"""Checks on a file's nodes that need no shapes: their order, their number and their support.

Most of what Sartor lacks shows in a node's operator and attributes. Checking those apart from the
import lets one error list all that a model needs, even behind the first unsupported node.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from sartor.frontends.importer.control_flow import internal_operators
from sartor.frontends.importer.converters import Converter, ConverterRegistry
from sartor.frontends.importer.nodes import Body, Node, Subgraph
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import UnsupportedError, quoted

Refusal = tuple[str, str]  # what is unsupported, and the name of the node or tensor that needs it


def needed_nodes(nodes: Sequence[Node], wanted: Sequence[str]) -> list[Node]:
    """Returns the nodes that the tensors in `wanted` depend on, in topological order.

    The file's own order is kept wherever it is valid.
    """
    producers = {name: number for number, node in enumerate(nodes) for name in node.outputs if name}

    def sources(names: Sequence[str]) -> list[int]:
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}
    pending = sources(wanted)
    while pending:
        if (number := pending.pop()) not in needs:
            needs[number] = sources(nodes[number].inputs)
            pending += needs[number]

    order: dict[int, None] = {}
    entered = set()
    pending = sorted(needs, reverse=True)
    while pending:
        number = pending[-1]
        if waiting := [each for each in needs[number] if each not in order]:
            require(number not in entered, f"{nodes[number]} depends on itself")
            entered.add(number)
            pending += waiting
        else:
            order[pending.pop()] = None
    return [nodes[number] for number in order]


def require_single_sources(inputs: Sequence[str], nodes: Sequence[Node]) -> None:
    """Raises ModelError if a tensor is defined twice, as a graph input or a node's output."""
    seen: set[str] = set()
    for name in (*inputs, *(name for node in nodes for name in node.outputs if name)):
        require(name not in seen, f"tensor {name!r} has more than one source")
        seen.add(name)


def check_extent(body: Body) -> None:
    """Checks the depth of subgraphs and the number of nodes against the limits.

    A subgraph's nodes count once for each node that refers to it.
    """
    done: dict[Subgraph, tuple[int, int]] = {}

    def measure(body: Body, depth: int) -> tuple[int, int]:
        """Returns how many levels of subgraphs lie below `body`, and its nodes with theirs."""
        check_nesting(depth)
        levels, count = 0, len(body.nodes)
        for each in (each for node in body.nodes for each in node.attributes.values()):
            if isinstance(each, Subgraph):
                if each not in done:
                    done[each] = measure(each.body, depth + 1)
                levels, count = max(levels, 1 + done[each][0]), count + done[each][1]
        check_nesting(depth + levels)
        limits.check("layers", count, "the model has {} or more operators")
        return levels, count

    measure(body, 0)


def check_nesting(depth: int) -> None:
    limits.check("nesting", depth, "the model nests {} or more levels deep")


class SupportCheck:
    """Finds each node's converter, and the reasons why a node is unsupported.

    It remembers the result for each subgraph, since many nodes may refer to the same one.
    """

    def __init__(self, converters: ConverterRegistry) -> None:
        self._converters = converters
        self._subgraph_refusals: dict[Subgraph, list[Refusal]] = {}

    def converter(self, node: Node) -> Converter | None:
        return self._converters.find(node) or internal_operators.find(node)

    def refusals(self, node: Node, body: Body) -> list[Refusal]:
        """Lists what is unsupported in a node and its subgraphs, even if no run would reach it."""
        if (converter := self.converter(node)) is None:
            return [(node.operator, node.name)]
        found = []
        if objections := dict.fromkeys(_objections(node, converter, body)):
            found.append((f"{node.operator} with {' and '.join(objections)}", node.name))
        for each in node.attributes.values():
            if isinstance(each, Subgraph):
                found += self._refusals_in(each)
        return found

    def _refusals_in(self, subgraph: Subgraph) -> list[Refusal]:
        if subgraph not in self._subgraph_refusals:
            body = subgraph.body
            require_single_sources(subgraph.inputs, body.nodes)
            nodes = needed_nodes(body.nodes, subgraph.outputs)
            found = [refusal for node in nodes for refusal in self.refusals(node, body)]
            self._subgraph_refusals[subgraph] = found + unreadable_outputs(body, subgraph.outputs)
        return self._subgraph_refusals[subgraph]


def _objections(node: Node, converter: Converter, body: Body) -> Iterator[str]:
    yield from converter.objections(node)
    for name in (*node.inputs, *node.outputs):
        if name in body.unreadable:
            yield body.unreadable[name].what


def unreadable_outputs(body: Body, wanted: Sequence[str]) -> list[Refusal]:
    """Refuses each wanted tensor that Sartor cannot represent and that no node produces.

    If a node produces such a tensor, `SupportCheck` refuses the node instead.
    """
    given = {name for node in body.nodes for name in node.outputs} if body.unreadable else ()
    return [
        (f"an output with {body.unreadable[name].what}", name)
        for name in wanted
        if name in body.unreadable and name not in given
    ]


class RefusalError(UnsupportedError):
    """An UnsupportedError that also holds its list as data, for `sartor inspect`."""

    places: Mapping[str, Sequence[str]]  # for each thing that is unsupported, where it is needed


def unsupported(refusals: Sequence[Refusal]) -> UnsupportedError:
    """Makes the one error that lists all these refusals, with a line for each distinct cause."""
    places: Mapping[str, list[str]] = {what: [] for what, _ in refusals}
    for what, where in refusals:
        places[what].append(where)
    lines = ["the model needs what Sartor does not support:"]
    for what, (first, *others) in places.items():
        more = f" and {len(others)} more" if others else ""
        spelled = what if what.isprintable() else quoted(what)
        lines.append(f"  {spelled} (at {quoted(first)}{more})")
    error = RefusalError("\n".join(lines))
    error.places = places
    return error
