"""Shapes, axes and counts that come from a run's data."""

import numpy as np
import pytest
from onnx import helper

import sartor
from sartor import InputError, UnsupportedError
from sartor.runtime.execution import variants
from tests.frontends.harness import assert_same, floats, run_litert, run_onnxruntime, run_sartor
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.tflite.writer import Options, Writer
from tests.safety.models import onnx_text
from tests.targets import start_or_skip

node = helper.make_node
F32 = np.float32


def positives(shape=(12,)):
    """Twice the elements above zero, and the negated input, which is live as the count is read."""
    nodes = [
        node("Neg", ["x"], ["negated"]),
        node("Greater", ["x", "zero"], ["above"]),
        node("Compress", ["x", "above"], ["kept"]),
        node("Add", ["kept", "kept"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": shape}, ["y", "negated"], {"zero": np.array(0, F32)})
    return model.SerializeToString()


def with_positives(count):
    return np.where(np.arange(12) < count, 1, -1).astype(F32) * np.arange(1, 13, dtype=F32)


def reshaping():
    nodes = [node("Relu", ["x"], ["a"]), node("Reshape", ["a", "shape"], ["y"])]
    return onnx_model(nodes, {"x": (12,), "shape": np.array([3, 4])}).SerializeToString()


def test_sizes_follow_the_data(backend_name):
    model = sartor.load(positives(), backends=[backend_name, "reference"])
    assert [info.shape for info in model.outputs] == [(None,), (12,)]
    for count in (5, 0, 12, 1, 5):
        x = with_positives(count)
        assert_same(model.run(x).values(), [2 * x[:count], -x])
    where = {each.op: each.backend for each in model.placement}
    assert (where["NonZero"], where["Add"]) == (backend_name, backend_name)
    assert {arena.memory for arena in model.arenas} >= {"host"}


def test_an_input_may_be_a_shape(backend_name):
    model, x = sartor.load(reshaping(), backends=[backend_name]), floats(12)
    shape = np.array([3, 4])
    for shape[:] in ([3, 4], [-1, 2], [3, 4]):
        assert_same(model.run([x, shape]).values(), [np.maximum(x, 0).reshape(shape)])
    assert model.outputs == (sartor.TensorInfo("y", (None, None), np.dtype(F32)),)
    with pytest.raises(InputError, match=r"does not take these values: Reshape 'y'"):
        model.run([x, [5, 5]])


def test_several_operands_may_be_computed(backend_name):
    nodes = [
        node("ArgMin", ["x"], ["start"]),
        node("ArgMax", ["x"], ["end"]),
        node("Slice", ["x", "start", "end", "axes", "steps"], ["part"]),
        node("Tile", ["part", "steps"], ["y"]),
    ]
    inputs = {"x": ("n",), "axes": np.array([0]), "steps": np.array([1])}
    data = onnx_model(nodes, inputs).SerializeToString()
    model = sartor.load(data, backends=[backend_name, "reference"])
    for x, step in (([3, 0, 1, 2, 5, 9, 4], 2), ([0, 2, 3, 9], 1), ([9, 1, 0], 3)):
        arrays = [np.array(x, F32), np.array([0]), np.array([step])]
        assert_same(model.run(arrays).values(), run_onnxruntime(data, arrays))


def test_axes_that_are_inputs_leave_the_right_rank():
    writer = Writer()
    inputs = [writer.input("x", (2, 3, 4)), writer.input("axes", (2,), np.int32)]
    model, x = sartor.load(writer.finish(writer.operator("SUM", inputs, [F32]))), floats(2, 3, 4)
    assert model.outputs[0].shape == (None,)
    assert_same(model.run([x, [2, 0]]).values(), [x.sum((0, 2))])


def test_a_new_count_builds_nothing(backend_name):
    model = sartor.load(positives(), backends=[backend_name, "reference"])
    for count in (5, 2, 0, 1, 12):
        assert model.run(with_positives(count))["y"].shape == (count,)
    assert model._engine.variants.builds == 1


def test_the_variants_for_pinned_values_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 3)
    inputs, pads = {"x": (1,), "value": ()}, {"pads": np.array([0, 1])}
    data = onnx_model([node("Pad", ["x", "pads", "value"], ["y"])], inputs, weights=pads)
    model = sartor.load(data.SerializeToString(), backends=["reference"])
    for value in (*range(6), 0, -0.0, np.inf):
        assert_same(model.run([F32([7]), F32(value)]).values(), [F32([7, value])])
    assert len(model._engine.variants.loaded) == 3


def test_the_constants_of_the_variants_are_bounded(monkeypatch, backend_name):
    """Each float range is a constant of 400 kB, and all variants share one of 4 MB."""
    monkeypatch.setattr(variants, "MOST_BYTES", 10**6)
    nodes = [
        node("Range", ["zero", "end", "one"], ["range"]),
        node("Add", ["range", "end"], ["y"]),
        node("Add", ["large", "end"], ["z"]),
    ]
    weights = {"zero": np.array(0, F32), "one": np.array(1, F32), "large": floats(10**6)}
    data = onnx_model(nodes, {"end": ()}, ["y", "z"], weights).SerializeToString()
    model = sartor.load(data, backends=[backend_name])
    for end in range(100_000, 100_005):
        assert model.run([F32(end)])["y"][-1] == 2 * end - 1
    assert len(model._engine.variants.loaded) == 3


@pytest.mark.parametrize("size", [2**31, 2**48, 2**62, 2**63 - 1])
def test_a_vast_size_is_refused_before_any_kernel_runs(size, backend_name):
    nodes = [node("ConstantOfShape", ["shape"], ["y"])]
    data = onnx_model(nodes, {"shape": np.array([3, 4, 5])}).SerializeToString()
    model = sartor.load(data, backends=[backend_name])
    assert model.run([[3, 4, 5]])["y"].shape == (3, 4, 5)
    with pytest.raises((InputError, sartor.LimitError), match=str(size)):
        model.run([[size, size, 4]])
    assert model.run([[2, 0, 1]])["y"].shape == (2, 0, 1)


def test_the_reference_has_to_be_listed():
    data = onnx_model([node("Unique", ["x"], ["y"], axis=0)], {"x": (6, 2)}).SerializeToString()
    with pytest.raises(UnsupportedError, match="Unique"):
        sartor.load(data, backends=["cpu"])


def test_a_use_that_is_refused_after_a_count_is_reported_at_load():
    trains = node("BatchNormalization", ["a", *["one"] * 4], ["y", "mean"])
    nodes = [node("Unique", ["x"], ["a"], axis=0), trains]
    model = onnx_model(nodes, {"x": (3, 1)}, weights={"one": np.ones(1, F32)})
    with pytest.raises(UnsupportedError, match="training mode"):
        sartor.load(model.SerializeToString())


def test_callers_arrays_take_the_outputs():
    model, x, out = sartor.load(positives()), with_positives(4), np.empty(8, F32)[::2]
    assert model.run(x, out={"y": out})["y"] is out
    assert_same([out], [2 * x[:4]])
    with pytest.raises(InputError, match=r"needs an array of float32\[5\]"):
        model.run(with_positives(5), out={"y": out})


def test_arrays_may_be_on_a_device():
    model = sartor.load(positives(), backends=[start_or_skip("opencl").name, "reference"])
    from pyopencl.array import to_device

    x = with_positives(4)
    results = model.run(to_device(model.queue, x))
    assert_same([each.get() for each in results.values()], [2 * x[:4], -x])


def test_observers_see_every_layer_once():
    seen, profiler = [], sartor.Profiler()
    model = sartor.load(positives(), debug=seen.append, profiler=profiler)
    model.run(with_positives(3))
    assert {"Neg", "NonZero", "Add"} <= {each.op for each in seen}
    ran = [each for each in profiler.events if each.phase is sartor.Phase.EXECUTE]
    assert [each.workload.op for each in ran[:-1]] == [each.op for each in model.placement]
    assert ran[-1].workload is None and len({each.inference for each in ran}) == 1


def test_frames_are_preprocessed_whatever_the_data_decides():
    nodes = [node("Reshape", ["x", "shape"], ["y"])]
    data = onnx_model(nodes, {"x": (1, 3, 2, 2), "shape": np.array([3, 4])}).SerializeToString()
    model = sartor.load(data, preprocess={"x": sartor.Preprocess(mean=1)})
    frame = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    expected = frame.transpose(2, 0, 1).reshape(3, 4).astype(F32) - 1
    assert_same(model.run([frame, np.array([3, 4])]).values(), [expected])


def boxes(*leading):
    random = np.random.default_rng(1)
    corners = random.uniform(0, 3, (*leading, 2))
    return np.concatenate([corners, corners + random.uniform(1, 3, corners.shape)], -1).astype(F32)


REPEATS = np.array([[2, 1, 1], [0, 3, 0], [2, 1, 1], [4, 0, 2]], F32)
LIMITS = [np.array([4]), np.array([0.3], F32), np.array([0.5], F32)]


@pytest.mark.parametrize(
    ("name", "arrays", "outputs", "attributes"),
    [
        ("NonZero", [REPEATS], 1, {}),
        ("NonZero", [np.zeros((2, 3), bool)], 1, {}),
        ("Compress", [REPEATS, np.array([True, False, True])], 1, {"axis": -2}),
        ("Unique", [REPEATS], 4, {}),
        ("Unique", [REPEATS], 4, {"sorted": 0}),
        ("Unique", [REPEATS], 4, {"axis": 0}),
        ("Unique", [REPEATS.T.copy()], 4, {"axis": 1, "sorted": 0}),
        ("NonMaxSuppression", [boxes(2, 30), floats(2, 3, 30), *LIMITS], 1, {}),
        ("NonMaxSuppression", [boxes(1, 30), floats(1, 2, 30), LIMITS[0]], 1, {}),
        ("NonMaxSuppression", [boxes(1, 30), floats(1, 2, 30)], 1, {}),
        ("NonMaxSuppression", [boxes(1, 9), floats(1, 1, 9), *LIMITS], 1, {"center_point_box": 1}),
    ],
)
def test_onnx_selections(name, arrays, outputs, attributes):
    inputs = {f"x{number}": each for number, each in enumerate(arrays)}
    names = [f"y{number}" for number in range(outputs)]
    data = onnx_model([node(name, inputs, names, **attributes)], inputs, names).SerializeToString()
    expected = run_onnxruntime(data, arrays)
    assert_same(run_sartor(data, arrays), expected)
    if "axis" not in attributes or name != "Unique":
        assert_same(sartor.load(data, backends=["cpu"]).run(arrays).values(), expected)


SUPPRESSION = [boxes(30), np.abs(floats(30)), np.int32(12), F32(0.4), F32(0.5)]


@pytest.mark.parametrize(
    ("name", "arrays", "outputs", "options"),
    [
        ("WHERE", [REPEATS > 0], [np.int64], None),
        ("WHERE", [REPEATS], [np.int64], None),
        ("UNIQUE", [REPEATS.ravel()], [F32, np.int32], Options("Unique", idx_out_type=2)),
        ("UNIQUE", [REPEATS.ravel()], [F32, np.int64], Options("Unique", idx_out_type=4)),
        ("NON_MAX_SUPPRESSION_V4", SUPPRESSION, [np.int32, np.int32], None),
        ("NON_MAX_SUPPRESSION_V5", [*SUPPRESSION, F32(0)], [np.int32, F32, np.int32], None),
        ("NON_MAX_SUPPRESSION_V5", [*SUPPRESSION, F32(0.1)], [np.int32, F32, np.int32], None),
    ],
)
def test_tflite_selections(name, arrays, outputs, options):
    writer, arrays = Writer(), [np.asarray(each) for each in arrays]
    inputs = [writer.input(f"x{n}", each.shape, each.dtype) for n, each in enumerate(arrays)]
    data = writer.finish(writer.operator(name, inputs, outputs, options))
    expected = run_litert(data, arrays)
    assert_same(run_sartor(data, arrays), expected)
    assert_same(sartor.load(data, backends=["cpu"]).run(arrays).values(), expected)


def test_no_part_is_written_into_a_concatenation_before_all_their_sizes_are_checked(backend_name):
    """The parts add up to the length of `x` whatever the data says, but the first may not fit."""
    text = """g(float[N] x, int64[1] a, int64[1] b) => (float[] y) {
        first = ConstantOfShape<value = float[1] {1}>(a)
        between = Sub(b, a)  second = ConstantOfShape<value = float[1] {2}>(between)
        length = Shape(x)  rest = Sub(length, b)  third = ConstantOfShape(rest)
        y = Concat<axis = 0>(first, second, third) }"""
    model, x = sartor.load(onnx_text(text), backends=[backend_name]), floats(4)
    assert model.run([x, [1], [3]])["y"].tolist() == [1, 2, 2, 0]
    memory = np.zeros(64, F32)
    with pytest.raises(InputError):
        model.run([x, [60], [3]], out=memory[:4])
    assert not memory[4:].any()
