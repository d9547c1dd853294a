"""The table in which the converters of TFLite's operators are registered, by the schema's names.

A node's attributes are the fields of its options table, with enumerations as their names. An
operator without a table has no attributes, so each keyword's default must be what LiteRT then
assumes.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sartor.frontends.importer.converters import Converter, ConverterRegistry, Function, Results
from sartor.frontends.importer.nodes import Choose, Inline, Node, Repeat
from sartor.ir import Value
from sartor.ops.base import require
from sartor.support.errors import quoted

# LiteRT's kernels for these set their outputs' types themselves, whatever the file declares.
_CHOOSE_OUTPUT_TYPES = {
    *("ADD", "ADD_N", "BITWISE_XOR", "BUCKETIZE", "CEIL", "DEQUANTIZE", "DIV", "EQUAL", "EXP"),
    *("DYNAMIC_UPDATE_SLICE", "EXPAND_DIMS", "FAKE_QUANT", "FILL", "FLOOR", "FLOOR_DIV"),
    *("FLOOR_MOD", "GATHER", "GATHER_ND", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    *("LOGICAL_AND", "LOGICAL_OR", "MATRIX_DIAG", "MATRIX_SET_DIAG", "MAXIMUM", "MINIMUM", "NEG"),
    *("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "NOT_EQUAL", "ONE_HOT", "POW", "PRELU"),
    *("RANGE", "RANK", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RIGHT_SHIFT", "ROUND"),
    *("SCATTER_ND", "SELECT", "SELECT_V2", "SHAPE", "SPARSE_TO_DENSE", "SPLIT", "SPLIT_V"),
    *("SQUARED_DIFFERENCE", "STABLEHLO_SHIFT_LEFT", "SUB", "ZEROS_LIKE"),
    "custom operator 'TFLite_Detection_PostProcess'",
}


class _TypeCheckingConverter(Converter):
    """Refuses a node whose results would not have the element types that the file declares."""

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        results = super().convert(node, inputs, new_key)
        chooses_types = node.operator.removeprefix(QUANTIZED) in _CHOOSE_OUTPUT_TYPES
        if not chooses_types and not isinstance(results, Inline | Choose | Repeat):
            for result, declared, name in zip(results, node.declared, node.outputs, strict=False):
                require(
                    result.type.dtype == declared.dtype,
                    f"it gives {result.type.dtype}, but tensor {quoted(name)} is {declared.dtype}",
                )
        return results


operator = ConverterRegistry(_TypeCheckingConverter)

# `variants.py` puts one of these before the name of an operator that has such tensors, so that the
# plain converter never gets them.
QUANTIZED = "quantized "
COMPLEX = "complex "
BLOCKWISE = "blockwise "  # for weights with a scale for each block

# The operators whose quantized variants compute with scales, and do not just move values.
READS_SCALES: set[str] = set()


def register_variant(prefix: str, name: str, adapt: Callable[..., Any]) -> None:
    """Registers a variant that wraps the operator's plain converter, and takes the same options.

    `adapt` is called with the plain converter, and then with the inputs, `node` and the attributes.
    The plain converter must be registered already.
    """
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
