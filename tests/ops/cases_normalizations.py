"""Normalizations spelt out in small operators, and epilogues too long to unroll."""

from sartor.ir import apply
from sartor.ops import Conv, MatMul, Reduce, Reduction
from tests.graphs import F16, add, div, fixed, given, mul, number, opened, operator, sliding, sub
from tests.ops.harness import Storage, case


def mean(x, axes):
    return apply(Reduce(Reduction.MEAN, axes), x)


def root(x):
    return apply(operator("Sqrt"), add(x, number(1e-5, x.type.dtype)))


def layer_norm(*axes):
    def wire(x, gamma, beta):
        centred = sub(x, mean(x, axes))
        return add(mul(div(centred, root(mean(mul(centred, centred), axes))), gamma), beta)

    return wire


def rms_norm(x, gamma):
    return mul(div(x, root(mean(mul(x, x), (1,)))), gamma)


def by_moments(x):
    first = mean(x, (1,))
    return div(sub(x, first), root(sub(mean(mul(x, x), (1,)), mul(first, first))))


def spelt_softmax(x):
    powers = apply(operator("Exp"), sub(x, apply(Reduce(Reduction.MAX, (1,)), x)))
    return div(powers, apply(Reduce(Reduction.SUM, (1,)), powers))


def with_gelu(op):
    return lambda x, weights: apply(operator("Gelu"), apply(op, x, weights))


def cases():
    for size in (3, 16, 33, 130):
        operands = given((2, 5, size)), fixed((size,)), fixed((size,))
        yield case(f"layer-norm-{size}", layer_norm(2), *operands)
    instance = case(
        "instance-norm", layer_norm(1, 2), given((2, 5, 6, 19)), fixed((19,)), fixed((19,))
    )
    yield from (instance, *instance.stored(Storage.TRANSPOSED))
    yield case(
        "layer-norm-open",
        layer_norm(2),
        given(opened((2, 7, 21), 0, 1, 2)),
        given((1,)),
        given((1,)),
    )
    yield case("rms-norm", rms_norm, given((9, 40)), fixed((40,)))
    yield case("rms-norm-float16", rms_norm, given((3, 17), F16), fixed((17,), F16))
    yield case("norm-by-moments", by_moments, given((4, 50)))
    yield case("softmax-spelt-out", spelt_softmax, given((6, 37)))
    for rows in (1, 7, 13):
        operands = given(opened((rows, 9), 0)), fixed((9, 43))
        yield case(f"matmul-gelu-{rows}", with_gelu(MatMul()), *operands)
    yield case(
        "conv-gelu", with_gelu(Conv(sliding(pad=1))), given((2, 7, 7, 5)), fixed((3, 3, 5, 33))
    )


CASES = list(cases())
