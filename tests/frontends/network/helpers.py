"""Loads and runs small networks."""

import numpy as np

import sartor

F16, F32, U8, I8 = map(np.dtype, ("float16", "float32", "uint8", "int8"))


def q(scale, zero_point=0):
    return sartor.Quantization((scale,), (zero_point,))


def noise(*shape, dtype=F32, seed=0):
    random = np.random.default_rng([seed, *shape])
    if dtype.kind == "f":
        return random.uniform(-2, 2, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def real(stored, quantization):
    return (stored.astype(np.float64) - quantization.zero_point[0]) * quantization.scale[0]


def in_layout(nhwc, layout):
    return np.ascontiguousarray(np.moveaxis(nhwc, -1, 1)) if layout == "NCHW" else nhwc


def network(build, *arrays, quantizations=()):
    """`build` takes the network and an input for each array, and returns one output or a list."""
    net = sartor.Network()
    given = dict(enumerate(quantizations))
    inputs = [
        net.input(f"x{n}", each.shape, each.dtype, quantization=given.get(n))
        for n, each in enumerate(arrays)
    ]
    results = build(net, *inputs)
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        net.output(result, f"y{number}")
    return net


def run(backend, build, *arrays, quantizations=()):
    """The model, and then each output."""
    model = sartor.load(network(build, *arrays, quantizations=quantizations), backends=[backend])
    return model, *model.run(list(arrays)).values()


def assert_stored(actual, reals, quantization, dtype):
    """Each is the nearest stored value, or either neighbour of a tie."""
    limits = np.iinfo(dtype)
    steps = np.clip(
        reals / quantization.scale[0] + quantization.zero_point[0], limits.min, limits.max
    )
    assert (actual.shape, actual.dtype) == (steps.shape, dtype)
    np.testing.assert_allclose(actual, steps, rtol=0, atol=0.501)
