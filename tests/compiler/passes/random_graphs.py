"""Seeded random graphs, rich in what the passes rewrite."""

import math

import numpy as np

from sartor import ops
from sartor.ir import apply, apply_all, constant
from tests.compiler.passes.checks import conv_first, reshape, transpose
from tests.graphs import (
    F32,
    add,
    number,
    operator,
    relu,
    sigmoid,
    sub,
)


class RandomLayers:
    """Each method that takes `x` makes a layer or a few that fit it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def noise(self, shape, low=-1):
        return constant(np.asarray(self.random.uniform(low, 1, tuple(map(int, shape))), F32))

    def axis(self, x):
        return self.pick(range(x.type.rank))

    def __call__(self, *inputs):
        self.values = list(inputs)
        makers = [self.transposed, self.transposed, self.reshaped, self.convolved, self.convolved]
        makers += [self.with_constant, self.with_value, self.along_axis, self.normalised]
        makers += [self.split, self.padded, self.gathered, relu, sigmoid]
        for _ in range(25):
            x = self.pick(self.values[-3:])
            self.values.append(self.pick(makers)(x))
        return [self.values[-1], self.pick(self.values), self.pick(self.values)]

    def transposed(self, x):
        return transpose(x, *self.random.permutation(x.type.rank).tolist())

    def reshaped(self, x):
        axis, shape = self.axis(x), x.shape
        if type(shape[axis]) is int and shape[axis] % 2 == 0 and len(shape) < 5:
            parts = self.pick([(2, shape[axis] // 2), (shape[axis] // 2, 2)])
            return reshape(x, *shape[:axis], *parts, *shape[axis + 1 :])
        return reshape(x, *shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])

    def convolved(self, x):
        if x.type.rank != 4:
            return apply(ops.MatMul(), x, self.noise((x.shape[-1], 4))) if x.type.rank > 1 else x
        taps = self.pick([1, 3])
        return conv_first(x, self.noise((taps, taps, x.shape[1], self.pick([1, 4, 6]))))

    def with_constant(self, x):
        shape = [self.pick([size, 1, 1]) for size in x.shape][self.pick(range(x.type.rank + 1)) :]
        operands = (x, self.noise(shape))[:: self.pick([1, -1])]
        return apply(operator(self.pick(["Add", "Sub", "Mul", "Max", "Min"])), *operands)

    def with_value(self, x):
        def fits(y):
            sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return y.type.rank <= x.type.rank and all(b in (a, 1) for a, b in sizes)

        y = self.pick([each for each in self.values if fits(each)])
        if y.shape == x.shape and x.type.size < 500 and self.pick([0, 1]):
            return apply(ops.Concat(self.axis(x)), x, y)
        return self.pick([add, sub])(x, y)

    def along_axis(self, x):
        axis = self.axis(x)
        larger = (*x.shape[:axis], x.shape[axis] + 2, *x.shape[axis + 1 :])
        mean = ops.Reduce(ops.Reduction.MEAN, (axis,))
        return apply(self.pick([ops.Softmax(axis), mean, ops.Resize(larger)]), x)

    def normalised(self, x):
        axis = self.axis(x)
        return apply(ops.BatchNorm(axis), x, *(self.noise([x.shape[axis]], 0.5) for _ in range(4)))

    def split(self, x):
        axis = self.axis(x)
        if x.shape[axis] == 1:
            return x
        first, rest = apply_all(ops.Split.along(x.shape, axis, (1, x.shape[axis] - 1)), x)
        self.values.append(first)
        return rest

    def padded(self, x):
        padding = [self.pick([(0, 0), (1, 0)]) if a > 1 else (0, 0) for a in range(x.type.rank)]
        return apply(ops.Pad(tuple(padding)), x)

    def gathered(self, x):
        return apply(ops.Gather(self.axis(x)), x, number(-1, np.int64)) if x.type.rank > 2 else x
