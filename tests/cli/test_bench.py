import re
import sys
from concurrent.futures import BrokenExecutor

import numpy as np
import pytest

from sartor.tools.bench import report

REFERENCE = ("--backends", "reference")


def test_it_makes_up_a_batch_of_one(sartor, write_model):
    done = sartor("bench", write_model(["N", 8], "Relu"), "--runs", 4, "--threads", 1)
    assert "noise, float32[1, 8]" in done.out
    *_, headings, figures = done.out.splitlines()
    assert headings.split()[-6:] == ["min", "median", "p90", "p99", "max", "runs/s"]
    assert re.fullmatch(r"cpu,reference +1 +4( +[\d.]+ m?s){5} +[\d.]+", figures)


def test_it_takes_other_open_sizes_from_a_file_or_a_flag(sartor, write_model, write_array):
    arguments = ["bench", write_model([1, "T"], "Relu"), "--runs", 1, *REFERENCE]
    assert sartor(*arguments).is_refusal("float32[1, T]", "give a file")
    assert "float32[1, 5]" in sartor(*arguments, write_array("x.npy", np.ones((1, 5)))).out
    assert "float32[1, 6]" in sartor(*arguments, "--shape", "1,6").out


def test_the_figures_follow_the_clock(sartor, write_model, monkeypatch):
    monkeypatch.setattr(report, "_latencies", lambda *_: [n / 1000 for n in range(101)])
    [found] = sartor("bench", write_model([8]), *REFERENCE, "--json").json["configurations"]
    expected = {"min": 0, "median": 0.05, "p90": 0.09, "p99": 0.099, "max": 0.1}
    assert found["latency_seconds"] == pytest.approx(expected)
    assert (found["runs"], found["runs_per_second"]) == (101, pytest.approx(20))


def test_each_configuration_has_a_process_and_may_fail_alone(sartor, write_model):
    ballast = np.ones(300 << 20, np.uint8)
    flags = ["--backends", "npu", *REFERENCE, "--runs", 2, "--json"]
    done = sartor("bench", write_model([8], "Relu"), *flags)
    failed, measured = done.json["configurations"]
    assert done.is_refusal("no back end 'npu'")
    assert "no back end 'npu'" in failed["error"]
    assert (measured["runs"], measured["layers"]) == (2, {"reference": 1})
    if sys.platform == "linux":
        assert 0 < measured["resident_bytes"] <= measured["peak_resident_bytes"] < ballast.nbytes


def test_back_ends_meet_thread_counts_and_a_crash_is_reported(sartor, write_model, monkeypatch):
    def dies(*arguments):
        raise BrokenExecutor

    monkeypatch.setattr(report, "ProcessPoolExecutor", dies)
    monkeypatch.setattr("sartor.runtime.options.most_threads", lambda: 4)
    flags = ["--backends", "cpu", *REFERENCE, "--threads", "1,2", "--threads", "8,9", "--json"]
    done = sartor("bench", write_model([8]), *flags)
    asked = [(*each["backends"], each["threads"]) for each in done.json["configurations"]]
    assert asked == [("cpu", 1), ("cpu", 2), ("cpu", 4), ("reference", None)]
    assert (done.status, done.err.count("its process died")) == (1, 4)
    assert "only 4 thread(s) can run at once" in done.err


def test_thread_counts_are_checked(sartor, write_model):
    assert sartor("bench", write_model([8]), "--threads", "1,0").is_refusal("1 or more")
    assert sartor("bench", "m.onnx", "--threads", "many").status == 2
