"""Each limit refuses by name, lets a model at the limit pass, and can be changed."""

import pickle
import tracemalloc

import flatbuffers
import numpy as np
import onnx
import pytest
from onnx import helper

import sartor
from sartor import InputError, LimitError, Limits, ModelError, UnsupportedError
from sartor.backends.handles import HostMemory
from sartor.runtime.execution.run import Run
from tests.frontends.harness import floats
from tests.frontends.network.helpers import network
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite import test_storage
from tests.frontends.tflite.writer import Writer, _table, _tables
from tests.runtime.test_control_flow import branch, looping
from tests.safety.models import onnx_functions, onnx_text, tflite_calls, tflite_while

node = helper.make_node


def run(source, *arrays, **limits):
    model = sartor.load(source, backends=["reference"], limits=Limits(**limits) if limits else None)
    given = arrays or [floats(*info.shape) for info in model.inputs]
    return next(iter(model.run(list(given)).values()))


def chain(count, shape=(3,), outputs=None):
    nodes = [node(("Abs", "Neg")[n % 2], [f"t{n}"], [f"t{n + 1}"]) for n in range(count)]
    return onnx_model(nodes, {"t0": shape}, outputs or [f"t{count}"]).SerializeToString()


def folding(count, reduced=True):
    """The input plus a constant that a few bytes of the file stand for."""
    return onnx_text(f"""g(float[1] x) => (float[] y) <int64[1] shape = {{{count}}}> {{
        zeros = ConstantOfShape(shape)  c = {"ReduceSum" if reduced else "Abs"}(zeros)
        y = Add(x, c) }}""")


def nested_branches(depth):
    inner = node("Neg", ["x"], ["t0"])
    for level in range(1, depth + 1):
        inner = branch("go", f"t{level}", inner, node("Abs", ["x"], ["other"]))
    model = onnx_model([inner], {"x": (3,)}, inner.output, {"go": np.array(True)})
    return model.SerializeToString()


def counted_loop(count, body="b = Neg(a)", gives="float[3] b"):
    return onnx_text(f"""g(float[3] x) => (float[] {"z" if "," in gives else "y"})
        <int64 n = {{{count}}}> {{
        y{", z" * ("," in gives)} = Loop(n, "", x) <body = b(int64 i, bool go, float[3] a)
            => (bool on, {gives}) {{ on = Identity(go)  {body} }}> }}""")


def recurrence(steps):
    weights = {"w": floats(1, 1, 1), "r": floats(1, 1, 1)}
    rnn = node("RNN", ["x", "w", "r"], ["y"], hidden_size=1)
    return onnx_model([rnn], {"x": (steps, 1, 1)}, weights=weights).SerializeToString()


def many_weights(count):
    weights = {f"w{n}": floats(100) for n in range(count)}
    model = onnx_model([node("Sum", ["x", *weights], ["y"])], {"x": (1,)}, weights=weights)
    return model.SerializeToString()


def negations(count):
    def build(net, x):
        for _ in range(count):
            x = net.unary("neg", x)
        return x

    return network(build, floats(3))


# The limit, the least value of it at which the model runs, and the model.
AT_THE_LIMIT = {
    "an input": ("tensor_bytes", 400, lambda: chain(1, (100,))),
    "a folded constant": ("tensor_bytes", 4000, lambda: folding(1000)),
    "rows of a loop": (
        "tensor_bytes",
        120,
        lambda: counted_loop(10, "b = Neg(a)  row = Abs(a)", "float[3] b, float[3] row"),
    ),
    "an arena": ("arena_bytes", 2048, lambda: chain(3, (256,))),
    "outputs": ("arena_bytes", 3072, lambda: chain(3, (256,), ["t1", "t2", "t3"])),
    "stored weights": ("arena_bytes", 4000, lambda: many_weights(10)),
    "ONNX nodes": ("layers", 20, lambda: chain(20)),
    "calls of a Network": ("layers", 20, lambda: negations(20)),
    "ONNX branches": ("nesting", 5, lambda: nested_branches(5)),
    "ONNX functions": ("nesting", 5, lambda: onnx_functions(5)),
    "TFLite subgraphs": ("nesting", 5, lambda: tflite_calls(5)),
    "subgraphs met from below": ("nesting", 6, lambda: tflite_calls(6, from_main=(5, 3, 1))),
    "a counted loop": ("loop_trips", 7, lambda: counted_loop(7)),
    "a loop on a condition": ("loop_trips", 7, lambda: tflite_while(7)),
    "a recurrence": ("loop_trips", 7, lambda: recurrence(7)),
}


@pytest.mark.parametrize("case", AT_THE_LIMIT)
def test_a_model_runs_at_a_limit_and_is_refused_past_it(case):
    name, least, make = AT_THE_LIMIT[case]
    assert run(make(), **{name: least}).size
    with pytest.raises(LimitError, match=f"past the limit {name}={least - 1};"):
        run(make(), **{name: least - 1})


def test_a_devices_copies_of_the_inputs_and_outputs_are_part_of_its_arena(backend_name):
    data, x = chain(1, ("n",)), floats(256)
    copies = 2 * x.nbytes * (backend_name == "opencl")
    model = sartor.load(data, backends=[backend_name], limits=Limits(arena_bytes=2 * x.nbytes))
    model.run(x)
    assert sum(each.nbytes for each in model.arenas) == copies
    if copies:
        with pytest.raises(LimitError, match="an arena needs 2056 bytes"):
            model.run(floats(257))


def test_the_buffers_of_all_loops_count_together():
    loops = "".join(
        f"""x{n + 1} = Loop(two, "", x{n}) <body = b(int64 i, bool go, float[] a)
            => (bool on, float[] b) {{ on = Identity(go)  b = Neg(a) }}>"""
        for n in range(4)
    )
    data = onnx_text(f"g(float[N] x0) => (float[] x4) <int64 two = {{2}}> {{ {loops} }}")
    model = sartor.load(data, backends=["reference"], limits=Limits(arena_bytes=8 * 1024))
    for _ in range(3):
        with pytest.raises(LimitError, match="past the limit arena_bytes="):
            model.run(floats(300))
    np.testing.assert_array_equal(model.run(x := floats(256))["x4"], x)
    assert model.arenas[0].nbytes == 8 * 1024


def test_outputs_are_checked_before_a_run_knows_the_size_of_the_last(monkeypatch):
    data = onnx_text("""g(float[N] x) => (float[] a, float[] b, int64[] c) {
        a = Neg(x)  b = Abs(x)  c = NonZero(x) }""")
    model = sartor.load(data, backends=["reference"], limits=Limits(arena_bytes=2**14))
    model.run(floats(4))
    monkeypatch.setattr(Run, "output", lambda *_: pytest.fail("an output was allocated"))
    with pytest.raises(LimitError, match="past the limit arena_bytes="):
        model.run(np.zeros(2049, np.float32))


def sparse(size):
    writer = Writer()
    nothing = test_storage.csr([0, 1], [0])
    values = writer.constant(floats(1), sparsity=([0, 1], None, [nothing, nothing]))
    writer.tensors[values].shape = (size, size)
    return writer.finish(writer.operator("DENSIFY", [values], [np.float32]))


def variable(size):
    writer = Writer()
    state = writer.tensor(np.float32, (size, size), is_variable=True)
    return writer.finish(writer.operator("NEG", [state], [np.float32]))


def one_node(text, x="1, 1, 4, 4"):
    return onnx_text(f"g(float[{x}] x) => (float[] y) <float[1, 1, 1, 1] w = {{1}}> {{ {text} }}")


# Small files that would take hours or terabytes, and the default limit that stops each.
VAST = {
    "a constant that is summed": ("tensor_bytes", lambda: folding(2**40)),
    "a sparse tensor": ("tensor_bytes", lambda: sparse(2**20)),
    "a variable": ("tensor_bytes", lambda: variable(2**20)),
    "an empty tensor": ("tensor_bytes", lambda: chain(1, (0, 2**50))),
    "the padding of a pool": (
        "tensor_bytes",
        lambda: one_node(
            'y = MaxPool<kernel_shape = [9000000, 9000000], auto_pad = "SAME_UPPER">(x)'
        ),
    ),
    "the padding of a convolution": (
        "tensor_bytes",
        lambda: one_node(
            "y = Conv<pads = [999999, 999999, 0, 0], strides = [999999, 999999]>(x, w)"
        ),
    ),
    "folded weights": (
        "arena_bytes",
        lambda: onnx_text(
            "g(float[1] x) => (float[] y) <int64[1] shape = {1000000000}> {"
            + "".join(f"c{n} = ConstantOfShape<value = float[1] {{{n}}}>(shape) " for n in range(5))
            + "y = Sum(x, c0, c1, c2, c3, c4) }"
        ),
    ),
    "functions that multiply": ("layers", lambda: onnx_functions(30, calls=3)),
    "subgraphs that multiply": ("layers", lambda: tflite_calls(30, calls=3)),
    "a chain of functions": ("nesting", lambda: onnx_functions(2000)),
    "a chain of subgraphs": ("nesting", lambda: tflite_calls(400)),
    "a count of trips": ("loop_trips", lambda: counted_loop(2**62)),
}


@pytest.mark.parametrize("case", VAST)
def test_the_defaults_refuse_before_the_memory_is_taken(case):
    name, make = VAST[case]
    data = make()
    run(chain(1)), run(tflite_calls(1))  # for their imports
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=f"past the limit {name}="):
            run(data)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_an_endless_loop_ends():
    with pytest.raises(LimitError, match="loop 'y' the run makes 51 or more trips"):
        run(looping(node("Neg", ["a"], ["b"])), loop_trips=50)


def test_the_trips_of_loops_within_loops_add_up_and_each_run_starts_anew():
    inner = """b = Loop(n, "", a) <body = c(int64 j, bool again, float[3] p)
        => (bool more, float[3] q) { more = Identity(again)  q = Neg(p) }>"""
    model = sartor.load(
        counted_loop(4, inner), backends=["reference"], limits=Limits(loop_trips=20)
    )
    for x in (floats(3), floats(3)):
        np.testing.assert_array_equal(model.run(x)["y"], x)
    with pytest.raises(LimitError, match="loop_trips=19"):
        run(counted_loop(4, inner), loop_trips=19)


def test_limits_hold_for_the_shapes_and_values_of_later_runs():
    expand = onnx_text("g(float[n] x, int64[1] size) => (float[] y) { y = Tile(x, size) }")
    model = sartor.load(expand, limits=Limits(tensor_bytes=40))
    for x, size in ((floats(11), 1), (floats(2), 6)):
        with pytest.raises(LimitError, match="tensor_bytes=40"):
            pickle.loads(pickle.dumps(model)).run([x, [size]])
    assert model.run([floats(2), [5]])["y"].shape == (10,)


def test_a_warm_start_does_not_get_round_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path / "cache"))
    run(folding(1000))
    assert any((tmp_path / "cache").iterdir())
    with pytest.raises(LimitError):
        run(folding(1000), tensor_bytes=3999)


def test_the_environment_changes_the_defaults_but_not_limits_that_are_given(monkeypatch):
    monkeypatch.setenv("SARTOR_LIMITS", "layers=5, tensor_bytes=1K")
    assert run(chain(5, (256,))).size == 256
    for model, name in ((chain(6), "layers=5"), (chain(1, (257,)), "tensor_bytes=1024")):
        with pytest.raises(LimitError, match=name):
            run(model)
        assert run(model, nesting=1).size


@pytest.mark.parametrize(
    "text", ["layer=5", "layers", "layers=-1", "layers=1T", "layers=9999999999G"]
)
def test_a_mistake_in_the_environment_is_named(monkeypatch, text):
    monkeypatch.setenv("SARTOR_LIMITS", text)
    with pytest.raises(InputError, match="layer"):
        run(chain(1))


@pytest.mark.parametrize("value", [-1, 1.5, None, "5", 2**63])
def test_a_limit_is_a_whole_number(value):
    with pytest.raises(InputError, match="layers must be a whole number"):
        Limits(layers=value)
    with pytest.raises(InputError, match=r"must be a sartor\.Limits"):
        sartor.load(chain(1), limits={"layers": value})


@pytest.mark.parametrize("reduced", [True, False], ids=["while loading", "while running"])
def test_running_out_of_memory_is_a_limit_error(reduced):
    """No machine has an address space of this size."""
    text = "g(float[1] x) => (float[] y) <int64[1] size = {%d}> { y = Expand(x, size) }"
    data = folding(2**59, reduced=False) if reduced else onnx_text(text % 2**59)
    with pytest.raises(LimitError, match="the host is out of memory"):
        run(data, tensor_bytes=2**62, arena_bytes=2**62)


def test_a_model_runs_again_after_memory_ran_out(monkeypatch):
    model, x = sartor.load(chain(3), backends=["reference"]), floats(3)
    with monkeypatch.context() as patch:
        patch.setattr(HostMemory, "allocate", lambda *_: np.empty(2**60, np.uint8))
        with pytest.raises(LimitError, match="out of memory"):
            model.run(x)
    np.testing.assert_array_equal(model.run(x)["t3"], abs(x))


def test_nesting_beyond_pythons_stack_is_a_limit_error():
    with pytest.raises(LimitError, match="Python's stack"):
        run(tflite_calls(400), nesting=10**6)


def _recursive(model):
    model.functions[-1].node[0].op_type, model.functions[-1].node[0].domain = "f1", "own"


def _recursive_by_another_name(model):
    model.functions[0].domain = ""
    model.functions[-1].node[0].op_type, model.functions[-1].node[0].domain = "f1", "ai.onnx"


def _given_a_graph(model):
    model.functions[0].attribute_proto.append(helper.make_attribute("body", model.graph))


@pytest.mark.parametrize(
    ("edit", "error", "cause"),
    [
        (_recursive, ModelError, "calls itself"),
        (_recursive_by_another_name, ModelError, "calls itself"),
        (lambda model: model.functions.append(model.functions[0]), ModelError, "the same name"),
        (_given_a_graph, UnsupportedError, "takes a graph"),
    ],
)
def test_functions_that_could_call_themselves_never_reach_the_inliner(edit, error, cause):
    model = onnx.ModelProto.FromString(onnx_functions(2))
    edit(model)
    with pytest.raises(error, match=cause):
        run(model.SerializeToString())


def test_a_tflite_file_may_not_list_one_long_table_over_and_over():
    builder = flatbuffers.Builder(0)
    tensors = _tables(builder, [_table(builder, "Tensor", name="x" * 5000)] * 5000)
    graphs = _tables(builder, [_table(builder, "SubGraph", tensors=tensors)])
    builder.Finish(_table(builder, "Model", version=3, subgraphs=graphs), b"TFL3")
    with pytest.raises(ModelError, match="list far more than it holds"):
        run(bytes(builder.Output()))


def test_a_function_may_take_a_plain_graph():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "own": 1]>
        g (bool c) => (float y) {
            y = own.Pick<a = t () => (float p) { p = Constant<value = float {2}>() }>(c)
        }
        <domain: "own", opset_import: ["" : 21]>
        Pick<a>(c) => (y) { y = If(c) <then_branch: graph = @a, else_branch: graph = @a> }""")
    assert sartor.load(model.SerializeToString()).run(np.array(True))["y"] == 2
