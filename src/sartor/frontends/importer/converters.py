"""The table from a format's operators to the functions that build them from graph operators.

A function's signature says all that it supports, so a node can be refused without any shapes:

    @operator("Gelu", since=20)
    def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value: ...

Positional parameters are the node's inputs; one that may be None can be left out. Only one that
names `TensorList` among its types is given a sequence of tensors.
Keyword-only parameters are its attributes. An attribute that the function does not name, or a value
outside a `Literal`, is unsupported. A keyword named `node` gets the `Node` itself. One named
`random_key` gets the key for a random operator. The function returns one value or a list, and need
not name its layers. It may also return an `Inline` or a `Repeat`.

It may read any input through `compose.operands`, as if that were a constant. If it is not, the
function is called again when the contents are known.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sartor.frontends.importer.nodes import Inline, Node, Repeat, TensorList, Unreadable
from sartor.ir import Value
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

Results = Sequence[Value] | Inline | Repeat
Function = Callable[..., Any]  # it gives one value, or `Results`
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Converter:
    function: Function
    since: int
    ignores: Collection[str]

    @functools.cached_property
    def _parameters(self) -> Sequence[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())

    @functools.cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}

    def objections(self, node: Node) -> Iterator[str]:
        """The node's unsupported attributes, in words that follow "with"."""
        for name, value in node.attributes.items():
            if name in self.ignores:
                continue
            if name not in self._keywords or name in ("node", "random_key"):
                yield f"attribute {name!r}"
            elif isinstance(value, Unreadable):
                yield value.what
            elif _is_beyond(value, self._keywords[name].annotation):
                yield f"{name}={value!r}"

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        """For a node without objections."""
        keywords: dict[str, Any] = {}
        for name, parameter in self._keywords.items():
            if name == "node":
                keywords[name] = node
            elif name == "random_key":
                keywords[name] = new_key()
            elif name in node.attributes:
                keywords[name] = node.attributes[name]
                fits = _is_of_kind(keywords[name], parameter.annotation)
                require(fits, f"attribute {name!r} has the wrong type")
            else:
                require(parameter.default is not parameter.empty, f"attribute {name!r} is missing")
        results: Value | Results = self.function(*self._checked(list(inputs)), **keywords)
        return [results] if isinstance(results, Value) else results

    def _checked(self, inputs: list[Value | None]) -> list[Value | None]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        named = [each for each in self._parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        for parameter, value in zip(named, inputs + [None] * len(named), strict=False):
            optional = types.NoneType in typing.get_args(parameter.annotation)
            require(value is not None or optional, f"input {parameter.name!r} is missing")
            _check_sequence(value, parameter)
        if further := inputs[len(named) :]:
            open_ended = [each for each in self._parameters if each.kind is each.VAR_POSITIONAL]
            require(open_ended, f"it takes at most {len(named)} input(s), not {len(inputs)}")
            optional = types.NoneType in typing.get_args(open_ended[0].annotation)
            require(optional or None not in further, "an input is missing")
            for value in further:
                _check_sequence(value, open_ended[0])
        return inputs


def _check_sequence(value: Value | None, parameter: inspect.Parameter) -> None:
    """A sequence of tensors goes only where one may, and a tensor not where one must."""
    kind = parameter.annotation
    if not isinstance(value, TensorList):
        require(kind is not TensorList, f"input {parameter.name!r} must be a sequence")
    elif TensorList not in (kind, *typing.get_args(kind)):
        raise UnsupportedError("it takes no sequence of tensors there")


def _is_beyond(value: object, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return all(_is_beyond(value, each) for each in arguments if each is not types.NoneType)
    if origin is tuple and isinstance(value, tuple):
        is_plain = arguments[0] in (int, float, str)  # a forest's lists have millions of these
        return not is_plain and any(_is_beyond(each, arguments[0]) for each in set(value))
    return origin is Literal and value not in arguments


def _is_of_kind(value: object, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return any(type(value) is type(each) for each in arguments)
    if origin in (typing.Union, types.UnionType):
        return any(_is_of_kind(value, each) for each in arguments)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        one_of_each_type = dict(zip(map(type, value), value, strict=True)).values()
        return all(_is_of_kind(each, arguments[0]) for each in one_of_each_type)
    return kind is Any or isinstance(value, kind)


class ConverterRegistry:
    """All the operators of one format."""

    def __init__(self, kind: type[Converter] = Converter) -> None:
        self._kind = kind
        self._by_operator: dict[str, list[Converter]] = {}

    def __call__(
        self, name: str, since: int = 0, ignores: Collection[str] = ()
    ) -> Callable[[F], F]:
        """Registers a function, from version `since` of the operator set until the next one's.

        `ignores` are attributes that have no bearing on the result.
        """

        def register(function: F) -> F:
            versions = self._by_operator.setdefault(name, [])
            versions.append(self._kind(function, since, ignores))
            versions.sort(key=lambda each: -each.since)
            return function

        return register

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_operator)

    def find(self, node: Node) -> Converter | None:
        versions = self._by_operator.get(node.operator, ())
        return next((each for each in versions if each.since <= node.version), None)
