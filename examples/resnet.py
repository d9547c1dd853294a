"""Writes one of timm's published ResNets as an ONNX file, without PyTorch.

The names and shapes of the weights give the whole structure, so ResNet-18 and ResNet-50 need no
description of their own.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

FOLDER = Path(__file__).resolve().parent.parent / "build"


def write_published(repository: str) -> Path:
    """For "timm/resnet18.a1_in1k", downloads the weights and writes build/resnet18.onnx."""
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    architecture = repository.partition("/")[2].partition(".")[0]
    path = FOLDER / f"{architecture}.onnx"
    FOLDER.mkdir(exist_ok=True)
    onnx.save(ResNetWriter(weights).model(), path)
    return path


class ResNetWriter:
    """Each method appends nodes, and returns the name of the tensor that they compute."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def model(self) -> onnx.ModelProto:
        """From "image", normalised RGB of shape [batch, 3, 224, 224], to "logits"."""
        x = self.node("Relu", "act1", self.normalised_convolution("image", "conv1", "bn1", 2))
        x = self.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index, block in enumerate(self.numbered(f"layer{stage}.{{}}", ".conv1", 0)):
                x = self.block(x, block, stride=2 if stage > 1 and index == 0 else 1)
        x = self.node("Flatten", "features", self.node("GlobalAveragePool", "pool", x))
        self.node("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

        used = {name for node in self.nodes for name in node.input}
        classes = len(self.weights["fc.bias"])
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["N", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", classes])],
            [numpy_helper.from_array(v, name) for name, v in self.weights.items() if name in used],
        )
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

    def block(self, x: str, name: str, stride: int) -> str:
        """Two or three convolutions and a shortcut. The first 3x3 convolution has the stride."""
        convolutions = self.numbered(f"{name}.conv{{}}", "", 1)
        strided = next(each for each in convolutions if self.kernel_size(each) == 3)
        branch = x
        for convolution in convolutions:
            if branch != x:
                branch = self.node("Relu", f"{branch}.act", branch)
            norm = convolution.replace(".conv", ".bn")
            step = stride if convolution == strided else 1
            branch = self.normalised_convolution(branch, convolution, norm, step)
        projection = f"{name}.downsample"
        if f"{projection}.0.weight" in self.weights:
            x = self.normalised_convolution(x, f"{projection}.0", f"{projection}.1", stride)
        return self.node("Relu", name, self.node("Add", f"{name}.sum", branch, x))

    def normalised_convolution(self, x: str, convolution: str, norm: str, stride: int) -> str:
        size = self.kernel_size(convolution)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.node("Conv", convolution, x, f"{convolution}.weight", **window)
        parts = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", norm, x, *parts, epsilon=1e-5)

    def node(self, op: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def numbered(self, pattern: str, member: str, first: int) -> list[str]:
        """The modules named by `pattern`, counting up for as long as their `member` has weights."""
        names = map(pattern.format, itertools.count(first))
        return list(itertools.takewhile(lambda n: f"{n}{member}.weight" in self.weights, names))

    def kernel_size(self, convolution: str) -> int:
        return self.weights[f"{convolution}.weight"].shape[-1]
