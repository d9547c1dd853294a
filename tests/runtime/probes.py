"""Small models and probes for the tests of threads, fork, Ctrl-C and closing."""

import contextlib
import os
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import helper

import sartor
from sartor.support.cores import most_threads
from tests.frontends.onnx.writer import onnx_model

PATIENCE = 120  # seconds, after which something is taken to hang
WIDE = np.linspace(-1, 1, 1 << 18, dtype=np.float32)  # enough to share among threads

needs_two_cores = pytest.mark.skipif(most_threads() < 2, reason="there is only one core")
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it reads /proc")


def one_node(op, shape=WIDE.shape, weights=None):
    nodes = [helper.make_node(op, ["x", *(weights or ())], ["y"])]
    return onnx_model(nodes, {"x": shape}, weights=weights).SerializeToString()


def calling(function, shape=(2,), **options):
    """A model whose runs call `function`, and give their input."""

    def operator(x):
        function()
        return x

    operators = {"Mine": sartor.Operator(operator, lambda x: [(x.shape, x.dtype)])}
    return sartor.load(one_node("Mine", shape), operators=operators, **options)


class Gate:
    """Calls wait inside it until it is opened."""

    def __init__(self):
        self.entered, self.open = threading.Semaphore(0), threading.Event()

    def __call__(self, *_):
        self.entered.release()
        assert self.open.wait(PATIENCE)

    def await_caller(self):
        assert self.entered.acquire(timeout=PATIENCE)


def threads():
    return {each.id for each in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def in_child(function):
    """Calls it in a forked child, and fails if it does."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            function()
            os._exit(0)
        except BaseException:  # noqa: BLE001
            with contextlib.suppress(OSError):
                os.write(2, traceback.format_exc().encode())
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
