"""Single layers that run on their own, and the classes from which a back end is made.

The names here are public. Give a descriptor's fields by keyword, since it may gain more.
"""

from sartor.backends.handles import Context, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Options
from sartor.ir import Layer
from sartor.ops import (
    BatchNorm,
    Binary,
    BinaryFunction,
    Clamp,
    Concat,
    Conv,
    LeakyRelu,
    MatMul,
    Pool,
    Pooling,
    PRelu,
    Region,
    Reshape,
    Sliding,
    Softmax,
    Split,
    Transpose,
    Unary,
    UnaryFunction,
)
from sartor.runtime.execution.working_memory import WorkingMemory
from sartor.runtime.standalone.manager import CompileContext, MemoryManager
from sartor.runtime.standalone.workload import Workload

__all__ = [
    "Backend",
    "BackendWorkload",
    "BatchNorm",
    "Binary",
    "BinaryFunction",
    "Clamp",
    "CompileContext",
    "Concat",
    "Context",
    "Conv",
    "Layer",
    "LeakyRelu",
    "MatMul",
    "MemoryManager",
    "Options",
    "PRelu",
    "Pool",
    "Pooling",
    "Region",
    "Reshape",
    "Sliding",
    "Softmax",
    "Split",
    "TensorHandle",
    "Transpose",
    "Unary",
    "UnaryFunction",
    "WorkingMemory",
    "Workload",
]
