import re

import numpy as np

from sartor import BackendError, backends
from sartor.backends.opencl import devices


def test_bench_makes_up_a_batch_of_one(sartor, write_model):
    done = sartor("bench", write_model(["N", 8], "Relu"), "--runs", 4)
    assert "noise, float32[1, 8]" in done.out
    assert re.search(r"Load: [\d.]+ m?s\nArena \(host\): [\d.]+ KiB\nLatency of 4 runs", done.out)
    assert done.out.splitlines()[-2].split() == ["min", "median", "p90", "p99", "max"]


def test_bench_takes_other_open_sizes_from_a_file(sartor, write_model, write_array):
    arguments = ["bench", write_model([1, "T"], "Relu"), "--runs", 1, "--backends", "reference"]
    assert sartor(*arguments).is_refusal("float32[1, T]", "give a file")
    assert "float32[1, 5]" in sartor(*arguments, write_array("x.npy", np.ones((1, 5)))).out


def test_devices_lists_every_back_end(sartor):
    done = sartor("devices")
    assert done.status == 0
    assert set(backends.BUILT_IN) <= {line.partition(" ")[0] for line in done.out.splitlines()}


def test_devices_says_why_a_back_end_cannot_start(sartor, monkeypatch):
    def fail(*arguments):
        raise BackendError("install a driver")

    monkeypatch.setattr(backends, "start", fail)
    monkeypatch.setattr(devices, "list_devices", fail)
    done = sartor("devices")
    assert done.status == 0
    assert re.search("opencl +cannot start: install a driver", done.out)
    assert " \n" not in done.out
