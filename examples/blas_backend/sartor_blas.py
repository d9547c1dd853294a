"""A back end that gives float32 convolutions and matrix products to NumPy's BLAS."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sartor.workloads import Backend, BackendWorkload, Conv, MatMul


class BlasBackend(Backend):
    name = "blas"
    description = "NumPy's BLAS"

    def objection(self, layer):
        if not isinstance(layer.op, Conv | MatMul):
            return "it runs only Conv and MatMul"
        if any(value.type.dtype != np.float32 for value in layer.inputs):
            return "it takes only float32"
        if [value.constant is None for value in layer.inputs] not in (
            [True, False],
            [True, False, False],
        ):
            return "the weights and the bias must be the only constants"
        if isinstance(layer.op, Conv):
            sliding = layer.op.sliding
            if layer.op.groups != 1 or sliding.dilations != (1, 1) or sliding.ceiling:
                return "it runs only plain 2-D convolutions"
        return None

    def workload(self, layer, inputs, outputs):
        return (Convolution if isinstance(layer.op, Conv) else Product)(layer, inputs, outputs)


class Product(BackendWorkload):
    def __init__(self, layer, inputs, outputs):
        super().__init__(layer, inputs, outputs)
        self.weights, *self.bias = (value.constant.array() for value in layer.inputs[1:])

    def run(self, context):
        self.multiply(context.array(self.inputs[0]), context.array(self.outputs[0]))

    def multiply(self, rows, out):
        np.matmul(rows, self.weights, out=out)
        for bias in self.bias:
            out += bias


class Convolution(Product):
    """Lays each window out as a row in scratch memory, which makes it one matrix product."""

    def __init__(self, layer, inputs, outputs):
        super().__init__(layer, inputs, outputs)
        *self.window, self.channels = self.weights.shape
        self.patches = (*outputs[0].shape[:3], *self.window)
        self.scratch_bytes = 4 * math.prod(self.patches)

    def configure(self):
        self.weights = np.ascontiguousarray(self.weights.reshape(-1, self.channels))

    def run(self, context):
        sliding = self.op.sliding
        padded = np.pad(context.array(self.inputs[0]), [(0, 0), *sliding.padding, (0, 0)])
        windows = sliding_window_view(padded, self.window, axis=(1, 2, 3))
        patches = np.ndarray(self.patches, np.float32, context.scratch(self.scratch_bytes))
        patches[...] = windows[:, :: sliding.strides[0], :: sliding.strides[1], 0]
        out = context.array(self.outputs[0]).reshape(-1, self.channels)
        self.multiply(patches.reshape(-1, len(self.weights)), out)
