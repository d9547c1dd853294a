"""Seeded random graphs in which extreme constants follow a convolution or a matrix product.

Inputs and weights are small whole numbers times a power of two. So the sums are exact in any
order, and a result that differs from the unoptimised graph's is the work of a rewrite.
"""

import numpy as np

from sartor import ops
from sartor.ir import apply, constant
from tests.compiler.passes.checks import conv_first, reshape, transpose
from tests.graphs import F16, add, assert_close, div, mul, sub

SHAPE = (1, 4, 3, 4)


class ExtremeLayers:
    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.largest = float(np.finfo(dtype).max)
        # The weights are this far from 1, and the inputs as far the other way.
        self.scale = 2.0 ** self.pick([0, 0, -12, 12] if dtype == F16 else [0, 0, -110, 110])
        self.input = self.whole_numbers(SHAPE, 1 / self.scale)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def whole_numbers(self, shape, scale=1):
        return (self.random.integers(-2, 3, shape) * scale).astype(self.dtype)

    def vector(self, choices, shape=(4,)):
        """One choice for all the channels, or one for each."""
        count = self.pick([1, 4])
        picked = np.resize([self.pick(choices) for _ in range(count)], shape)
        return constant(picked.astype(self.dtype))

    def __call__(self, x):
        """The results of several chains of layers, each from a product of its own."""
        makers = [self.shifted_and_scaled, self.shifted_and_scaled, self.normalised] * 2
        return {f"y{number}": make(*self.product(x)) for number, make in enumerate(makers)}

    def product(self, x):
        """The result, and the shape of a constant that has an element for each of its channels."""
        if self.pick([0, 1]):
            taps = self.pick([1, 3])
            weights = constant(self.whole_numbers((taps, taps, 4, 4), self.scale))
            return conv_first(x, weights), (4, 1, 1)
        weights, bias = self.whole_numbers((4, 4), self.scale), self.whole_numbers((4,))
        y = apply(ops.MatMul(), x, constant(weights), *[constant(bias)][: self.pick([0, 1])])
        return self.pick([(reshape(y, 12, 4), (4,)), (transpose(y, 0, 1, 3, 2), (4, 1))])

    def shifted_and_scaled(self, x, by_channel):
        huge, tiny = (3e4, 1e-7) if self.dtype == F16 else (1e12, 1e-8)
        factors = [-self.largest, huge, tiny, 1 / 3, -1, 0, np.inf]
        offsets = [3, -1, tiny, huge, -huge, -self.largest, -np.inf]
        for _ in range(self.pick([1, 2, 3])):
            function = self.pick([add, sub, mul, mul, div])
            c = self.vector(offsets if function in (add, sub) else factors, by_channel)
            x = function(x, c) if function is div else function(*(x, c)[:: self.pick([1, -1])])
        return self.pick([x, apply(ops.Clamp(-huge, 1), apply(ops.Clamp(-1, huge), x))])

    def normalised(self, x, by_channel):
        huge, tiny = (6e4, 1e-7) if self.dtype == F16 else (1e12, 1e-12)
        choices = [0, 1, 3, huge], [1, 1, 4, tiny, huge], [0, 0.5], [1, -2, 0, tiny, huge]
        op = ops.BatchNorm(x.type.rank - len(by_channel))
        return apply(op, x, *map(self.vector, choices))


def assert_as_unoptimised(actual, expected):
    """Each output by its name. Only a batch normalization may round otherwise."""
    for name, wanted in expected.items():
        if name in ("y2", "y5"):
            assert_close(actual[name], wanted)
        else:  # within one rounding, since OpenCL need not divide exactly
            within = 4 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(actual[name], wanted, rtol=within, atol=0, strict=True)
