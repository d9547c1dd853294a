"""TFLite's operators, by the names in its schema.

Their attributes are the fields of their options tables, with enumerations as names. An operator
without a table gets none, so a keyword's default is what LiteRT assumes then.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from sartor.frontends.converters import Converters, Function
from sartor.frontends.nodes import Node

operator = Converters()

# Starts the name of a node that has quantized tensors, so that no plain function ever gets them.
QUANTIZED = "quantized "
# Likewise for complex tensors.
COMPLEX = "complex "
BLOCKWISE = "blockwise "  # and for weights with a scale for each block of a row


def register_form(prefix: str, name: str, adapt: Callable[..., Any]) -> None:
    """A form with the plain one's options. `adapt` gets the plain function first, and `node`."""
    plain = operator.find(Node(name, "", (), (), {}))
    assert plain is not None
    signature = inspect.signature(plain.function, eval_str=True)
    parameters = dict(signature.parameters)
    function: Function = plain.function

    def convert(*inputs: Any, node: Node, **attributes: Any) -> Any:
        bound = partial(function, node=node) if "node" in signature.parameters else function
        return adapt(bound, *inputs, node=node, **attributes)

    parameters["node"] = inspect.Parameter("node", inspect.Parameter.KEYWORD_ONLY)
    vars(convert)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    operator(prefix + name, ignores=plain.ignores)(convert)
