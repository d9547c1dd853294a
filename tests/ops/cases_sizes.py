"""Operators that make tensors from symbolic sizes, or that compute their indices from them."""

import itertools

import numpy as np

from sartor.ops import Coordinates, Interpolation, QuantizedResize, Resize
from sartor.ops.core.sizes import Range, Sizes
from tests.graphs import F32, given, open_dimension, opened
from tests.ops.harness import case

SIZE, COUNT = open_dimension(7, 10), open_dimension(37, 11)


def sizes():
    yield case("Sizes", Sizes((SIZE, 3, SIZE * COUNT, -SIZE, 2**40, 0), (2, 3)))
    yield case("Sizes-float", Sizes((SIZE,), (), F32))
    yield case("Sizes-bool", Sizes((SIZE % 2, 0), (2,), np.dtype(bool)))
    yield case("Range", Range(0, 1, COUNT))
    yield case("Range-backward", Range(SIZE, -SIZE, COUNT, np.dtype(np.int32)))
    yield case("Range-float", Range(-3, 2, COUNT, F32))


def resizes():
    image, shape = opened((1, 6, 14, 3), 1, 2), (1, SIZE, COUNT, 3)
    forms = [each for each in Coordinates if each is not Coordinates.HALF_PIXEL_SYMMETRIC]
    for coordinates, interpolation in zip(forms, Interpolation, strict=True):
        for name, scales in (("scales", (1, 1.25, 2.7, 1)), ("sizes", (1, None, None, 1))):
            op = Resize(shape, interpolation, coordinates, scales)
            yield case(f"Resize-open-{name}-{coordinates.value}", op, given(image))
    for coordinates, dtype in itertools.product(forms[:3], (np.int8, np.uint8)):
        op = QuantizedResize(shape[1:3], coordinates, in_floats=dtype is np.uint8)
        name = f"QuantizedResize-open-{coordinates.value}-{dtype.__name__}"
        yield case(name, op, given(image, dtype, 0, 127))


CASES = [*sizes(), *resizes()]
