"""Attention: the edges of its tiles and blocks, each kind of mask, and rows that are not finite."""

from dataclasses import replace

import numpy as np

from sartor.ops import Attention
from tests.graphs import F16, F32, exactly, fixed, given, open_dimension
from tests.ops.harness import Storage, case

LOWEST = float(np.finfo(np.float32).min)
STRIDED = Storage.INSET, Storage.TRANSPOSED, Storage.STEPPED
FORMS = {"few": 3, "many": 53}  # numbers of queries that select each kernel


def heads(length, count, *, batch=1, many=2, groups=1, depth=16, width=None, dtype=F32):
    return (
        given((batch, many, length, depth), dtype),
        given((batch, groups, count, depth), dtype, -3, 3),
        given((batch, groups, count, width or depth), dtype),
    )


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(F32)


def causal(length, count):
    """Whether each query sees each key, if the queries are those of the last tokens."""
    return np.tri(length, count, count - length, dtype=bool)[None, None]


def spans(length, count, window):
    stops = np.arange(count - length, count) + 1
    return exactly(np.stack([stops - window, stops], 1)[None, None], np.int32)


def sizes():
    op = Attention(0.3)
    yield case("attention", op, *heads(25, 70, batch=2, many=4, groups=2))
    yield case("attention-one-query", op, *heads(1, 131, many=9, groups=3, depth=64))
    for length, count, depth, width in [
        (1, 1, 1, 1),
        (2, 129, 19, 5),
        (2, 7, 80, 136),
        (9, 1, 1, 1),
        (48, 64, 32, 32),
        (49, 65, 19, 5),
        (47, 63, 80, 136),
        (330, 9, 64, 64),
    ]:
        operands = heads(length, count, depth=depth, width=width)
        yield case(f"attention-{length}x{count}x{depth}x{width}", op, *operands)
    yield case("attention-large-group", op, *heads(1, 40, many=11))
    yield case("attention-in-parts", op, *heads(2, 700, many=4, groups=2))
    for form, length in FORMS.items():
        yield case(f"attention-{form}-no-keys", op, *heads(length, 0))
        yield case(f"attention-{form}-float16", op, *heads(length, 21, dtype=F16))
        yield case(f"attention-{form}-softcap", Attention(0.5, 1.5), *heads(length, 21))
        queries, keys, values = heads(length, 300)
        yield case(f"attention-{form}-constant", op, queries, fixed(keys.shape), fixed(keys.shape))
        yield case(f"attention-{form}-peaked", Attention(4.0), queries, keys, values)
        vast = given(values.shape, F32, 1e38, 3e38)
        yield case(f"attention-{form}-vast-values", Attention(0.01), queries, keys, vast)
        masked = case(
            f"attention-{form}", op, *heads(length, 75, depth=20), given((1, 2, length, 75))
        )
        yield from masked.stored(*STRIDED)


def open_sizes():
    for sizes in (1, 290), (3, 5), (29, 77):
        batch, length, count = map(open_dimension, (2, *sizes), range(3))
        operands, name = heads(length, count, batch=batch, many=4, groups=2), "{}x{}".format(*sizes)
        bias = replace(exactly(np.where(causal(*sizes), 0, -np.inf)), shape=(1, 1, length, count))
        opened = case(f"attention-open-{name}", Attention(0.3, zeroes_nan=True), *operands, bias)
        yield from (opened, *opened.stored(Storage.TRANSPOSED))
        visible = given((batch, 1, length, count), bool)
        window = replace(spans(*sizes, 70), shape=(1, 1, length, 2))
        op = Attention(0.3, fill=-9.0, has_spans=True)
        yield case(f"attention-open-{name}-window", op, *operands, visible, window)


def masks(form, length, count=203):
    def masked(name, *rest, operands=None, **attributes):
        op, operands = Attention(0.3, **attributes), operands or heads(length, count, batch=2)
        return case(f"attention-{form}-{name}", op, *operands, *rest)

    # The first sequence is padded on the left, so far that some of its queries see no key.
    unpadded = np.arange(count) >= np.reshape([count - length // 2, 0], (2, 1, 1, 1))
    seen = causal(length, count) & unpadded
    short = np.arange(count) < np.reshape([70, 0], (2, 1, 1, 1))
    for name, low in {"infinite": -np.inf, "lowest": LOWEST}.items():
        yield masked(f"{name}-bias", exactly(np.where(seen, 0, low)))
        yield masked(f"{name}-fill", exactly(seen, bool), fill=low)
        yield masked(f"{name}-padding", exactly(np.where(short, 0, low)))
    hiding = exactly(np.where(seen, 0, -np.inf))
    yield masked("guarded", hiding, zeroes_nan=True)
    yield masked("dropped", hiding, exactly(~seen.any(3, keepdims=True), bool), drops_rows=True)
    yield masked("two-masks", exactly(short, bool), given((1, 2, length, count)), fill=-2.0)
    yield masked("causal", spans(length, count, 1000), has_spans=True)
    yield masked("window", given((2, 1, 1, count)), spans(length, count, 9), has_spans=True)
    yield masked("wild-spans", given((2, 1, length, 2), np.int32, -50, 300), has_spans=True)

    # What is hidden still counts if it is large enough, or not finite.
    queries, keys, values = heads(length, count, batch=2)
    late = np.where(np.arange(count) < 64, 0, -300).reshape(1, 1, 1, count)
    large = noise(*keys.shape)
    large[:, :, 150] = 5000
    yield masked("outweighed", exactly(late), operands=(queries, exactly(large), values))
    padding = np.where(short, 0, -np.inf)
    for name, odd in {"nan": np.nan, "infinity": np.inf}.items():
        spoilt = noise(*keys.shape)
        spoilt[0, 0, 190, 3] = odd
        for what, operands in {
            "key": (queries, exactly(spoilt), values),
            "value": (queries, keys, exactly(spoilt)),
        }.items():
            yield masked(f"hidden-{name}-{what}", exactly(padding), operands=operands)
            guarded = f"hidden-{name}-{what}-guarded"
            yield masked(guarded, exactly(padding), operands=operands, zeroes_nan=True)
            yield masked(f"hidden-{name}-{what}-fill", exactly(short, bool), operands=operands)
        mask = padding.copy()
        mask[0, 0, 0, 190] = odd
        yield masked(f"{name}-in-mask", exactly(mask))


def long_sums(form, length, count=1 << 18):
    """Equal terms round the same way each time, so a plain running sum of them drifts."""
    keys = np.resize(F32.type([0, -0.37, -1.1]), (1, 1, count, 1))
    operands = np.ones((1, 1, min(length, 9), 1)), keys, np.full((1, 1, count, 1), 0.7)
    return case(f"attention-{form}-long", Attention(), *map(exactly, operands), ulps=16)


CASES = [*sizes(), *open_sizes()]
for each in FORMS.items():
    CASES += [*masks(*each), long_sums(*each)]
CASES = [replace(each, one_in=16) for each in CASES]  # PoCL takes over a second for each kernel
