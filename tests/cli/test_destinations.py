"""No command replaces a file that it reads, or removes one that it did not write."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from sartor.support import cache

COMMANDS = {
    "run m.onnx x.npy --labels labels -o {}": "m.onnx weights x.npy labels",
    "run m.onnx x=x.npy -o {}": "x.npy",
    "convert m.onnx -o {}": "m.onnx weights",
    "profile m.onnx x.npy --trace {}": "m.onnx weights x.npy",
    "profile m.onnx --armnn {}": "weights",
    "execute-network -m m.onnx -d x.npy -C y.txt -w {}": "m.onnx weights x.npy y.txt",
}


@pytest.fixture(autouse=True)
def _files(_in_scratch_folder):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = parser.parse_model(header + "g(float[2] x) => (float[2] y) {y = Add(x, w)}")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.save("x.npy", np.float32([3, 4]))
    Path("labels").write_text("a\nb\n")
    Path("y.txt").write_text("4 6")


def contents():
    return {each: each.read_bytes() for each in Path().iterdir() if each.is_file()}


@pytest.mark.parametrize(
    ("command", "source"), [(key, each) for key in COMMANDS for each in COMMANDS[key].split()]
)
def test_an_input_is_not_replaced_under_any_name(sartor, command, source):
    Path("soft.npy").symlink_to(source)
    os.link(source, "hard.npy")
    before = contents()
    for name in (source, f"../{Path.cwd().name}/{source}", "soft.npy", "hard.npy"):
        done = sartor(*command.format(name).split())
        assert done.is_refusal(f"cannot replace {name}") and not done.out
    assert contents() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_nor_through_a_folder_that_does_not_exist(sartor, command):
    Path("soft.npy").symlink_to(COMMANDS[command].split()[0])
    Path("dangling.npy").symlink_to("missing/../soft.npy")
    before = contents()
    for name in ("missing/../soft.npy", "labels/../soft.npy", "dangling.npy"):
        assert sartor(*command.format(name).split()).is_refusal(f"cannot write {name}")
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [("convert m.onnx", "m.sartor"), ("execute-network -m m.onnx -v", "m.dot")],
)
def test_nor_through_a_name_that_the_command_chooses(sartor, command, name):
    Path(name).symlink_to("weights")
    before = contents()
    assert sartor(*command.split()).is_refusal("holds the model's weights")
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "profile m.onnx --trace t --armnn t",
        "execute-network -m m.onnx -I 2 -w t,link",
        "execute-network -m m.onnx -v -w m.dot",
    ],
)
def test_two_results_do_not_share_a_file(sartor, command):
    Path("link").symlink_to("t")
    before = contents()
    assert sartor(*command.split()).is_refusal("named twice")
    assert contents() == before


def test_an_earlier_result_or_a_device_may_be_written_again(sartor):
    flags = "execute-network", "-m", "m.onnx", "-c", "CpuRef", "-w"
    assert sartor(*flags, "y.txt").status == 0
    assert Path("y.txt").read_text() == "y: 1.0 2.0 "
    assert sartor(*flags, f"{os.devnull},{os.devnull}", "-I", 2).status == 0


def test_a_batch_takes_no_weights_for_an_input(sartor):
    Path("labels").unlink()
    Path("y.txt").unlink()
    done = sartor("batch", "m.onnx", ".", "-o", "out", "--backends", "reference", "--json")
    assert (done.status, done.json["files"]) == (0, 1)


def test_the_cache_leaves_a_users_file_that_is_named_like_an_entry(sartor, monkeypatch):
    mine = Path(f"weights-{'3f' * 20}")
    mine.write_bytes(bytes(3 * cache.MAPPED_FROM))
    before = contents()
    monkeypatch.setenv("SARTOR_CACHE", str(Path.cwd()))
    monkeypatch.setenv("SARTOR_CACHE_SIZE", "2M")
    store, key = cache.current(), cache.key("weights", 1)
    assert store.write(key, [bytes(cache.MAPPED_FROM + 5)])
    assert [entry.path.name for entry in store.entries()] == [key]
    assert sartor("cache", "--clear", "--json").json["bytes"] == 0
    assert contents() == before
