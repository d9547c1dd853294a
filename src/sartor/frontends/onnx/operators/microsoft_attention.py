"""The attention operators that ONNX Runtime's optimiser writes, in its `com.microsoft` domain.

ONNX's own Attention is expanded by `standard_functions`, and a pass then fuses it.
"""

import math
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import (
    binary,
    cast,
    dense,
)
from sartor.frontends.importer.compose.operands import iota, scalar
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    concatenate,
    pad,
    reshape,
    split,
    split_evenly,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.formulas import I32, I64, add, at_most, less, plus, where
from sartor.frontends.onnx.operators.microsoft_quantized import matmul_integer_to_float
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply
from sartor.ir.symbolic import is_one, one_if_less
from sartor.ops import Attention, BinaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError


def _split_heads(x: Value, count: int) -> Value:
    """Turns (batch, sequence, features) into (batch, heads, sequence, features of a head)."""
    fits = x.type.rank == 3 and count > 0 and x.shape[2] % count == 0
    require(fits, f"{x.type} does not make {count} heads")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _visible_keys(mask: Value, batch: int, keys: int) -> Value:
    """Returns whether each key may be attended to, shaped to broadcast against the scores.

    A mask holds a flag for each key, or else each sequence's end, optionally followed by the
    starts.
    """
    if mask.type.rank == 1 and batch and mask.shape in ((batch,), (2 * batch,)):
        ends, *starts = split_evenly(
            reshape(cast(mask, I64), (-1, 1, 1, 1)), 0, mask.shape[0] // batch
        )
        key_positions = iota((keys,), 0)
        seen = less(key_positions, ends)
        return (
            binary(BinaryFunction.AND, seen, at_most(starts[0], key_positions)) if starts else seen
        )
    if mask.type.rank not in (2, 3):
        raise UnsupportedError(f"its mask is {mask.type}")
    return less(0, unsqueeze(mask, range(1, 5 - mask.type.rank)))


def _with_all_keys(bias: Value, keys: int) -> Value:
    """Gives a bias for the scores their rank, and an element for each key."""
    require(bias.type.rank <= 4, f"{bias.type} is no bias for the scores")
    bias = unsqueeze(bias, range(4 - bias.type.rank))
    return broadcast(bias, (*bias.shape[:3], keys))


def _attend(
    query: Value,
    key: Value,
    value: Value,
    past: list[Value],
    masks: tuple[Value | None, Value | None],
    causal: int,
    scale: float,
    mask_value: float,
) -> list[Value]:
    """Computes scaled dot-product attention, and returns it with the keys and values so far.

    `past` is empty, or the earlier keys and values. `masks` are the key mask and a bias for the
    scores. `mask_value` is added to the score of each masked key.
    """
    fits = all(each.type.rank == 4 for each in (query, key, value, *past)) and query.shape[3] > 0
    require(fits, "its queries, keys and values must be heads that have features")
    batch, heads, length, depth = query.shape
    past_length = past[0].shape[2] if past else 0
    if past:
        key, value = concatenate([past[0], key], 2), concatenate([past[1], value], 2)
    (mask, bias), count, dtype = masks, key.shape[2], query.type.dtype
    extras = [bias] if bias else []
    if mask is not None:
        masked_score = scalar(max(mask_value, float(np.finfo(dtype).min)), dtype)
        extras.append(where(_visible_keys(mask, batch, count), 0, masked_score))
    extras = [_with_all_keys(each, count) for each in extras]
    if has_spans := bool(causal) and not is_one(length):
        reach = past_length + 1 + one_if_less(length, 2) * count  # a single query sees all keys
        stops = add(iota((1, 1, length, 1), 2, I32), reach)
        extras.append(pad(stops, [(0, 0), (0, 0), (0, 0), (1, 0)]))
    op = Attention(scale or 1 / math.sqrt(depth), has_spans=has_spans)
    result = transpose(apply(op, query, key, value, *extras), (0, 2, 1, 3))
    return [reshape(result, (batch, length, heads * value.shape[3])), key, value]


def _self_attention(
    projected: Value,
    sizes: Integers,
    heads: int,
    past: Value | None,
    options: tuple[tuple[Value | None, Value | None], int, float, float],
) -> list[Value]:
    """Attends within `projected`, which holds the queries, keys and values side by side.

    `options` are the last four arguments of `_attend`.
    """
    parts = split(projected, -1, sizes or [projected.shape[-1] // 3] * 3)
    query, key, value = (_split_heads(each, heads) for each in parts)
    before = [squeeze(each, [0]) for each in split(past, 0, (1, 1))] if past else []
    result, key, value = _attend(query, key, value, before, *options)
    return [result, stack([key, value], 0)] if key.shape == value.shape else [result]


@operator("com.microsoft.Attention", ignores=["rotary_embedding_dim"])
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,  # unused: only a shared buffer needs it
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Integers = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must be three sizes")
    require(x.type.rank == 3, f"{x.type} is no batch of sequences")
    options = (mask, attention_bias), unidirectional, scale, mask_filter_value
    return _self_attention(dense(x, weights, bias), qkv_hidden_sizes, num_heads, past, options)


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    weights_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Only the projection to queries, keys and values is quantized."""
    require(x.type.rank == 3, f"{x.type} is no batch of sequences")
    projected = matmul_integer_to_float(
        x, weights, x_scale, weights_scale, x_zero_point, weights_zero_point, bias
    )
    options = (mask, None), unidirectional, scale, mask_filter_value
    return _self_attention(projected, (), num_heads, past, options)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    indirection: Value | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    if key is None or value is None:
        raise UnsupportedError("its keys and values are packed together")
    if past_length or indirection:
        raise UnsupportedError("its past and present share a buffer")
    require((past_key is None) == (past_value is None), "past keys need past values")
    require(query.type.rank >= 3, f"{query.type} is no batch of queries")
    width = query.shape[-1]
    biases = split(bias, 0, (width, width, bias.type.size - 2 * width)) if bias else [None] * 3
    # Keys and values of rank 4 are already split into heads, and already include their biases.
    query, key, value = (
        x if x.type.rank == 4 else _split_heads(plus(x, own), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    before = [past_key, past_value] if past_key and past_value else []
    return _attend(
        query, key, value, before, (mask, attention_bias), unidirectional, scale, mask_filter_value
    )
