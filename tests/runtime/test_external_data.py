"""Models with weights in other files: where those may lie, and what happens when they change."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

import sartor
from sartor import ModelError
from sartor.compat import onnxruntime as ort
from sartor.compat.onnxruntime.capi.onnxruntime_pybind11_state import Fail
from sartor.frontends.importer.side_files import SideFiles
from tests.frontends.onnx.writer import onnx_model

ONES = np.ones(2, np.float32)


@pytest.fixture(autouse=True)
def _own_cache_and_no_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path / "sartor-cache"))
    monkeypatch.setenv("SARTOR_BACKENDS", "reference")


def write_weights(folder, factor):
    (folder / "weights").write_bytes(np.float32([factor]).tobytes())


def write_model(folder, factor=3, shape=(2,), operator="Mul", location="weights"):
    """It multiplies by `factor`, which is in a file of its own."""
    nodes = [helper.make_node(operator, ["x", "w"], ["y"])]
    model = onnx_model(nodes, {"x": shape}, weights={"w": np.float32([0])})
    onnx.external_data_helper.set_external_data(weights := model.graph.initializer[0], location)
    weights.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, factor)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def load(path, **options):
    return sartor.load(path, backends=["reference"], **options)


def factor_of(model, size=2):
    return model.run(np.ones(size, np.float32))["y"][0]


CHANGES = {
    "weights": lambda folder: write_weights(folder, 5),
    "model": lambda folder: write_model(folder, operator="Add"),
    "no weights": lambda folder: (folder / "weights").unlink(),
    "no model": lambda folder: (folder / "model.onnx").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_pickle_never_takes_up_changed_files(tmp_path, change):
    model = load(write_model(tmp_path))
    pickled = pickle.dumps(model)
    assert factor_of(pickle.loads(pickled)) == 3
    CHANGES[change](tmp_path)
    named = "weights" if "weights" in change else "model.onnx"
    with pytest.raises(ModelError, match=f"cannot pickle.*{named}' has changed or gone"):
        pickle.dumps(model)
    with pytest.raises(ModelError, match=f"cannot load.*{named}' has changed or gone"):
        pickle.loads(pickled)
    write_model(tmp_path)
    assert factor_of(pickle.loads(pickled)) == 3


def test_a_pickle_has_the_options_as_they_were_given(tmp_path):
    shapes = {"x": [2]}
    model = load(write_model(tmp_path, shape=["n"]), shapes=shapes)
    shapes["x"][0] = 9
    assert pickle.loads(pickle.dumps(model)).inputs[0].shape == (2,)


@pytest.mark.parametrize("change", CHANGES)
def test_a_loaded_model_keeps_its_weights_for_new_shapes(tmp_path, change):
    path = write_model(tmp_path, shape=["n"])
    cold, warm = load(path), load(path)
    CHANGES[change](tmp_path)
    assert [factor_of(cold, 4), factor_of(warm, 5)] == [3, 3]


@pytest.mark.parametrize("is_warm", [False, True])
def test_weights_that_change_during_a_load_do_not_reach_the_cache(tmp_path, monkeypatch, is_warm):
    path, digests = write_model(tmp_path, shape=["n"]), SideFiles.digests
    if is_warm:
        load(path)

    def interrupted(*arguments):
        found = digests(*arguments)
        write_weights(tmp_path, 5)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(SideFiles, "digests", interrupted)
        assert factor_of(load(path)) == 3
    assert factor_of(load(path)) == 5
    write_weights(tmp_path, 3)
    assert factor_of(load(path)) == 3


@pytest.mark.parametrize("shape", [None, ()])
def test_a_session_does_not_load_other_weights_for_a_new_rank(tmp_path, shape):
    session = ort.InferenceSession(write_model(tmp_path, shape=shape))
    write_weights(tmp_path, 5)
    with pytest.raises(Fail, match="weights' has changed or gone"):
        session.run(None, {"x": ONES})


def optimised_to(target, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(path, options)


@pytest.mark.parametrize("name", ["own/model.onnx", "own/copy.onnx", "copy.onnx"])
def test_the_optimised_file_loads_with_its_weights(tmp_path, name):
    optimised_to(tmp_path / name, path := write_model(tmp_path / "own"))
    assert [factor_of(load(tmp_path / name)), factor_of(load(path))] == [3, 3]


@pytest.mark.parametrize("name", ["weights", "link"])
def test_the_optimised_file_does_not_replace_the_weights(tmp_path, name):
    path = write_model(tmp_path)
    (tmp_path / "link").symlink_to("weights")
    with pytest.raises(Fail, match="holds the model's weights"):
        optimised_to(tmp_path / name, path)
    assert factor_of(load(path)) == 3


def test_no_optimised_file_is_written_if_the_weights_do_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("sartor.compat.onnxruntime.model_copy._MOST_BYTES", 10)
    with pytest.raises(Fail, match="does not fit into one file"):
        optimised_to(tmp_path / "copy.onnx", write_model(tmp_path / "own"))
    assert not (tmp_path / "copy.onnx").exists()


def move_behind_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(target)


def in_hub_cache(cache, subfolder="", **options):
    """The layout of the Hugging Face cache. Gives the model's path and the folder of blobs."""
    repository = cache / "models--someone--model"
    path = write_model(repository / "snapshots" / "revision" / subfolder, **options)
    move_behind_link(path, repository / "blobs" / "first")
    move_behind_link(path.with_name("weights"), repository / "blobs" / "second")
    return path, repository / "blobs"


@pytest.mark.parametrize("subfolder", ["", "onnx/small"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_model_in_the_hubs_cache_loads_by_every_way(tmp_path, subfolder, is_shared):
    path, blobs = in_hub_cache(tmp_path, subfolder)
    if is_shared:
        move_behind_link(blobs / "second", tmp_path / "blobs" / "ab" / "abcd")
        (tmp_path / "blobs" / ".huggingface-shared-blobs").touch()
    assert factor_of(model := load(path)) == 3
    assert factor_of(pickle.loads(pickle.dumps(model))) == 3
    assert ort.InferenceSession(path).run(None, {"x": ONES})[0][0] == 3
    (tmp_path / "shortcut").symlink_to(path.parent)
    assert factor_of(load(tmp_path / "shortcut" / "model.onnx")) == 3
    write_weights(path.parent, 5)
    assert factor_of(load(path)) == 5  # the disk cache's key follows the blob


@pytest.mark.parametrize(
    "target", ["secret", "blobs/ab/unmarked", "other/blobs/second", "models--someone--model/secret"]
)
def test_a_link_that_leads_elsewhere_is_refused(tmp_path, target):
    path, blobs = in_hub_cache(tmp_path)
    move_behind_link(blobs / "second", tmp_path / target)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path)


def test_a_blob_is_reached_only_by_a_link_of_the_snapshot(tmp_path):
    path, _ = in_hub_cache(tmp_path, location="../../blobs/second")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path)


def test_a_folder_of_blobs_that_is_itself_a_link_is_refused(tmp_path):
    path, blobs = in_hub_cache(tmp_path)
    move_behind_link(blobs, tmp_path / "private")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path)
