import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from sartor.tools.profile.roofline import Roofline
from tests.frontends.onnx.writer import onnx_model
from tests.targets import start_or_skip

NAME = "[red]product\x1b[2J"


@pytest.fixture
def model():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], name=NAME),
        helper.make_node("Softmax", ["a"], ["y"], name="last"),
    ]
    weights = {"w": np.ones((64, 32), np.float32)}
    onnx.save(onnx_model(nodes, {"x": (16, 64)}, weights=weights), "m.onnx")
    return "m.onnx"


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr(Roofline, "peak", lambda *_: 1e9)
    monkeypatch.setattr(Roofline, "bandwidth", lambda *_: 2e9)


def test_work_is_counted_at_a_size_that_comes_from_data(sartor, write_array, known_ceilings):
    nodes = [
        helper.make_node("Compress", ["x", "keep"], ["rows"], axis=0),
        helper.make_node("MatMul", ["rows", "w"], ["y"]),
    ]
    inputs, weights = {"x": (16, 8), "keep": np.ones(16, bool)}, {"w": np.ones((8, 4), np.float32)}
    onnx.save(onnx_model(nodes, inputs, weights=weights), "m.onnx")
    file = write_array("keep.npy", np.arange(16) < 3, bool)
    found = sartor("profile", "m.onnx", f"keep={file}", "--runs", 1, "--json").json
    assert found["multiply_adds"] == 3 * 8 * 4


def test_shares_are_of_the_ceiling_that_binds(sartor, model, known_ceilings):
    found = sartor("profile", model, "--runs", 3, "--json").json
    product, last = found["layers"]
    assert (product["name"], product["arithmetic"]) == (NAME, "float32")
    assert product["multiply_adds"] == 16 * 64 * 32
    assert product["moved_bytes"] == 4 * (16 * 64 + 64 * 32 + 16 * 32)
    assert product["share_of_peak"] == pytest.approx(16 * 64 * 32 / 1e9 / product["seconds"])
    assert (product["share_of_bandwidth"], last["share_of_peak"]) == (None, None)
    assert last["share_of_bandwidth"] == pytest.approx(2 * 4 * 16 * 32 / 2e9 / last["seconds"])
    assert found["runs"] == 3


@pytest.mark.parametrize("peak", [1.0, 1e18])
def test_a_share_past_the_peak_has_a_footnote(sartor, model, known_ceilings, monkeypatch, peak):
    monkeypatch.setattr(Roofline, "peak", lambda *_: peak)
    assert ("Winograd" in sartor("profile", model, "--runs", 1).out) == (peak == 1)


def test_it_measures_the_device_and_names_stay_text(sartor, model):
    done = sartor("profile", model, "--runs", 2, "--threads", 1)
    assert r"[red]product\x1b[2J" in done.out
    assert "multiply-adds a second in float32" in done.out
    assert "GiB a second" in done.out


def test_the_reference_has_times_and_no_ceilings(sartor, model):
    found = sartor("profile", model, "--backends", "reference", "--top", 1, "--json").json
    [slowest] = found["layers"]
    assert slowest["seconds"] == max(found["seconds_by_op"].values())
    assert (slowest["share_of_peak"], found["devices"][0]["peaks"]) == (None, {})


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_a_traces_events_nest_on_every_track(sartor, model, known_ceilings, backend):
    start_or_skip(backend)
    sartor("profile", model, "--backends", backend, "--runs", 3, "--trace", "t.json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = [each for each in events if each["ph"] == "X"]
    layers = [each["name"] for each in spans if tracks[each["tid"]] == backend]
    assert layers == ["MatMul", "Softmax"] * 3
    for a, b in itertools.combinations(spans, 2):
        end = a["ts"] + a["dur"]
        assert a["tid"] != b["tid"] or end <= b["ts"] or b["ts"] + b["dur"] <= end


def test_it_writes_arm_nns_form(sartor, model, known_ceilings):
    sartor("profile", model, "--runs", 2, "--armnn", "a.json")
    execute = json.loads(Path("a.json").read_text())["ArmNN"]["inference_measurements_#1"]
    product = execute["Execute_#2"]["NeonMatMulWorkload_Execute_#3"]
    assert len(product["Wall clock time_#3"]["raw"]) == 2


def test_a_file_that_cannot_be_written_is_named(sartor, model):
    done = sartor("profile", model, "--backends", "reference", "--runs", 1, "--trace", "no/t.json")
    assert done.is_refusal("cannot write no/t.json")
