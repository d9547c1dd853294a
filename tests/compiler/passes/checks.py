"""What every test of a rewrite asks: which layers are left, and do they compute the same."""

from sartor.compiler.passes import optimise
from sartor.ir import apply
from sartor.ir.symbolic import hint
from sartor.ops import Conv, Reshape, Transpose
from tests.graphs import assert_close, build, evaluate, sliding


def probes(graph):
    return [tuple(map(hint, value.shape)) for value in graph.outputs.values()]


def optimised(wire, *operands):
    """The optimised graph, once its outputs and their open sizes are shown to be as they were."""
    graph, arrays = build(wire, *operands)
    expected, open_sizes = evaluate(graph, arrays), probes(graph)
    optimise(graph)
    for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
        assert_close(actual, wanted)
    assert probes(graph) == open_sizes
    return graph


def names(graph):
    return " ".join(layer.op.name for layer in graph.layers())


def left_of(wire, *operands):
    return names(optimised(wire, *operands))


def transpose(x, *permutation):
    return apply(Transpose(permutation), x)


def reshape(x, *shape):
    return apply(Reshape(shape), x)


def to_first(x):
    return transpose(x, 0, 3, 1, 2)


def to_last(x):
    return transpose(x, 0, 2, 3, 1)


def conv(x, weights, *bias):
    return apply(Conv(sliding(pad=weights.shape[0] // 2)), x, weights, *bias)


def conv_first(x, weights):
    """A convolution of a channels-first tensor, as the ONNX importer makes it."""
    return to_first(conv(to_last(x), weights))
