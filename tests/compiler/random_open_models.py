"""Writes random ONNX models with open sizes, and with the shape arithmetic that exporters write."""

import random

import numpy as np
from onnx import TensorProto, helper

from tests.frontends.onnx.writer import onnx_model

CHANNELS = 3
END = 2**63 - 1


class Nodes:
    """Collects the nodes and weights of a model. An operand that is no name becomes a weight."""

    def __init__(self, seed=0):
        self.nodes, self.weights = [], {}
        self._noise = np.random.default_rng(seed)

    def __call__(self, kind, *operands, **attributes):
        names = [each if isinstance(each, str) else self._weight(each) for each in operands]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _weight(self, values):
        array, name = np.asarray(values), f"w{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def noise(self, *shape):
        return self._noise.uniform(-0.5, 0.5, shape).astype(np.float32)

    def size(self, x, axis):
        """One size of `x`, as a vector of one element."""
        return self("Gather", self("Shape", x), [axis])

    def join(self, *sizes):
        return self(
            "Concat", *([each] if isinstance(each, int) else each for each in sizes), axis=0
        )

    def count(self, stop, start=(0,)):
        return self("Range", self("Squeeze", start), self("Squeeze", stop), 1)

    def model(self, inputs, outputs):
        return onnx_model(self.nodes, inputs, outputs, self.weights).SerializeToString()


class RandomOpenModel(Nodes):
    """A chain of random steps on an image `x`. Some take a size from the vector `other`."""

    def __init__(self, seed, steps=3):
        super().__init__(seed)
        self.pick = random.Random(seed).choice
        kinds = sorted(name for name in dir(self) if name.startswith("step_"))
        x, self.outputs = "x", []
        for number in range(steps):  # successive seeds start with each kind in turn
            x = getattr(self, self.pick(kinds) if number else kinds[seed % len(kinds)])(x)
            self.outputs.append(x)
        self.outputs = self.outputs[self.pick([0, -1]) :: steps - 1]
        self.file = self.model({"x": ("n", CHANNELS, "h", "w"), "other": ("m",)}, self.outputs)

    def _bound(self):
        if self.pick([True, False, False]):
            return self(self.pick(["Sub", "Add"]), self.size("other", 0), [self.pick([0, 1, 2])])
        return [self.pick([0, 1, 2, 4, -1, -2, -5, END, END, -END])]

    def step_slice(self, x):
        axis, step = self.pick([0, 2, 3]), self.pick([1, 1, 2, -1, -3])
        return self("Slice", x, self._bound(), self._bound(), [axis], [step])

    def step_slice_of_fixed_length(self, x):
        start = self.size("other", 0)
        return self("Slice", x, start, self("Add", start, [self.pick([1, 2])]), [self.pick([2, 3])])

    def step_pad(self, x):
        mode = self.pick(["constant", "constant", "edge", "reflect", "wrap"])
        pads = self.join(*(self.pick([0, 1, 2, -1, self.size("other", 0)]) for _ in range(4)))
        return self("Pad", x, pads, "", [2, 3], mode=mode)

    def step_pad_of_either_sign(self, x):
        pads = self.join(self("Sub", self.size("other", 0), [2]), 1)
        return self("Pad", x, pads, 0.5, [self.pick([2, 3])])

    def _window(self):
        size, stride = self.pick([1, 2, 3]), self.pick([1, 2, 3])
        padding = self.pick([{"auto_pad": "SAME_UPPER"}, {"pads": [size // 2] * 4}])
        return {"kernel_shape": [size] * 2, "strides": [stride] * 2, **padding}

    def step_convolution(self, x):
        window, groups = self._window(), self.pick([1, CHANNELS])
        weights = self.noise(CHANNELS, CHANNELS // groups, *window["kernel_shape"])
        kind = self.pick(["Conv", "Conv", "ConvTranspose"])
        return self("Relu", self(kind, x, weights, self.noise(CHANNELS), group=groups, **window))

    def step_pool(self, x):
        kind = self.pick(["MaxPool", "AveragePool"])
        return self(kind, x, ceil_mode=self.pick([0, 1]), **self._window())

    def step_resize(self, x):
        form = {
            "mode": self.pick(["nearest", "linear"]),
            "nearest_mode": self.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
            "coordinate_transformation_mode": self.pick(
                ["asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel"]
            ),
        }
        if self.pick([True, False]):
            scales = [self.pick([0.5, 0.7, 1.0, 1.5, 2.0]) for _ in range(2)]
            return self("Resize", x, "", scales, axes=[2, 3], **form)
        sizes = self.join(self.size("other", 0), self.pick([5, self.size(x, 2)]))
        return self("Resize", x, "", "", sizes, axes=[2, 3], **form)

    def step_concat(self, x):
        axis = self.pick([0, 2, 3])
        rest = self("Slice", self("Tanh", x), [self.pick([0, 1, 3])], [END], [axis])
        return self("Concat", *self.pick([(x, rest), (rest, x)]), axis=axis)

    def step_transpose(self, x):
        return self("Transpose", x, perm=self.pick([(0, 1, 3, 2), (2, 1, 0, 3), (3, 1, 2, 0)]))

    def step_reshape(self, x):
        height, width = self.size(x, 2), self.size(x, 3)
        flat = self("Reshape", x, self.join(0, 0, self.pick([-1, self("Mul", height, width)])))
        mixed = self("MatMul", self("Transpose", flat, perm=(0, 2, 1)), self.noise(3, CHANNELS))
        back = self("Transpose", mixed, perm=(0, 2, 1))
        return self("Reshape", back, self.join(0, CHANNELS, width, height), allowzero=0)

    def step_attention(self, x):
        scores = self("MatMul", x, self("Transpose", x, perm=(0, 1, 3, 2)))
        places = self.count(self.size(x, 2))
        mask = self("LessOrEqual", places, self("Unsqueeze", places, [1]))
        return self("MatMul", self("Softmax", self("Where", mask, scores, -1e9)), x)

    def step_reduce(self, x):
        kind, axes = self.pick(["ReduceSum", "ReduceMean"]), self.pick([[0], [3], [2, 3]])
        total = self(kind, x, axes)
        return self("Mul", x, total) if kind == "ReduceMean" or self.pick([True, False]) else total

    def step_positions(self, x):
        width = self.size(x, 3)
        counted = self(
            "Range", 0.0, self("Cast", self("Squeeze", width), to=TensorProto.FLOAT), 1.0
        )
        table = self("Slice", self.noise(200), [0], width)
        return self("Add", x, self("Mul", self("Sin", counted), table))

    def step_planes(self, x):
        one = helper.make_tensor("", TensorProto.FLOAT, [1], [1])
        plane = self("ConstantOfShape", self("Shape", x, start=2), value=one)
        return self("Sub", x, self("Trilu", plane, self.pick([0, 1]), upper=self.pick([0, 1])))

    def step_repeat(self, x):
        count = self.size("other", 0)
        if self.pick([True, False]):
            return self("Tile", x, self.join(1, 1, count, 2))
        return self("Expand", self("ReduceSum", x, [0]), self.join(count, 1, 1, 1))
