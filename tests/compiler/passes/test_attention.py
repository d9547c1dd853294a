"""Attention is found however it is spelled, and left alone where the operator would differ."""

import numpy as np
import pytest

from sartor.compiler.passes import optimise
from sartor.ir import Graph, TensorType, Value, apply
from sartor.ir.guards import Guards, recording
from sartor.ops import Attention, Broadcast, MatMul, Reshape, Select, Softmax, Transpose
from tests.compiler.passes.checks import names, optimised, reshape, transpose
from tests.graphs import (
    F32,
    add,
    assert_close,
    build,
    div,
    evaluate,
    exactly,
    fixed,
    given,
    mul,
    number,
    open_dimension,
    operator,
)
from tests.ops import cases_attention

HEADS = given((2, 4, 3, 8)), given((2, 4, 5, 8)), given((2, 4, 5, 6))
SHARED = HEADS[0], given((2, 2, 5, 8)), given((2, 2, 5, 6))
SEEN = np.tri(3, 5, -1, dtype=bool)  # the first query sees nothing
BIAS, VISIBLE = exactly(np.where(SEEN, 0, -np.inf)), exactly(SEEN, bool)


def matmul(*inputs):
    return apply(MatMul(), *inputs)


def scores(queries, keys):
    rank = keys.type.rank
    return matmul(queries, transpose(keys, *range(rank - 2), rank - 1, rank - 2))


def softmax(x, beta=1.0):
    return apply(Softmax(x.type.rank - 1, beta), x)


def where(*inputs):
    return apply(Select(), *inputs)


def guarded(weights):
    return where(apply(operator("IsNaN"), weights), number([0]), weights)


def repeated(x, axis=1):
    """Repeats each head twice, as PyTorch's models do."""
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    wide = apply(Broadcast((*before, 2, *after)), reshape(x, *before, 1, *after))
    return reshape(wide, *before[:-1], 2 * before[-1], *after)


def exported_sdpa(q, k, v, mask):
    k = mul(transpose(repeated(k), 0, 1, 3, 2), number(0.6))
    return matmul(guarded(softmax(add(matmul(mul(q, number(0.6)), k), mask))), repeated(v))


def dynamo_sdpa(q, k, v):
    k = reshape(transpose(reshape(repeated(k), 8, 5, 8), 0, 2, 1), 2, 4, 8, 5)
    return matmul(softmax(matmul(mul(q, number(0.6)), mul(k, number(0.6)))), repeated(v))


def repeated_before_transposing(q, k, v):
    k, v = (transpose(repeated(x, 2), 0, 2, 1, 3) for x in (k, v))
    return matmul(softmax(scores(q, k)), v)


def broadcast_groups(q, k, v, mask):
    q, k, v = reshape(q, 2, 2, 2, 3, 8), reshape(k, 2, 2, 1, 5, 8), reshape(v, 2, 2, 1, 5, 6)
    return matmul(softmax(add(scores(q, k), mask)), v)


def merged_heads(q, k, v, mask):
    q, k, v = (reshape(x, 8, *x.shape[2:]) for x in (q, k, v))
    masked = add(reshape(scores(q, k), 2, 4, 3, 5), mask)
    return matmul(softmax(reshape(masked, 8, 3, 5)), v)


def between(middle):
    """Makes attention whose weights are `middle` of the scores and of any further operands."""
    return lambda q, k, v, *rest: matmul(middle(scores(q, k), *rest), v)


def capped(s):
    return softmax(mul(apply(operator("Tanh"), div(s, number(3))), number(2)))


def dropping(s, mask, rows):
    return where(rows, number(0), softmax(add(s, mask)))


PADDING, ROWS = given((2, 1, 1, 5)), exactly([[True], [False], [False]], bool)
TOKENS_FIRST = HEADS[0], given((2, 5, 2, 8)), given((2, 5, 2, 6))
MULTI_QUERY = HEADS[0], given((2, 1, 5, 8)), given((2, 1, 5, 6))
# Each has the function, its operands, and how many heads of keys the layer should get.
FOUND = {
    "plain": (between(softmax), HEADS, 4),
    "matrices": (between(softmax), (given((3, 8)), given((5, 8)), given((5, 6))), 1),
    "beta": (between(lambda s: softmax(s, 0.3)), HEADS, 4),
    "bert": (between(lambda s, m: softmax(add(div(s, number(3)), m))), (*HEADS, PADDING), 4),
    "mask-first": (between(lambda s, m: softmax(add(m, s))), (*HEADS, BIAS), 4),
    "constant-mask": (between(lambda s, m: softmax(add(s, m))), (*HEADS, fixed((5,))), 4),
    "masked-fill": (between(lambda s, m: softmax(where(m, number(-1e9), s))), (*HEADS, VISIBLE), 4),
    "gpt2": (
        between(lambda s, seen, m: softmax(add(where(seen, s, number(-1)), m))),
        (*HEADS, VISIBLE, PADDING),
        4,
    ),
    "softcap": (between(capped), HEADS, 4),
    "dropped-rows": (between(dropping), (*HEADS, BIAS, ROWS), 4),
    "exported-sdpa": (exported_sdpa, (*SHARED, BIAS), 2),
    "dynamo-sdpa": (dynamo_sdpa, SHARED, 2),
    "repeated-before-transposing": (repeated_before_transposing, TOKENS_FIRST, 2),
    "broadcast-groups": (broadcast_groups, (*SHARED, BIAS), 2),
    "multi-query": (between(softmax), MULTI_QUERY, 1),
    "merged-heads": (merged_heads, (*HEADS, PADDING), 4),
}


def attention_in(graph):
    (layer,) = (each for each in graph.layers() if isinstance(each.op, Attention))
    return layer


@pytest.mark.parametrize("name", FOUND)
def test_each_spelling_becomes_one_layer_that_copies_no_keys(name):
    wire, operands, groups = FOUND[name]
    graph = optimised(wire, *operands)
    assert set(names(graph).split()) <= {"Attention", "Reshape", "Transpose", "Not"}
    assert attention_in(graph).inputs[1].shape[1] == groups


def test_heads_that_are_tiled_and_not_repeated_are_no_groups():
    def wire(q, k, v):
        k, v = (
            apply(Broadcast((2, 2, *x.shape[1:])), reshape(x, 2, 1, *x.shape[1:])) for x in (k, v)
        )
        return between(softmax)(q, reshape(k, 2, 4, 5, 8), reshape(v, 2, 4, 5, 6))

    assert attention_in(optimised(wire, *SHARED)).inputs[1].shape[1] == 4


def also_weights(q, k, v):
    weights = softmax(scores(q, k))
    return [matmul(weights, v), weights]


DECLINED = {
    "weights-are-read": (also_weights, HEADS),
    "other-axis": (between(lambda s: apply(Softmax(2), s)), HEADS),
    "logarithm": (between(lambda s: apply(Softmax(3, log=True), s)), HEADS),
    "scaled-mask": (between(lambda s, m: softmax(add(s, m), 0.5)), (*HEADS, PADDING)),
    "scale-above-1": (between(lambda s: softmax(mul(s, number(2)))), HEADS),
    "mask-of-rows": (between(lambda s, m: softmax(add(s, m))), (*HEADS, given((3, 1)))),
    "mask-stretches": (between(lambda s, m: softmax(add(s, m))), (*HEADS, given((7, 1, 1, 1, 5)))),
    "other-guard": (between(lambda s, m: where(m, number(0), softmax(s))), (*HEADS, VISIBLE)),
    "shared-by-the-batch": (between(softmax), (HEADS[0], given((4, 5, 8)), given((4, 5, 6)))),
    "dense-layers": (between(softmax), (given((3, 8)), fixed((5, 8)), fixed((5, 6)))),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_the_operator_cannot_express_stays_spelled_out(name):
    wire, operands = DECLINED[name]
    assert "Attention" not in names(optimised(wire, *operands))


@pytest.mark.parametrize("sizes", [(2, 3, 5), (1, 1, 1)])
def test_finding_it_adds_no_guard(sizes):
    batch, length, count = map(open_dimension, sizes, range(3))
    shapes = (batch, 4, length, 8), *[(batch, 2, count, 8)] * 2, (batch, 1, length, count)
    with recording(guards := Guards()):
        inputs = [Value(TensorType(shape, F32)) for shape in shapes]
        graph = Graph(inputs, {"y": exported_sdpa(*inputs)})
        before = list(guards)
        optimise(graph)
    assert names(graph) == "Attention"
    assert list(guards) == before


@pytest.mark.parametrize("name", FOUND)
def test_a_back_end_that_does_not_want_it_gets_products_that_copy_no_keys(name):
    wire, operands, _ = FOUND[name]
    graph, arrays = build(wire, *operands)
    (expected,) = evaluate(graph, arrays)
    optimise(graph, fuses_attention=lambda _: False)
    assert_close(evaluate(graph, arrays)[0], expected)
    assert "Attention" not in names(graph)
    keys = graph.inputs[1]
    while isinstance(keys.uses[0].op, Reshape | Transpose):
        keys = keys.uses[0].output
    assert keys.uses[0].op == MatMul()


@pytest.mark.parametrize(
    "case", [x for x in cases_attention.CASES if "few" in x.name], ids=lambda x: x.name
)
def test_spelled_out_it_gives_the_same(case):
    graph, arrays = build(case.wire, *case.operands)
    if any(each.dtype == np.float16 for each in arrays):
        arrays = [each.astype(np.float32) for each in arrays]
        graph, _ = build(case.wire, *map(exactly, arrays))
    (expected,) = evaluate(graph, arrays)
    optimise(graph, fuses_attention=lambda _: False)
    assert "Attention" not in names(graph)
    assert_close(evaluate(graph, arrays)[0], expected)
