"""Seeded random graphs on images of odd sizes, rich in what computes an index.

The batch axis is left alone, so that it may be open or empty.
"""

import numpy as np

from sartor import ModelError, ops
from sartor.ir import apply, constant
from tests.graphs import F32, operator, relu, sliding

I8, I32 = np.dtype(np.int8), np.dtype(np.int32)


class RandomWindows:
    """For float32, or for int8, where every result must be exact."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def some(self, choices, count=2):
        return tuple(self.pick(choices) for _ in range(count))

    def noise(self, shape, dtype):
        if dtype == F32:
            return self.random.uniform(-1, 1, shape).astype(F32)
        return self.random.integers(-128, 128, shape).astype(dtype)

    def __call__(self, x, layers=8):
        self.values = [x]
        makers = [self.convolved, self.convolved, self.pooled, self.padded, self.sliced]
        makers += [self.transposed, self.gathered, self.resized, self.joined, self.looked_up]
        while len(self.values) <= layers:
            try:
                y = self.pick(makers)(self.pick(self.values[-2:]))
            except ModelError:  # a window does not fit
                continue
            if np.prod(y.shape[1:]) < 20_000:
                self.values.append(y)
        return [self.values[-1], self.pick(self.values), self.pick(self.values)]

    def movement(self, ceiling=False):
        strides, dilations = self.some([1, 1, 2, 3]), self.some([1, 1, 2, 3])
        padding = (self.some([0, 0, 1, 4]), self.some([0, 0, 1, 4]))
        return sliding(strides, dilations, padding, ceiling=ceiling)

    def convolved(self, x):
        depth, dtype = x.shape[3], x.type.dtype
        groups = self.pick([1, 1, depth, 2 - depth % 2])
        channels = groups * self.pick([1, 3, 19] if groups < 3 else [1, 1, 2])
        shape = (*self.some([1, 2, 3, 5]), depth // groups, channels)
        kind, weights = self.pick([ops.Conv, ops.Conv, ops.ConvTranspose]), self.noise(shape, dtype)
        if dtype == F32:
            weights /= np.float32(np.sqrt(weights.size / channels))
            bias = constant(self.noise(channels, F32))
            return relu(apply(kind(self.movement(), groups), x, constant(weights), bias))
        op = kind(self.movement(), groups, self.pick([0, -128, 5]))
        sums = apply(op, x, constant(weights), constant(self.noise(channels, I32)))
        parts = self.random.integers(2**30, 2**31, channels).tolist(), [38 + self.pick([0, 2])]
        rescaling = ops.Requantize(
            tuple(parts[0]), tuple(parts[1]) * channels, I8, (-128, 127), axis=3
        )
        return apply(rescaling, sums)

    def pooled(self, x):
        pooling, ceiling, counts = self.pick(list(ops.Pooling)), *self.some([False, True])
        return apply(ops.Pool(pooling, self.some([1, 2, 3, 6]), self.movement(ceiling), counts), x)

    def padded(self, x):
        padding = ((0, 0), *(self.some([0, 0, 1, 9]) for _ in range(3)))
        return apply(ops.Pad(padding, self.pick(list(ops.PadMode)), 3), x)

    def sliced(self, x):
        parts = [slice(self.pick([None, 1, -2]), None, self.pick([1, 1, -1, 2, -3])) for _ in "hwc"]
        walks = [
            range(size)[part] or range(size) for size, part in zip(x.shape[1:], parts, strict=True)
        ]
        origin, shape, steps = zip(*((w.start, len(w), w.step) for w in walks), strict=True)
        return apply(ops.Split((ops.Region((0, *origin), (x.shape[0], *shape), (1, *steps)),)), x)

    def transposed(self, x):
        return apply(ops.Transpose((0, *self.random.permutation([1, 2, 3]).tolist())), x)

    def gathered(self, x):
        size = x.shape[axis := self.pick([1, 2, 3])]
        indices = self.random.integers(-size, size, self.pick([1, 5, 17]))
        return apply(ops.Gather(axis), x, constant(indices))

    def resized(self, x):
        sizes, coordinates = self.some([1, 4, 13]), self.pick(list(ops.Coordinates))
        interpolation = self.pick(list(ops.Interpolation))
        if interpolation is ops.Interpolation.LINEAR and x.type.dtype == I8:
            return apply(ops.QuantizedResize(sizes), x)
        return apply(ops.Resize((x.shape[0], *sizes, x.shape[3]), interpolation, coordinates), x)

    def joined(self, x):
        y = self.pick([each for each in self.values if each.shape[1:3] == x.shape[1:3]])
        if y.shape != x.shape or self.pick([False, True]):
            return apply(ops.Concat(3), x, y)
        return apply(operator("Max" if x.type.dtype == F32 else self.pick(["Div", "Sub"])), x, y)

    def looked_up(self, x):
        if x.type.dtype == F32:
            return apply(ops.Softmax(self.pick([1, 2, 3])), x)
        return apply(ops.Lookup(), x, constant(self.noise(256, I8)))
