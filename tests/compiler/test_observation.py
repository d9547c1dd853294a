"""The debug callback and the profiler, on whole models."""

import time

import numpy as np
import pytest

import sartor
from sartor import InputError, Phase, Profiler, ops
from sartor.ir import apply, apply_all, constant
from tests.graphs import F32, assert_close, sliding
from tests.runtime.models import Wired, noise

X, WEIGHTS = noise(1, 12, 12, 8), noise(3, 3, 8, 8, seed=1)
CONV = ops.Conv(sliding())


def _wire(x):
    padded = apply(ops.Pad(((0, 0), (1, 1), (1, 1), (0, 0))), x, name="pad")
    sums = apply(CONV, padded, constant(WEIGHTS), name="conv")
    active = apply(ops.Clamp(), sums, name="relu")
    left, right = apply_all(ops.Split.along(active.shape, 3, (4, 4)), active, name="split")
    y = apply(ops.Softmax(3), apply(ops.PRelu(), left, right, name="prelu"), name="y")
    return {"pad": padded, "conv": sums, "relu": active, "left": left, "right": right, "y": y}


PARSED = Wired(_wire, x=X.shape)


def test_the_debug_callback_gets_every_layer_unfused(backend_name):
    seen, profiler = [], Profiler()
    model = sartor.load(PARSED, backends=[backend_name], debug=seen.append, profiler=profiler)
    result = model.run(X)["y"]
    assert [(each.name, each.op, each.slot) for each in seen] == [
        ("pad", "Pad", 0),
        ("conv", "Conv", 0),
        ("relu", "Relu", 0),
        ("split", "Split", 0),
        ("split", "Split", 1),
        ("prelu", "PRelu", 0),
        ("y", "Softmax", 0),
    ]
    expected = Wired(_wire, ("pad", "conv", "relu", "left", "right"), x=X.shape).expected(X)
    for output, wanted in zip(seen, expected, strict=False):
        assert_close(output.array, wanted)
    np.testing.assert_array_equal(seen[-1].array, result)
    assert len({each.guid for each in seen}) == 6
    names = {
        event.workload.guid: event.workload.name for event in profiler.events if event.workload
    }
    assert all(names[each.guid] == each.name for each in seen)


def test_a_callback_cannot_spoil_a_run_and_its_error_leaves_the_model_usable(backend_name):
    errors = [KeyError("stop")]

    def callback(output):
        output.array[...] = np.nan
        if errors:
            raise errors.pop()

    model = sartor.load(PARSED, backends=[backend_name], debug=callback)
    with pytest.raises(KeyError):
        model.run(X)
    assert_close(model.run(X)["y"], *PARSED.expected(X))


def test_each_workload_has_an_event_for_each_phase(backend_name):
    profiler = Profiler()
    model = sartor.load(PARSED, backends=[backend_name], profiler=profiler)
    assert_close(model.run(X)["y"], *PARSED.expected(X))
    events = [e for e in profiler.events if e.workload and e.workload.op != "Transfer"]
    infos = [[event.workload for event in events if event.phase is phase] for phase in Phase]
    assert infos[0] == infos[1] == infos[2]
    assert [(each.name, each.backend) for each in infos[0]] == [
        (each.name, each.backend) for each in model.placement
    ]
    conv = infos[0][0]
    assert conv.descriptor == ops.Conv(sliding(pad=1))
    assert [(each.shape, each.dtype) for each in conv.inputs] == [
        (X.shape, F32),
        (WEIGHTS.shape, F32),
    ]
    assert conv.fused == (() if backend_name == "reference" else (conv.descriptor, ops.Clamp()))
    assert {event.phase for event in profiler.events if event.workload is None} == set(Phase)


def test_the_events_of_a_run_lie_in_order_inside_it(backend_name):
    model = sartor.load(PARSED, backends=[backend_name])
    model.profiler = profiler = Profiler()
    before = time.monotonic_ns()
    model.run(X)
    after = time.monotonic_ns()
    *parts, whole = profiler.events
    assert {event.inference for event in parts} == {whole.inference}
    times = [t for event in parts for t in (event.start_ns, event.start_ns + event.duration_ns)]
    times = [before, whole.start_ns, *times, whole.start_ns + whole.duration_ns, after]
    assert times == sorted(times)
    by_op = {event.workload.op: event for event in parts}
    assert by_op["Conv"].duration_ns > 0
    assert backend_name == "reference" or by_op["Split"].duration_ns == 0  # it launches nothing
    if backend_name == "opencl":
        assert 0 < by_op["Conv"].device_ns < whole.device_ns <= whole.duration_ns
    else:
        assert whole.device_ns is None


def test_a_profiler_that_is_off_reads_no_clock(backend_name, monkeypatch):
    profiler = Profiler()
    model = sartor.load(PARSED, backends=[backend_name], profiler=profiler)
    model.run(X)
    model.profiler = None
    profiler.clear()
    monkeypatch.setattr(time, "monotonic_ns", lambda: pytest.fail("it read the clock"))
    assert_close(model.run(X)["y"], *PARSED.expected(X))
    assert profiler.events == ()


def test_a_profiler_keeps_only_the_latest_events():
    profiler = Profiler(capacity=3)
    sartor.load(PARSED, profiler=profiler).run(X)
    assert [event.phase for event in profiler.events] == [Phase.EXECUTE] * 3


@pytest.mark.parametrize("option", ["debug", "profiler"])
def test_a_wrong_observer_is_refused(option):
    with pytest.raises(InputError, match=f"{option} must be"):
        sartor.load(PARSED, **{option: True})
