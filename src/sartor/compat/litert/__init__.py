"""LiteRT's interpreter on Sartor: `from sartor.compat.litert import Interpreter`."""

from sartor.compat.litert.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)

__version__ = "2.4.1"  # the release of ai_edge_litert whose interface this follows

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]
