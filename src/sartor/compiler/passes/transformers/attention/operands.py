"""Brings the inputs of a matched chain to the axes batch, heads, tokens and features.

Factors on the queries and keys join the scale, and heads that the file repeats become groups. So
neither costs a copy of a decoder's cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from sartor.compiler.passes.arrangement import Arrangement, ShapeOp
from sartor.compiler.passes.rearranging import chain_above, shape_op_of, with_rank
from sartor.compiler.passes.transformers.attention.chain import Chain, Mask, scaled_input
from sartor.ir import Graph, Layer, Layout, Shape, Value, apply, is_one
from sartor.ir.symbolic import example, is_empty, is_symbolic, known_equal, same_size, settled
from sartor.ops import Attention, Broadcast, Reshape, Transpose

_LEAST_SCALE = 2.0**-20
_LARGEST_GROUP = 128  # of heads that share their keys
_MOST_STEPS = 12  # through which a factor is looked for


def attention_layer(graph: Graph, chain: Chain) -> Layer | None:
    """Returns the layer for a chain, or None if the operator cannot express it or gains nothing."""
    given = *chain.first.inputs[:2], chain.second.inputs[1]
    scores, weights, result = chain.first.output, chain.second.inputs[0], chain.second.output
    if any(each.constant is not None for each in given[1:]):
        return None  # these are two dense layers, whose weights are packed
    if not known_equal(math.prod(weights.shape[:-2]), math.prod(result.shape[:-2])):
        return None
    (queries, of_queries), (keys, of_keys) = (_unscaled(graph, each) for each in given[:2])
    scale = chain.scale * of_queries * of_keys
    # The kernels scale the queries first, which must not take them out of range.
    if not _LEAST_SCALE <= abs(scale) <= 1 or is_empty(scores.shape):
        return None
    rank = keys.type.rank
    keys = apply(Transpose((*range(rank - 2), rank - 1, rank - 2)), keys)
    op = Attention(
        scale, chain.softcap, zeroes_nan=chain.zeroes_nan, drops_rows=bool(chain.dropped)
    )
    op = op if chain.fill is None else replace(op, fill=chain.fill)

    length, count = scores.shape[-2:]
    for outer in _batches_and_heads(chain):
        masks = [_fitted(each, (*outer, length, count)) for each in chain.masks]
        masks += [_fitted(chain.dropped, (*outer, length, 1))] if chain.dropped else []
        if all(masks):
            cache = [_as_heads(keys, scores, outer), _as_heads(given[2], result, outer)]
            shared = [_unrepeated(each) for each in cache]
            groups = shared[0].shape[1]
            if groups == shared[1].shape[1] and groups < outer[1] <= groups * _LARGEST_GROUP:
                cache = shared
            elif _is_stretched(keys, scores) or _is_stretched(given[2], result):
                return None  # a whole batch shares them, which makes two large products
            inputs = _as_heads(queries, scores, outer), *cache, *filter(None, masks)
            return Layer(op, inputs, chain.first.name)
    return None


def copies_keys(graph: Graph, chain: Chain, whole: Layer) -> bool:
    """Whether the chain scales its keys or repeats their heads, which `whole` does not."""
    given, (queries, keys) = chain.first.inputs[1], whole.inputs[:2]
    return _unscaled(graph, given)[0] is not given or keys.shape[1] != queries.shape[1]


def _unscaled(graph: Graph, value: Value) -> tuple[Value, float]:
    """Returns an operand without the factors that only it is multiplied by, and their product."""
    result, factor = value, 1.0
    steps: list[ShapeOp] = []
    for _ in range(_MOST_STEPS):
        if (layer := value.producer) is None or graph.sole_use(value) is None:
            break
        if step := shape_op_of(layer):
            value, steps = layer.inputs[0], [step, *steps]
        elif scaled := scaled_input(layer):
            value, factor = scaled[0], factor * scaled[1]
            result = functools.reduce(lambda x, each: apply(each, x), steps, value)
        else:
            break
    return result, factor


def _batches_and_heads(chain: Chain) -> Iterator[tuple[int, int]]:
    """Yields ways to make two axes of those before the matrices, the most natural first."""
    shapes = [chain.first.output.shape[:-2], *(each.batch for each in chain.masks)]
    for shape in sorted(shapes, key=lambda each: len(each) != 2):
        for split in dict.fromkeys([int(len(shape) > 1), *range(len(shape) + 1)]):
            heads = settled(math.prod(shape[split:]))
            if not is_symbolic(heads):
                yield math.prod(shape[:split]), heads


def _fitted(mask: Mask, shape: Shape) -> Value | None:
    """Reshapes a mask to broadcast to `shape` as it did in the chain, if that needs no copy."""
    layout = Layout.dense(mask.value.shape).broadcast((*mask.batch, *shape[2:])).reshaped(shape)
    if layout is None:
        return None
    axes = zip(shape, layout.strides, strict=True)
    sizes = tuple(1 if same_size(stride, 0) else size for size, stride in axes)
    return apply(Reshape(sizes), mask.value) if known_equal(sizes[3], shape[3]) else None


def _is_stretched(x: Value, product: Value) -> bool:
    """Whether a product may use one of this operand's matrices several times."""
    pairs = zip(with_rank(x.shape, product.type.rank)[:-2], product.shape[:-2], strict=True)
    return any(example(a) != example(b) or is_one(a) > is_one(b) for a, b in pairs)


def _as_heads(x: Value, product: Value, outer: tuple[int, int]) -> Value:
    """Broadcasts an operand as its product did, and gives it the `outer` axes."""
    matrix = x.shape[-2], settled(x.shape[-1])
    if _is_stretched(x, product):
        x = apply(Broadcast((*product.shape[:-2], *matrix)), x)
    shape = (*outer, *matrix)
    return x if known_equal(x.shape, shape) else apply(Reshape(shape), x)


def _unrepeated(x: Value) -> Value:
    """Returns the keys or values without the repeats of their heads, if they have any."""
    sources, steps = chain_above(x)
    repeated = sources[0] if sources else x
    if repeated.producer is None or not isinstance(repeated.producer.op, Broadcast):
        return x
    (source,), (batch, heads, *matrix) = repeated.producer.inputs, x.shape
    pairs = enumerate(zip(with_rank(source.shape, repeated.type.rank), repeated.shape, strict=True))
    stretched = [axis for axis, (size, whole) in pairs if not known_equal(size, whole)]
    # Sizes that the file works out anew may be equal without that being known.
    stretched = [axis for axis in stretched if not is_symbolic(repeated.shape[axis])]
    if len(stretched) != 1 or heads % (repeats := repeated.shape[stretched[0]]):
        return x
    if example(source.type.size) * repeats != example(repeated.type.size):
        return x
    grouped = Reshape((batch, heads // repeats, repeats, *matrix))
    arrangement = Arrangement.of(repeated.shape, [*steps, grouped])
    order = arrangement and arrangement.source_order()
    dense = arrangement.transposed(order) if arrangement and order else None
    if not order or not dense or dense.moves:
        return x
    axis = order.index(2)
    inner = math.prod(dense.shape[axis + 1 :]), math.prod(repeated.shape[stretched[0] + 1 :])
    once = (*dense.shape[:axis], 1, *dense.shape[axis + 1 :])
    if not known_equal(*inner) or not known_equal(math.prod(once), source.type.size):
        return x
    turned = apply(Transpose(order).inverse, apply(Reshape(once), source))
    return apply(Reshape((batch, heads // repeats, *matrix)), turned)
