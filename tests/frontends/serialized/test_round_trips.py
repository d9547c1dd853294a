"""What is saved or converted loads as the same model."""

import gc
import os
import pickle
import weakref
from fractions import Fraction

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper

import sartor
from benchmarks.corpus import select
from sartor import InputError, ModelError, Operator, UnsupportedError, ops
from tests.frontends import recurrent_cases
from tests.frontends.harness import assert_same, floats
from tests.frontends.network.helpers import network
from tests.frontends.onnx import test_operators
from tests.frontends.onnx.writer import onnx_model
from tests.frontends.serialized import samples
from tests.frontends.serialized.helpers import convert, network_bytes
from tests.frontends.tflite import test_operators as test_tflite_operators
from tests.frontends.tflite.writer import Writer
from tests.runtime import test_own_operators

X = floats(2, 4)


def load(source, **options):
    return sartor.load(source, backends=["reference"], **options)


def assert_alike(original, stored, arrays, **options):
    """To the bit, and in a second run too."""
    theirs, ours = load(original, **options), load(stored, **options)
    assert (ours.inputs, ours.outputs) == (theirs.inputs, theirs.outputs)
    for _ in range(2):
        np.testing.assert_equal(ours.run(arrays), theirs.run(arrays))
    assert ours.placement == theirs.placement


def test_a_network_that_makes_every_call(tmp_path):
    net, path = samples.network(), tmp_path / "any name.onnx"
    sartor.save(net, path)
    assert_alike(net, path, samples.INPUTS["network"])
    assert_alike(net, path, samples.INPUTS["network"], outputs=["weights"])
    assert path.read_bytes() == network_bytes(net)
    assert samples.ramp(4, 9, dtype="i1").tolist() in [
        each.tolist() for each in safetensors.numpy.load_file(path).values()
    ]


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_a_file_with_control_flow(kind):
    data = getattr(samples, kind)()
    assert_alike(data, convert(data), samples.INPUTS[kind])


def sampled(cases):
    return list({case.name: case for case in cases}.values())


@pytest.mark.parametrize("module", [test_operators, test_tflite_operators])
def test_a_case_of_each_operator(module):
    for case in sampled(module.CASES):
        data, arrays = case.write()
        assert_alike(data, convert(data), arrays)


def test_recurrent_layers_keep_their_variables_and_inner_scales():
    for case in list(recurrent_cases.tflite_cases())[::5]:
        data, arrays = case.write()
        assert_alike(data, convert(data), arrays)


SMALL = ["lyra_quantizer", "mnist_lstm_int8", "silero_vad", "tiny_kws_dynrange"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", SMALL)
def test_published_models(corpus, name):
    (entry,) = select([name])
    assert_alike(entry.source, convert(entry.source), entry.arrays())


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.transpose(x, (axis for axis in (1, 0))),
        lambda net, x: net.pad(x, map(iter, [(1, 0), (0, 2)]), value=Fraction(1, 4)),
        lambda net, x: net.concat({"a": x, "b": -x}.values(), np.int8(0)),
        lambda net, x: net.reduce("sum", x, {0, 1}, keepdims=np.True_),
        lambda net, x: net.reshape(x, np.array([8, 1])),
        lambda net, x: x + X.astype(">f4")[::-1],
        lambda net, x: x * np.array(np.nan, "f4") + np.zeros((0, 1, 1), "f4"),
        lambda net, x: net.cast(x, float) * np.float64(0.1),
        lambda net, x: net.gather(x, range(2), 1),
        lambda net, x: net.constant([[2**63]], np.uint64),
        lambda net, x: net.quantize(x, sartor.Quantization(np.float32(0.3), 0), np.uint8),
        lambda net, x: net.relu(x, name='"\0\ud800'),
    ],
)
def test_arguments_of_every_kind(build):
    net = network(build, X)
    assert_alike(net, network_bytes(net), [X])


def test_what_the_caller_changes_later_is_not_saved():
    offsets, axes = pickle.loads(pickle.dumps(np.ones((200, 1, 4), "f4"))), [2, 1, 0]
    view = offsets.view()
    view.flags.writeable = False
    net = network(lambda net, x: net.transpose(x + view, axes), X)
    offsets[:], axes[:] = 5, [0, 1, 2]
    for source in (net, network_bytes(net)):
        assert_same(load(source).run(X).values(), [(X + np.ones_like(offsets)).T])


def test_the_bytes_of_a_network_without_outputs():
    net = sartor.Network()
    net.relu(net.input("x", (None, 4)), name="inner")
    assert_alike(net, network_bytes(net), [X], outputs=["inner"])
    with pytest.raises(sartor.SartorError, match="no outputs"):
        load(network_bytes(net))


def test_a_failed_call_is_not_saved():
    def build(net, x):
        with pytest.raises(ModelError):
            net.matmul(x, floats(3, 3))
        return x - 1

    net = network(build, X)
    assert_alike(net, network_bytes(net), [X])


def test_weights_are_held_once_and_stored_once():
    weights = floats(400, 4)
    net = network(lambda net, x: x[0] * weights + weights, X)
    assert weights.nbytes < len(network_bytes(net)) < 1.5 * weights.nbytes
    (held,) = [each for each in net._calls[2].args if isinstance(each, np.ndarray)]
    assert any(v.constant and v.constant.array() is held for v in net._values.values())
    gc.disable()
    try:
        watched = weakref.ref(net)
        del net
        assert watched() is None
    finally:
        gc.enable()


def test_what_cannot_be_saved_leaves_the_earlier_file(tmp_path, monkeypatch):
    path, net = tmp_path / "m.sartor", network(lambda net, x: -x, X)
    path.write_text("earlier")
    with pytest.raises(UnsupportedError, match=r"apply 'own': Elu is not among"):
        sartor.save(network(lambda net, x: net.apply(ops.Elu(), x, name="own"), X), path)
    with pytest.raises(ModelError, match="no outputs"):
        sartor.save(sartor.Network(), path)
    with pytest.raises(InputError, match="takes a Network, not Model"):
        sartor.save(load(net), path)
    with pytest.raises(InputError, match=r"cannot write .*No such file"):
        sartor.save(net, tmp_path / "absent" / "m.sartor")
    with pytest.raises(InputError, match="Is a directory"):
        sartor.save(net, tmp_path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        sartor.save(net, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_external_data_moves_into_the_file(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = onnx_model(nodes, {"x": X}, weights={"w": (weights := floats(4, 300))})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    assert_same(load(convert(tmp_path / "m.onnx")).run(X).values(), [X @ weights])


def test_operators_of_the_users_own_are_kept():
    with pytest.warns(UserWarning, match=r"lacks my\.Stack"):
        stored = convert(data := test_own_operators.onnx_file())
    operator = Operator(test_own_operators.stack, test_own_operators.stack_outputs)
    assert_alike(data, stored, [X[0]], operators={"my.Stack": operator})

    writer = Writer()
    data = writer.finish(writer.operator("It's", [writer.input("x", (4,))], [np.float32], b"abc"))
    with pytest.warns(UserWarning, match="It's"):
        stored = convert(data)
    operator = Operator(lambda x, options: x + len(options), [((4,), np.float32)])
    assert_same(load(stored, operators={"It's": operator}).run(X[0]).values(), [X[0] + 3])


def test_what_would_be_lost_is_refused():
    words = helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"a"])
    nodes = [helper.make_node("Lookup", ["x"], ["y"], domain="my", words=words)]
    with pytest.raises(UnsupportedError, match=r"my\.Lookup with string tensors"):
        convert(onnx_model(nodes, {"x": X}).SerializeToString())

    writer = Writer()
    other = writer.subgraph()
    other.outputs = other.operator("SKIP_GRAM", [other.input("text", (1,), "STRING")], ["STRING"])
    data = writer.finish([writer.input("x", (4,))], signatures={"text": other.index})
    with pytest.raises(UnsupportedError, match="SKIP_GRAM"):
        convert(data)
