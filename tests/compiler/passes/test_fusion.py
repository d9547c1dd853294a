import pytest

from sartor import ops
from sartor.compiler.passes.fusion import MOST_STEPS, fuse
from sartor.ir import apply
from tests.compiler.passes.checks import conv, reshape
from tests.graphs import add, assert_close, build, evaluate, fixed, given, mul, relu, sigmoid

IMAGE, WEIGHTS = given((1, 3, 4, 8)), fixed((1, 1, 8, 8))


def kernels(wire, *operands, owner=lambda layer: "all"):
    graph, arrays = build(wire, *operands)
    expected = evaluate(graph, arrays)
    members = fuse(graph, {layer: owner(layer) for layer in graph.layers()})
    for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
        assert_close(actual, wanted)
    groups = [members.get(layer, [layer]) for layer in graph.layers()]
    return " ".join("+".join(layer.op.name for layer in group) for group in groups)


def padded(x):
    return apply(ops.Pad(((0, 0), (1, 1), (0, 0), (0, 0))), x)


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (lambda x, w: relu(add(conv(x, w), x)), "Conv+Add+Relu"),
        (lambda x, w: mul(y := conv(x, w), sigmoid(y)), "Conv+Sigmoid+Mul"),
        (lambda x, w: add(conv(x, w), conv(x, w)), "Conv Conv+Add"),
        (lambda x, w: conv(relu(x), w), "Relu Conv"),
        (lambda x, w: apply(ops.Softmax(3), relu(x)), "Relu+Softmax"),
        (lambda x, w: padded(conv(x, w)), "Conv Pad"),
        (lambda x, w: relu(reshape(conv(x, w), 96)), "Conv Reshape Relu"),
        (lambda x, w: [y := conv(x, w), relu(y)], "Conv Relu"),
        (lambda x, w: [relu(y := conv(x, w)), sigmoid(y)], "Conv Relu Sigmoid"),
    ],
)
def test_what_shares_a_kernel(wire, expected):
    assert kernels(wire, IMAGE, WEIGHTS) == expected


def test_what_is_broadcast_is_computed_once_beforehand():
    def wire(x, pooled, weights):
        return mul(x, sigmoid(conv(pooled, weights)))

    assert kernels(wire, IMAGE, given((1, 1, 1, 8)), WEIGHTS) == "Conv+Sigmoid Mul"


def test_layers_of_different_owners_stay_apart():
    def wire(x, weights):
        return relu(sigmoid(conv(x, weights)))

    found = kernels(wire, IMAGE, WEIGHTS, owner=lambda layer: layer.op.name == "Conv")
    assert found == "Conv Sigmoid+Relu"


def test_a_long_chain_is_cut():
    def wire(x):
        for _ in range(MOST_STEPS + 2):
            x = relu(x)
        return x

    assert [len(each.split("+")) for each in kernels(wire, IMAGE).split()] == [2, MOST_STEPS]
