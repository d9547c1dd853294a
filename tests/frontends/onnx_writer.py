"""Writes small ONNX files."""

import numpy as np
from onnx import helper, numpy_helper


def onnx_model(nodes, inputs, outputs=("y",), weights=None, opset=21):
    """`inputs` gives each name an array, or the shape of a float32 tensor."""

    def described(name, given):
        array = isinstance(given, np.ndarray)
        dtype, shape = (given.dtype, given.shape) if array else (np.dtype(np.float32), given)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "graph",
        [described(name, given) for name, given in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
