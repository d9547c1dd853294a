from sartor.compiler.passes.fusion import fuse
from sartor.ir import apply
from sartor.ops import MatMul
from tests.graphs import add, build, fixed, given, mul, relu, sub
from tests.ops.cases_normalizations import layer_norm, mean, rms_norm, spelt_softmax


def fused(wire, *operands):
    graph, _ = build(wire, *operands)
    fuse(graph, dict.fromkeys(graph.layers(), "one back end"))
    return [layer.op.name for layer in graph.layers()]


def test_a_spelt_out_normalization_is_one_layer():
    assert fused(layer_norm(1), given((4, 8)), fixed((8,)), fixed((8,))) == ["Normalization"]
    assert fused(rms_norm, given((4, 8)), fixed((8,))) == ["Normalization"]
    assert fused(spelt_softmax, given((4, 8))) == ["Normalization"]


def test_a_residual_before_it_stays_in_the_epilogue_of_the_product():
    def wire(x, weights, gamma):
        return layer_norm(1)(add(apply(MatMul(), x, weights), x), gamma, gamma)

    assert fused(wire, given((4, 8)), fixed((8, 8)), fixed((8,))) == ["MatMul", "Normalization"]


def test_a_mean_that_is_read_elsewhere_is_kept():
    def wire(x):
        centre = mean(x, (1,))
        return [relu(sub(x, centre)), centre]

    assert fused(wire, given((4, 8))) == ["ReduceMean", "Sub"]


def test_it_does_not_reach_around_a_layer_that_it_cannot_hold():
    def wire(x, weights):
        centred = sub(x, mean(x, (1,)))
        return mul(centred, apply(MatMul(), centred, weights))

    assert fused(wire, given((4, 8)), fixed((8, 8))) == ["Normalization", "MatMul"]
