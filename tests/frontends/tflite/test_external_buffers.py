"""TFLite weights that lie in other files."""

import pickle

import pytest

import sartor
from sartor import LimitError, Limits, ModelError, UnsupportedError
from sartor.compat.litert import Interpreter
from sartor.frontends import read
from sartor.frontends.serialized.conversion import converted
from tests.frontends.harness import assert_same, run_sartor
from tests.frontends.tflite.newest_schema import edited, schema
from tests.frontends.tflite.quantized_cases import FLOAT
from tests.frontends.tflite.quantized_writer import F32, Case, Tensor
from tests.frontends.tflite.writer import Options

X, WEIGHTS, OFFSET = F32([1, 2, 3]), F32([10, 20, 30]), 64


def write_weights(folder, weights=WEIGHTS):
    (folder / "weights.bin").write_bytes(bytes(OFFSET) + weights.tobytes())


def model_in(folder, group="weights.bin", edit=lambda model, graph: None, **fields):
    """It adds the weights to its input. As in converters' files, the first group has no name."""

    def move_out(model, graph):
        lite = schema()
        where = {"id": 0x80000001, "group": 1, "offset": OFFSET, "length": WEIGHTS.nbytes}
        model.externalBuffers = [lite.ExternalBufferT(**where | {"packing": "unpacked"} | fields)]
        model.externalBufferGroups = [lite.ExternalBufferGroupT(), lite.ExternalBufferGroupT(group)]
        graph.tensors[1].buffer, graph.tensors[1].externalBuffer = 0, where["id"]
        edit(model, graph)

    data, _ = Case("ADD", [Tensor(X), Tensor(WEIGHTS).stored], [FLOAT], Options("Add")).write()
    write_weights(folder)
    (path := folder / "model.tflite").write_bytes(edited(data, move_out))
    return path


def test_weights_are_read_from_beside_the_model(tmp_path):
    path = model_in(tmp_path)
    assert_same(run_sartor(path, [X]), [X + WEIGHTS])
    model = pickle.loads(pickle.dumps(sartor.load(path, backends=["reference"])))
    assert_same(list(model.run(X).values()), [X + WEIGHTS])


def test_the_cache_follows_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path / "cache"))
    path = model_in(tmp_path)
    for weights in (WEIGHTS, -WEIGHTS):
        write_weights(tmp_path, weights)
        assert_same(list(sartor.load(path).run(X).values()), [X + weights])


def test_conversion_takes_the_weights_in(tmp_path):
    data = b"".join(converted(read(model_in(tmp_path))))
    assert_same(run_sartor(data, [X]), [X + WEIGHTS])


def test_the_stand_in_does_not_take_up_changed_weights(tmp_path):
    interpreter = Interpreter(str(model_in(tmp_path)))
    write_weights(tmp_path, -WEIGHTS)
    with pytest.raises(RuntimeError, match=r"weights\.bin' has changed or gone"):
        interpreter.allocate_tensors()


def test_the_stand_in_finds_them(tmp_path):
    interpreter = Interpreter(str(model_in(tmp_path)))
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, X)
    interpreter.invoke()
    assert_same([interpreter.get_tensor(1), interpreter.get_tensor(2)], [WEIGHTS, X + WEIGHTS])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"group": "absent.bin"}, "'absent.bin', but there is no such file"),
        ({"group": "../weights.bin"}, "outside the model's folder"),
        ({"group": ""}, "group 1, which names no file"),
        ({"id": 5}, "external buffer 2147483649, which the model lacks"),
        ({"offset": 2**63}, "too short"),
        ({"length": 8}, "needs 12 bytes, but has 8"),
        ({"length": 0}, "external buffer is empty"),
        ({"edit": lambda _, graph: setattr(graph.tensors[1], "buffer", 1)}, "both a buffer and"),
    ],
)
def test_what_cannot_be_resolved_is_named(tmp_path, change, cause):
    write_weights(tmp_path)
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(ModelError, match=f"'x1'.*{cause}"):
        sartor.load(model_in(folder, **change))


def test_a_model_that_comes_as_bytes_has_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        ModelError, match=r"'weights\.bin', so the model must be loaded by its path"
    ):
        sartor.load(model_in(tmp_path).read_bytes())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"packing": "tiled"}, "packed as 'tiled'"),
        ({"edit": lambda _, graph: setattr(graph, "inputs", [0, 1])}, "an input with an external"),
    ],
)
def test_other_uses_are_refused(tmp_path, change, cause):
    with pytest.raises(UnsupportedError, match=cause):
        sartor.load(model_in(tmp_path, **change))


def test_the_limits_hold_before_anything_is_read(tmp_path):
    with pytest.raises(LimitError, match="external buffer has 5000 bytes"):
        sartor.load(model_in(tmp_path, length=5000), limits=Limits(tensor_bytes=1000))
