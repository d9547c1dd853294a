"""Writes small ONNX files."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.frontends.harness import Weight, run_onnxruntime


def onnx_model(nodes, inputs, outputs=("y",), weights=None, opset=21, ml_opset=3):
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
    others = {"com.microsoft": 1, "ai.onnx.ml": ml_opset}
    versions = {"": opset} | {n.domain: others[n.domain] for n in nodes if n.domain in others}
    imports = [helper.make_opsetid(*each) for each in versions.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


class Case:
    """One node. An operand of None is left out."""

    ml_opset = 3

    def __init__(self, name, *operands, opset=21, outputs=1, peer=run_onnxruntime, **attributes):
        self.name, self.operands, self.attributes = name, operands, attributes
        self.opset, self.outputs, self.peer = opset, outputs, peer

    def __str__(self):
        shown = {k: v for k, v in self.attributes.items() if not isinstance(v, TensorProto)}
        return f"{self.name}-{self.opset}({','.join(f'{k}={v}' for k, v in shown.items())})"

    def write(self):
        named = {f"x{number}": each for number, each in enumerate(self.operands)}
        inputs = {name: each for name, each in named.items() if isinstance(each, np.ndarray)}
        held = {name: each.array for name, each in named.items() if isinstance(each, Weight)}
        names = ["" if each is None else name for name, each in named.items()]
        outputs = [f"y{number}" for number in range(self.outputs)]
        domain, _, kind = self.name.rpartition(".")
        node = helper.make_node(kind, names, outputs, domain=domain, **self.attributes)
        model = onnx_model([node], inputs, outputs, held, self.opset, self.ml_opset)
        return model.SerializeToString(), list(inputs.values())
