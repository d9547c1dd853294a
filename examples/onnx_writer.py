"""Fetches a transformer's published files, and helps to write it as ONNX without PyTorch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that some weights are published in
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

FOLDER = Path(__file__).resolve().parent.parent / "build"

Tensors = Mapping[str, tuple[type, Sequence[int | str]]]  # the type and shape of each, by name


def published_json(repository: str, name: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def published_weights(repository: str) -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(repository, "model.safetensors"))


def published_tokenizer(repository: str) -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()


def save(model: onnx.ModelProto, path: Path) -> None:
    """The file appears only once it is whole, since a later start takes any that it finds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_bytes(model.SerializeToString())
    partial.replace(path)


class Writer:
    """Collects the nodes and constants of one graph. Its methods return the names of tensors."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def weight(self, name: str) -> np.ndarray:
        return self._weights[name].astype(np.float32)

    def constant(self, array: np.ndarray | np.generic) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, op: str, *inputs: Any, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Appends a node, and returns its first output. An input is a name or a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        domain, _, op = op.rpartition(".")
        outputs = outputs or [f"{op}_{len(self._nodes)}"]
        node = helper.make_node(op, names, outputs, outputs[0], domain=domain, **attributes)
        self._nodes.append(node)
        return outputs[0]

    def model(self, name: str, inputs: Tensors, outputs: Tensors) -> onnx.ModelProto:
        def declared(tensors: Tensors) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
                )
                for name, (dtype, shape) in tensors.items()
            ]

        ends = declared(inputs), declared(outputs)
        graph = helper.make_graph(self._nodes, name, *ends, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def cache_names(layer: int) -> dict[str, str]:
    """Returns the outputs of one layer's key/value cache, each with the input that it feeds."""
    return {f"present.{layer}.{x}": f"past_key_values.{layer}.{x}" for x in ("key", "value")}


def caches(layers: int, heads: int, width: int) -> tuple[Tensors, Tensors]:
    """Declares a decoder's caches, as inputs and as outputs."""
    pairs = [pair for layer in range(layers) for pair in cache_names(layer).items()]
    return (
        {past: (np.float32, [1, heads, "past", width]) for _, past in pairs},
        {present: (np.float32, [1, heads, "total", width]) for present, _ in pairs},
    )


def carry(inputs: Sequence[Any]) -> dict[str, str]:
    """Returns the `carry` of a stream, for a decoder with these inputs."""
    pasts = (each.name for each in inputs if each.name.startswith("past_key_values."))
    return {name.replace("past_key_values", "present"): name for name in pasts}
