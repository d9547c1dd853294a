"""Variables, streams and random numbers: all that lasts from one run to the next."""

import copyreg
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import sartor
from sartor import InputError, ModelError
from tests.frontends.harness import assert_same, floats
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer
from tests.runtime.test_control_flow import graph, one, subgraph

node = helper.make_node
F32 = np.float32
START = np.array([1, 2, 3], F32)


def handle(writer):
    return writer.operator("VAR_HANDLE", [], ["RESOURCE"], Options("VarHandle", shared_name="sum"))[
        0
    ]


def add_to(writer, variable, x):
    total = one(writer, "ADD", one(writer, "READ_VARIABLE", variable), x)
    writer.operator("ASSIGN_VARIABLE", [variable, total], [])
    return total


def initialised():
    def initialise(w):
        w.operator("ASSIGN_VARIABLE", [handle(w), w.constant(START)], [])
        return []

    writer = Writer()
    options = Options("CallOnce", init_subgraph_index=subgraph(writer, [], initialise))
    writer.operator("CALL_ONCE", [], [], options)
    return writer


def summing():
    """The running total of its inputs, from `START`."""
    writer = initialised()
    return writer.finish([add_to(writer, handle(writer), writer.input("x", (3,)))])


def only(results):
    (array,) = results.values()
    return array


def test_a_variable_lasts_until_a_reset(backend_name):
    model, x = sartor.load(summing(), backends=[backend_name]), floats(3)
    assert (len(model.inputs), len(model.outputs)) == (1, 1)
    only(model.run(x))[:] = 0
    assert_same(model.run(x, out=np.empty(3, F32)).values(), [START + x + x])
    assert_same(model.run(x).values(), [START + x + x + x])
    model.reset_state()
    assert_same(model.run(x).values(), [START + x])


def test_a_failed_run_leaves_the_state():
    def debug(layer):
        if fails:
            raise KeyboardInterrupt

    model, fails = sartor.load(summing(), debug=debug), True
    with pytest.raises(KeyboardInterrupt):
        model.run(START)
    fails = False
    assert_same(model.run(START).values(), [2 * START])


def test_runs_from_several_threads_take_turns():
    model = sartor.load(summing())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.run, [START] * 200))
    assert_same(model.run(START).values(), [202 * START])


def test_a_loop_writes_to_a_variable_that_it_is_handed():
    writer, types = initialised(), [((), np.int32), ((), "RESOURCE"), ((3,), F32)]
    zero, step = np.array(0, np.int32), np.array(-1, np.int32)

    def test(w, i, variable, x):
        return [one(w, "GREATER", i, w.constant(zero), dtype=bool, shape=())]

    def body(w, i, variable, x):
        add_to(w, variable, x)
        return [one(w, "ADD", i, w.constant(step), dtype=np.int32, shape=()), variable, x]

    indices = [subgraph(writer, types, each) for each in (test, body)]
    options = Options("While", cond_subgraph_index=indices[0], body_subgraph_index=indices[1])
    inputs = [writer.input("i", (), np.int32), handle(writer), writer.input("x", (3,))]
    outputs = writer.operator("WHILE", inputs, [np.int32, "RESOURCE", F32], options)
    model = sartor.load(writer.finish([one(writer, "READ_VARIABLE", outputs[1])]))
    for count, factor in ((2, 3), (0, 3), (4, 7)):
        assert_same(model.run([count, START]).values(), [factor * START])


def test_a_variable_may_grow():
    writer = initialised()
    variable, x = handle(writer), writer.input("x", (3,))
    old = one(writer, "READ_VARIABLE", variable)
    (new,) = writer.operator("CONCATENATION", [old, x], [F32], Options("Concatenation"))
    writer.operator("ASSIGN_VARIABLE", [variable, new], [])
    model = sartor.load(writer.finish([new]))
    assert model.outputs[0].shape == (None,)
    for copies in (2, 3, 4):
        assert_same(model.run(START).values(), [np.tile(START, copies)])


def test_a_variable_tensor_starts_at_zero():
    writer = Writer()
    total = writer.tensor(F32, (3,), "total", is_variable=True)
    writer.operator("ADD", [total, writer.input("x", (3,))], [total])
    model = sartor.load(writer.finish([total]))
    assert_same([model.run(START)["total"] for _ in range(2)], [START, 2 * START])


def test_a_variable_needs_a_first_value_and_keeps_its_type():
    writer = Writer()
    with pytest.raises(ModelError, match="variable 'sum' has no first value"):
        sartor.load(writer.finish([add_to(writer, handle(writer), writer.input("x", (3,)))]))
    writer = initialised()
    old = one(writer, "READ_VARIABLE", variable := handle(writer))
    writer.operator("ASSIGN_VARIABLE", [variable, writer.input("x", (3,), np.int8)], [])
    with pytest.raises(ModelError, match=r"float32\[3\] is given int8\[3\]"):
        sartor.load(writer.finish([old]))


def carrying():
    nodes = [node("Add", ["x", "before"], ["after"]), node("Neg", ["after"], ["y"])]
    inputs = {"x": ("batch", 3), "before": ("batch", 3), "count": np.array(0)}
    return sartor.load(onnx_model(nodes, inputs, ["y", "after"]).SerializeToString())


def test_a_stream_carries_outputs_to_inputs():
    stream, x = carrying().stream({"after": "before"}), floats(2, 3)
    assert [info.name for info in stream.inputs] == ["x", "count"]
    stream.run([x, 0])["after"][:] = 0
    saved = stream.get_state()
    with pytest.raises(InputError):
        stream.run([floats(5, 3), 0])
    assert_same([stream.run({"x": x, "count": 0})["y"]], [-2 * x])
    stream.set_state(saved)
    assert_same([stream.run([x, 0])["y"]], [-2 * x])
    stream.reset()
    assert_same([stream.run([x[:1], 0])["y"]], [-x[:1]])


def test_streams_on_two_threads_keep_their_own_variables(backend_name):
    model, frames = sartor.load(summing(), backends=[backend_name]), floats(2, 50, 3)

    def listen(chunks):
        stream = model.stream()
        return np.array([only(stream.run(each)) for each in chunks]), stream

    with ThreadPoolExecutor(2) as pool:
        (first, stream), (second, _) = pool.map(listen, frames)
    assert_same([first, second], START + frames.cumsum(1))
    assert_same(model.run(START).values(), [2 * START])
    assert_same([stream.get_state()["sum"]], [first[-1]])
    stream.set_state({"sum": [0, 0, 1]})
    assert_same(stream.run(START).values(), [np.array([1, 2, 4], F32)])


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda m: m.stream({"later": "before"}), "no output 'later'"),
        (lambda m: m.stream({"after": "earlier"}), "no input 'earlier'"),
        (lambda m: m.stream({"after": "count"}), "differs from input 'count'"),
        (lambda m: m.stream({"after": "x", "y": "x"}), "two outputs for one input"),
        (lambda m: m.stream(["after"]), "carry must be a dict"),
        (lambda m: m.stream({"y": "x"}).run({"x": START}), "'x' is carried"),
        (lambda m: m.stream({"y": "x"}).set_state({"z": START}), "no 'z'; it has 'x'"),
        (lambda m: m.stream({"y": "x"}).set_state({"x": START}), "must have shape"),
        (lambda m: m.stream({"y": "x"}).set_state({"x": np.ones((1, 3))}), "must be float32"),
        (lambda m: sartor.load(summing()).stream().set_state({"sum": [1]}), "must have shape"),
        (lambda m: sartor.load(summing(), seed=-1), "seed must be"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(InputError, match=cause):
        misuse(carrying())


def noises(**attributes):
    """Two equal nodes that have nothing but constants to go by."""
    nodes = [node("RandomNormal", [], [name], shape=[8], **attributes) for name in "ab"]
    return onnx_model([*nodes, node("Sub", ["a", "b"], ["y"])], {}).SerializeToString()


def draws(runner):
    return [tuple(runner.run([])["y"]) for _ in range(3)]


def test_random_numbers_are_fresh_and_follow_the_seed(backend_name):
    model = sartor.load(noises(), backends=[backend_name], seed=7)
    first = draws(model)
    assert len(set(first)) == 3 and np.all(first)
    assert draws(model.stream()) == first
    on_reference = sartor.load(noises(), backends=["reference"], seed=7)
    np.testing.assert_allclose(first, draws(on_reference), atol=2e-6)
    model.reset_state()
    assert draws(model) == first != draws(sartor.load(noises(), seed=8))


def test_without_a_seed_only_an_operators_own_makes_a_sequence_repeat():
    assert draws(sartor.load(noises())) != draws(sartor.load(noises()))
    assert draws(sartor.load(noises(seed=1.5))) == draws(sartor.load(noises(seed=1.5)))


def test_each_iteration_draws_anew():
    body = graph([node("RandomUniform", [], ["row"], shape=[2])], ["i", "go"], ["go", "row"])
    model = onnx_model([node("Loop", ["n"], ["y"], body=body)], {}, weights={"n": np.array(5)})
    assert len(np.unique(sartor.load(model.SerializeToString(), seed=0).run([])["y"])) == 10


def test_dropout_in_training_keeps_what_its_mask_says(backend_name):
    nodes = [node("Dropout", ["x", "", "yes"], ["y", "mask"])]
    model = onnx_model(nodes, {"x": (4, 50)}, ["y", "mask"], weights={"yes": np.array(True)})
    x = np.arange(200, dtype=F32).reshape(4, 50)
    y, mask = (
        sartor.load(model.SerializeToString(), backends=[backend_name], seed=0).run([x]).values()
    )
    assert 70 < mask.sum() < 130
    np.testing.assert_array_equal(y, np.where(mask, 2 * x, 0))


MANY = 20_000
LOGITS = np.log(np.array([[1, 1e-30, 3]], F32))  # classes 0 and 2, with mean 1.5


def assert_moments(drawn, dtype, mean, deviation):
    assert (drawn.dtype, drawn.size) == (dtype, MANY)
    found = [drawn.mean(dtype=float), drawn.std(dtype=float)]
    np.testing.assert_allclose(found, [mean, deviation], atol=0.03 * deviation)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "expected"),
    [
        ("RandomNormal", [], {"shape": [MANY], "mean": 2.0, "scale": 3.0}, (F32, 2, 3)),
        ("RandomNormalLike", ["x"], {"dtype": TensorProto.DOUBLE}, (np.float64, 0, 1)),
        ("RandomUniform", [], {"shape": [MANY], "low": -1.0, "high": 5.0}, (F32, 2, 3**0.5)),
        ("RandomUniformLike", ["x"], {"dtype": TensorProto.FLOAT16}, (np.float16, 0.5, 12**-0.5)),
        ("Bernoulli", ["x"], {"dtype": TensorProto.BOOL}, (bool, 0.2, 0.4)),
        ("Dropout", ["x", "ratio", "yes"], {"seed": 3}, (F32, 0.2, 0.2 / 3**0.5)),
        ("Multinomial", ["logits"], {"sample_size": MANY}, (np.int32, 1.5, 0.75**0.5)),
    ],
)
def test_onnx_distributions(name, inputs, attributes, expected):
    weights = {"x": np.full(MANY, 0.2, F32), "logits": LOGITS}
    weights |= {"ratio": np.array(0.25, F32), "yes": np.array(True)}
    model = onnx_model([node(name, inputs, ["y"], **attributes)], {}, weights=weights)
    assert_moments(only(sartor.load(model.SerializeToString(), seed=0).run([])), *expected)


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("RANDOM_UNIFORM", [np.array([MANY], np.int32)], (F32, 0.5, 12**-0.5)),
        ("RANDOM_STANDARD_NORMAL", [np.array([2, MANY // 2], np.int32)], (F32, 0, 1)),
        ("MULTINOMIAL", [LOGITS, np.array(MANY, np.int32)], (np.int64, 1.5, 0.75**0.5)),
    ],
)
def test_tflite_distributions(name, operands, expected):
    writer = Writer()
    inputs = [writer.constant(each) for each in operands]
    data = writer.finish(writer.operator(name, inputs, [expected[0]], Options("Random", seed=-3)))
    assert_moments(only(sartor.load(data).run([])), *expected)


def test_a_stream_checks_its_inputs_before_it_sizes_its_state():
    model = onnx_model([node("Add", ["x", "h"], ["y"])], {"x": (2, 2), "h": (2, 2)})
    stream = sartor.load(model.SerializeToString(), backends=["reference"]).stream({"y": "h"})
    with pytest.raises(InputError, match="input 'x'"):
        stream.run({"x": [[1.0, 2.0], [3.0]]})
    assert_same(stream.run({"x": [[1.0, 2.0], [3.0, 4.0]]}).values(), [F32([[1, 2], [3, 4]])])


def test_repeated_runs_keep_each_state_and_each_saved_copy_apart(backend_name):
    model, x = sartor.load(summing(), backends=[backend_name]), floats(3)
    stream, totals = model.stream(), [START]
    for _ in range(6):
        totals.append(totals[-1] + x)
        assert_same(model.run(x).values(), totals[-1:])
        assert_same(stream.run(x).values(), totals[-1:])
    saved, (load, arguments, state) = (
        stream.get_state(),
        copyreg.dispatch_table[sartor.Model](model),
    )
    for _ in range(3):
        model.run(x), stream.run(x)
    assert_same(saved.values(), totals[-1:])
    (copy := load(*arguments)).__setstate__(state)
    stream.set_state(saved)
    for each in (copy, stream):
        assert_same(each.run(x).values(), [totals[-1] + x])
