"""The shapes with which a stream's carried inputs start."""

import numpy as np
import onnx.parser
import pytest

import sartor
from sartor.runtime import carried_shapes
from tests.frontends.harness import assert_same, floats

APPEND = "after = Concat<axis=1>(before, x)"


def source(inputs, body, result):
    header = '<ir_version: 9, opset_import: ["": 18]>'
    text = f"{header} g ({inputs}) => (float[{result}] after) {{ {body} }}"
    return onnx.parser.parse_model(text).SerializeToString()


def stream_of(inputs, body, result="?,?"):
    return sartor.load(source(inputs, body, result)).stream({"after": "before"})


@pytest.mark.parametrize("names", ["B,P", "?,?", "B,S", "other,P"])
def test_a_growing_axis_starts_empty_and_the_batch_follows_the_input(names):
    stream = stream_of(f"float[B,S] x, float[{names}] before", APPEND)
    for batch, length in ((1, 1), (3, 2), (2, 2)):
        x = floats(batch, length)
        stream.reset()
        assert_same([stream.run(x)["after"] for _ in range(2)], [x, np.hstack([x, x])])


@pytest.mark.parametrize("length", [1, 5])
def test_a_mask_may_be_as_long_as_the_past_and_the_new_together(length):
    body = "all = Concat<axis=1>(before, x)  after = Mul(mask, all)"
    stream = stream_of("float[1,S] x, float[1,M] mask, float[1,P] before", body)
    x = floats(1, length)
    assert_same([stream.run([x, np.ones_like(x)])["after"]], [x])
    assert stream.run([x, floats(1, 2 * length)])["after"].shape == (1, 2 * length)
    stream.reset()
    with pytest.raises(sartor.InputError, match="broadcast"):  # there is no past to mask
        stream.run([floats(1, 2), floats(1, 5)])


@pytest.mark.parametrize("length", [1, 6])
def test_a_sliding_window_starts_empty(length):
    body = """all = Concat<axis=1>(before, x)  last = Constant<value_ints=[-4]>()
        end = Constant<value_ints=[1000000]>()  one = Constant<value_ints=[1]>()
        after = Slice(all, last, end, one)"""
    stream, x = stream_of("float[1,S] x, float[1,P] before", body), floats(1, length)
    assert_same([stream.run(x)["after"]], [x[:, -4:]])


@pytest.mark.parametrize("length", [1, 3])
def test_the_cache_of_grouped_query_attention_starts_empty_and_grows_in_place(length):
    """The operator also takes a past that is a longer buffer, so one of length 1 would run too."""
    text = """<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[B,S,16] x, int32[B] last, float[B,T] mask,
            float[B,2,P,W] keys, float[B,2,P,W] values)
        => (float[B,S,16] y, float[B,2,T,W] all_keys, float[B,2,T,W] all_values) {
            size = Shape<start=1>(mask)  total = Cast<to=6>(size)
            y, all_keys, all_values = com.microsoft.GroupQueryAttention
                <num_heads=2, kv_num_heads=2>(x, x, x, keys, values, last, total) }"""
    model = sartor.load(onnx.parser.parse_model(text).SerializeToString())
    stream = model.stream({"all_keys": "keys", "all_values": "values"})
    for count, total in ((length, length), (1, length + 1), (70, length + 71)):
        stream.run([floats(1, count, 16), [total - 1], floats(1, total)], outputs=["y"])
    assert stream.get_state()["keys"].shape == (1, 2, total, 8)
    (variants,) = model._engine.variants._appending.values()
    assert [len(each.executable.growing) for each in variants.loaded] == [1]


def test_a_cache_that_grows_in_a_branch_starts_empty():
    body = """after = If(keeps) <
        then_branch = a () => (float y) { y = Concat<axis=1>(before, x) },
        else_branch = b () => (float z) { z = Identity(before) }>"""
    stream, x = stream_of("float[1,S] x, bool keeps, float[1,P] before", body), floats(1, 3)
    assert stream.run([x, False])["after"].shape == (1, 0)
    assert_same([stream.run([x, True])["after"]], [x])


def test_an_axis_takes_the_size_that_the_weights_force():
    body = """w = Constant<value=float[3,3] {0,1,0, 0,0,1, 1,0,0}>()
        turned = MatMul(before, w)  after = Add(turned, x)"""
    stream, x = stream_of("float[B,3] x, float[B,H] before", body), floats(2, 3)
    assert_same([stream.run(x)["after"] for _ in range(2)], [x, x + np.roll(x, 1, 1)])


def test_a_forced_size_may_be_any_function_of_the_inputs():
    body = "both = Concat<axis=1>(x, x)  after = Concat<axis=0>(before, both)"
    stream = stream_of("float[1,S] x, float[?,?] before", body)
    for length in (3, 5):
        stream.reset()
        assert stream.run(floats(1, length))["after"].shape == (1, 2 * length)


@pytest.mark.parametrize("flatten", ["Flatten(parts)", 'Einsum<equation="iij->ij">(parts)'])
def test_sizes_that_come_from_data_force_nothing(flatten):
    """The second graph cannot be typed on guessed data at all, so the names tell what grows."""
    body = f"parts = Reshape(x, shape)  flat = {flatten}  after = Concat<axis=1>(before, flat)"
    stream = stream_of("float[210] x, int64[3] shape, float[B,P] before", body, "B,total")
    assert stream.run([floats(210), [1, 1, 210]])["after"].shape == (1, 210)


def test_a_warm_start_builds_no_graph_for_other_sizes(monkeypatch, tmp_path):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path))
    inputs = "float[B,S] x, float[?,?] before"
    stream_of(inputs, APPEND).run(floats(2, 3))
    monkeypatch.setattr(carried_shapes, "accepted_graphs", None)
    assert stream_of(inputs, APPEND).run(floats(4, 5))["after"].shape == (4, 5)
