"""Closing a model, or dropping it, frees all that it holds without the cycle collector."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import parser

import sartor
from sartor.backends.cpu.llvm import jit
from tests.runtime.models import noise
from tests.runtime.probes import (
    PATIENCE,
    WIDE,
    Gate,
    calling,
    eventually,
    needs_proc,
    needs_two_cores,
    one_node,
    threads,
)

X = noise(2)
# Its second branch fits no input, so the load meets an error and goes on.
BRANCHING = parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    g (float[n] x, bool go, int64 trips) => (float[n] y) <int64[2] odd = {7, 9}> {
        t = If(go) <then_branch = a () => (float[n] p) { p = Reshape(x, odd) },
                    else_branch = b () => (float[n] q) { q = Softsign(x) }>
        y = Loop(trips, , t) <body = c (int64 i, bool on, float[n] v) => (bool on, float[n] w) {
            w = Add(v, v) }>
    }""").SerializeToString()


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["close", "drop"])
def end(request):
    """Takes a list that holds the only reference to a model."""
    return (lambda held: held[0].close()) if request.param == "close" else list.clear


def holdings(model):
    """Weak references to its programs, weights and arenas."""
    engine = model._engine
    held = [*engine.variants.loaded, *(each.executable for each in engine.variants.loaded)]
    held += [each for backend in engine.backends for each in backend.weights()]
    held += [buffer for memory in engine.arena_pool.idle for _, buffer in memory._buffers.values()]
    return [weakref.ref(each) for each in (engine, *engine.backends, *held)]


def test_programs_weights_and_arenas_go(backend_name, end):
    data = one_node("MatMul", ("n", 19), {"w": noise(19, 23)})
    held = [sartor.load(data, backends=[backend_name], profiler=sartor.Profiler())]
    held[0].run(noise(3, 19))
    with pytest.raises(sartor.InputError):
        held[0].run(noise(3, 18))
    references = holdings(held[0])
    end(held)
    assert [each() for each in references if each() is not None] == []


def test_errors_on_the_way_keep_nothing(end):
    held = [sartor.load(BRANCHING)]
    held[0].run([X, False, 2])
    with pytest.raises(sartor.InputError, match="does not take these values"):
        held[0].run([X, True, 2])
    references = holdings(held[0])
    end(held)
    assert [each() for each in references if each() is not None] == []


@needs_two_cores
def test_code_and_workers_go_with_the_last_model_that_uses_them(own_workers, end):
    before, data = threads(), one_node("Softsign", (len(WIDE) - 13,))
    first, second = ([sartor.load(data, threads=2)] for _ in range(2))
    library = weakref.ref(second[0]._engine.latest.loaded.runner._codes[0].library)
    expected = first[0].run_async(WIDE[13:]).result(PATIENCE)["y"]
    end(first)
    assert isinstance(library(), jit.Library)
    assert np.array_equal(second[0].run(WIDE[13:])["y"], expected)
    end(second)
    eventually(lambda: threads() <= before and library() is None)


@needs_proc
def test_cache_entries_take_no_descriptor_and_are_unmapped(tmp_path, monkeypatch, end):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path))
    data = one_node("MatMul", ("n", 512), {"w": noise(512, 520)})
    sartor.load(data).run(noise(2, 512))
    files = psutil.Process().num_fds()
    held = [sartor.load(data)]
    held[0].run(noise(2, 512))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 1  # the weights
    assert psutil.Process().num_fds() <= files
    held[0].run(noise(3, 512))
    end(held)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: model.run(X),
        lambda model, _: model.run_async(X),
        lambda model, _: model.prepare([(2,)]),
        lambda model, _: model.reset_state(),
        lambda model, _: model.stream(),
        lambda model, _: model.placement,
        lambda model, _: model.__enter__(),
        lambda model, _: pickle.dumps(model),
        lambda _, stream: stream.run(X),
    ],
)
def test_use_after_close_is_refused(use):
    with sartor.load(one_node("Neg", (2,)), backends=["reference"]) as model:
        stream, outputs = model.stream(), model.run(X)
    model.close()
    assert (model.inputs[0].name, outputs["y"].tolist()) == ("x", (-X).tolist())
    with pytest.raises(sartor.InputError, match="has been closed"):
        use(model, stream)


def test_runs_that_have_begun_end_as_usual():
    with calling(gate := Gate()) as model:
        futures, engine = [model.run_async(X) for _ in range(5)], weakref.ref(model._engine)
        gate.await_caller()
    gate.open.set()
    assert all(np.array_equal(each.result(PATIENCE)["y"], X) for each in futures)
    eventually(lambda: engine() is None)


def test_a_run_may_close_its_own_model():
    model = sartor.load(one_node("Neg"), threads=2, debug=lambda _: model.close())
    assert np.array_equal(model.run(WIDE)["y"], -WIDE)
