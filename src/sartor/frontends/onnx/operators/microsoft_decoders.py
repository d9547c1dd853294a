"""The operators of ONNX Runtime's language models: GroupQueryAttention and RotaryEmbedding."""

import math
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import binary, cast, reduce
from sartor.frontends.importer.compose.indexing import gather_elements
from sartor.frontends.importer.compose.operands import integer, iota, scalar
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    concatenate,
    gather,
    pad,
    reshape,
    sliced,
    split,
    stack,
    transpose,
    unsqueeze,
)
from sartor.frontends.importer.scope import expected_flag, once
from sartor.frontends.onnx.operators.formulas import (
    I32,
    I64,
    add,
    clamp,
    equal,
    less,
    multiply,
    subtract,
    where,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply, constant
from sartor.ir.symbolic import size_max, size_min
from sartor.ops import Attention, BinaryFunction, Reduction
from sartor.ops.base import require, require_kind
from sartor.support.errors import UnsupportedError

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_OUT_OF_RANGE = 2**40  # an index that fails the run


def _rotated(x: Value, angles: list[Value], interleaved: int) -> Value:
    """Rotates pairs of features in the last axis of `x`, by angles that broadcast against it.

    A pair is two neighbours if `interleaved`, and else one feature from each half of those that
    are rotated. Features beyond the last pair stay as they are.
    """
    (*outer, width), (cosines, sines) = x.shape, angles
    pairs = cosines.shape[-1]
    require(2 * pairs <= width, f"{pairs} angles are too many for heads of {width}")
    if 2 * pairs != width:
        turning, rest = split(x, -1, (2 * pairs, width - 2 * pairs))
        return concatenate([_rotated(turning, angles, interleaved), rest], -1)
    axis = -1 if interleaved else -2
    paired = reshape(x, (*outer, pairs, 2) if interleaved else (*outer, 2, pairs))
    partners = sliced(paired, {paired.type.rank + axis: slice(None, None, -1)})
    signs = constant(np.array([-1, 1] if interleaved else [[-1], [1]], x.type.dtype))
    cosines, sines = unsqueeze(cosines, [axis]), multiply(unsqueeze(sines, [axis]), signs)
    return reshape(add(multiply(paired, cosines), multiply(partners, sines)), x.shape)


def _angles(cosines: Value, sines: Value, positions: Value, heads_axis: int) -> list[Value]:
    """Returns the cosines and sines of (batch, tokens) positions, with an axis for the heads."""
    fits = cosines.type.rank == 2 and cosines.shape == sines.shape
    require(fits, "the cosines and the sines must be matrices of one shape")
    rows = where(less(positions, 0), _OUT_OF_RANGE, positions)
    return [unsqueeze(gather(each, rows, 0), [heads_axis]) for each in (cosines, sines)]


def _counted_from_first(positions: Value, length: int) -> Value:
    """Returns a row of `length` consecutive positions, which starts at the first given one."""
    first = sliced(reshape(positions, (1, positions.type.size)), {1: slice(1)})
    return add(first, iota((1, length), 1))


@operator("com.microsoft.RotaryEmbedding", ignores=["scale"])  # as ONNX Runtime does
def rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: Literal[0, 1] = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    require(x.type.rank in (3, 4), f"{x.type} is no batch of sequences")
    require(cosines.type.rank == 2, "the cosines must be a matrix")
    require_kind("iu", positions.type)
    batch, length = x.shape[0], x.shape[-2]
    positions = cast(positions, I64)
    if positions.type.rank < 2:
        require(positions.type.size == 1, "the positions must be a matrix, or one first position")
        positions = _counted_from_first(positions, length)
    else:
        require(positions.shape == (batch, length), "there must be a position for each token")
    if rotary_embedding_dim:
        require(num_heads > 0, "rotary_embedding_dim needs num_heads")
        cosines, sines = (
            sliced(x, {1: slice(rotary_embedding_dim // 2)}) for x in (cosines, sines)
        )
    if x.type.rank == 4:
        return _rotated(x, _angles(cosines, sines, positions, 1), interleaved)
    width = x.shape[2] // num_heads if num_heads > 0 else 2 * cosines.shape[1]
    require(width > 0 and x.shape[2] % width == 0, f"{x.type} does not make heads of {width}")
    heads = reshape(x, (batch, length, x.shape[2] // width, width))
    return reshape(_rotated(heads, _angles(cosines, sines, positions, 2), interleaved), x.shape)


def _projections(
    query: Value, key: Value | None, value: Value | None, heads: int, shared_heads: int
) -> list[Value]:
    """Returns the queries, keys and values, each as (batch, heads, tokens, features of a head)."""
    fits = heads > 0 and shared_heads > 0 and heads % shared_heads == 0
    require(fits, f"{heads} heads of queries cannot share {shared_heads} of keys")
    require((key is None) == (value is None), "keys need values")
    given = [each for each in (query, key, value) if each]
    require(all(x.type.rank == 3 for x in given), "its inputs must be batches of sequences")
    counts = heads, shared_heads, shared_heads
    width = query.shape[2] // (heads if key else sum(counts))
    require(width > 0, "its heads have no features")
    parts = given if key else split(query, 2, [count * width for count in counts])
    require(
        all(x.shape[:2] == query.shape[:2] for x in parts), "there must be a key for each query"
    )
    return [
        transpose(reshape(each, (*query.shape[:2], count, width)), _SWAP_HEADS_AND_TOKENS)
        for each, count in zip(parts, counts, strict=True)
    ]


class _Tokens:
    """Where a step's tokens lie in their sequences. All the layers of a decoder share this."""

    def __init__(self, last_positions: Value, total_length: Value, length: int) -> None:
        require_kind("i", last_positions.type)
        self.total = total = integer(total_length, "the total length")
        require(total >= length, f"a total length of {total} leaves no room for {length} tokens")
        lasts = reshape(cast(last_positions, I64), (last_positions.type.size, 1))
        # A sequence of padding alone keeps one token, so that its results are finite. Looking a
        # position up fails the run if it is not within the total length.
        lasts = where(less(lasts, -1), _OUT_OF_RANGE, clamp(lasts, 0, math.inf))
        lasts = gather(iota((total,), 0), lasts, 0)
        self.ends = add(lasts, 1)
        self.starts = clamp(subtract(self.ends, length), 0, math.inf)
        self.places = add(self.starts, iota((1, length), 1))

    def is_padded(self) -> int:
        """Reads whether any sequence of the batch is shorter than the total length."""
        is_longest = cast(equal(self.ends, self.total), I32)
        return 1 - expected_flag(less(0, reduce(Reduction.MIN, is_longest, (0, 1))))

    def spans(self, is_causal: bool, window: int) -> Value:
        """Computes the first key that each token sees, and the one after its last."""
        stops = (
            binary(BinaryFunction.MIN, add(self.places, 1), self.ends) if is_causal else self.ends
        )
        firsts = clamp(subtract(stops, window if window > 0 else _OUT_OF_RANGE), 0, math.inf)
        return unsqueeze(cast(stack([firsts, stops], 2), I32), [1])


def _inserted(past: Value, new: Value, starts: Value, size: int) -> Value:
    """Returns a cache of `size` tokens: the past up to each start, then `new`, then zeros."""
    batch, heads, before, width = past.shape
    length = new.shape[2]
    starts, places = unsqueeze(starts, [1, 3]), iota((1, 1, size, 1), 2)
    later = clamp(subtract(places, starts), 0, math.inf)
    later = add(binary(BinaryFunction.MIN, later, scalar(length, I64)), before)
    sources = where(less(places, starts), places, later)
    room = size_min(before, size - length)
    sources = where(less(room, starts), _OUT_OF_RANGE, sources)
    joined = pad(concatenate([past, new], 2), [(0, 0), (0, 0), (0, 1), (0, 0)])
    return gather_elements(joined, broadcast(sources, (batch, heads, size, width)), 2)


@operator(
    "com.microsoft.GroupQueryAttention",
    ignores=["k_norm_epsilon", "kv_cache_bit_width", "q_norm_epsilon", "qk_norm_epsilon"],
)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    *further: Value | None,
    causal: Literal[0, 1] = 1,
    do_rotary: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Value]:
    """Sequences are padded on the right, and `last_positions` has each one's length less 1."""
    refused = ("head sinks", *["a quantized cache"] * 2, *["norm weights"] * 2, "query lengths")
    require(len(further) <= len(refused), "it has too many inputs")
    for what, given in zip(refused, further, strict=False):
        if given:
            raise UnsupportedError(f"it has {what}")
    query, key, value = _projections(query, key, value, num_heads, kv_num_heads)
    batch, _, length, width = query.shape
    require(last_positions.type.size == batch, "there must be a length for each sequence")
    tokens = once(_Tokens, last_positions, total_length, length)
    total = tokens.total
    if do_rotary:
        require(cosines and sines, "do_rotary needs cosines and sines")
        assert cosines and sines
        if positions:  # a first prompt takes only the first of them
            require(positions.shape == (batch, length), "there must be a position for each token")
            positions, is_first = cast(positions, I64), equal(cast(total_length, I64), length)
            positions = where(is_first, _counted_from_first(positions, length), positions)
        angles = _angles(cosines, sines, positions or tokens.places, 1)
        query, key = (_rotated(each, angles, rotary_interleaved) for each in (query, key))

    require((past_key is None) == (past_value is None), "past keys need past values")
    if past_key and past_value:
        before = past_key.shape[2] if past_key.type.rank == 4 else 0
        fits = past_key.shape == past_value.shape == (batch, kv_num_heads, before, width)
        require(fits, f"the past must have {kv_num_heads} heads of {width} for each sequence")
        # The new tokens usually follow the whole of the past, and a stream then appends in place.
        is_padded = once(_Tokens.is_padded, tokens)
        pairs = (past_key, key), (past_value, value)
        if total == before + length and size_min(is_padded, before) == 0:
            key, value = (concatenate(pair, 2) for pair in pairs)
        else:
            key, value = (
                _inserted(*pair, tokens.starts, size_max(total, before)) for pair in pairs
            )
    else:
        require(total == length, f"without a past, {length} tokens cannot make {total}")

    require(causal or local_window_size <= 0, "only causal attention can have a local window")
    masks = [once(_Tokens.spans, tokens, bool(causal), local_window_size)]
    if bias:
        require(bias.type.rank == 4 and bias.shape[3] == total, "the bias must cover all the keys")
        masks.insert(0, pad(bias, [(0, 0), (0, 0), (0, 0), (0, key.shape[2] - total)]))
    op = Attention(scale or 1 / math.sqrt(width), max(softcap, 0.0), has_spans=True)
    result = transpose(apply(op, query, key, value, *masks), _SWAP_HEADS_AND_TOKENS)
    return [reshape(result, (batch, length, num_heads * width)), key, value]
