"""Many callers at once, and the workers that they share."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sartor
from sartor.backends.cpu.runner import thread_pool
from sartor.runtime.execution import arena_pool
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
from tests.runtime.test_model import network

X = noise(2)


@pytest.fixture
def two_arenas(monkeypatch):
    monkeypatch.setattr(arena_pool, "most_at_once", lambda: 2)


@pytest.fixture
def memories(monkeypatch):
    """All that are alive."""
    alive, make = weakref.WeakSet(), arena_pool.WorkingMemory

    def made():
        alive.add(memory := make())
        return memory

    monkeypatch.setattr(arena_pool, "WorkingMemory", made)
    return alive


def test_models_at_once_give_the_bits_of_running_alone(two_arenas, memories):
    first, second = sartor.load(network(), threads=2), sartor.load(one_node("Relu"), threads=2)
    jobs = [(first, noise(1, 3, 40 + n % 3, 50, seed=n)) for n in range(9)]
    jobs += [(second, WIDE + n / 9) for n in range(7)]
    alone = [model.run(x)["y"] for model, x in jobs]

    def caller(start):
        for number in (each % len(jobs) for each in range(start, start + 40)):
            model, x = jobs[number]
            assert np.array_equal(model.run(x)["y"], alone[number])

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(0, 16, 2)))
    assert len(memories) <= 4


def test_callers_beyond_the_bound_wait_in_order(two_arenas, memories, monkeypatch):
    monkeypatch.setattr(arena_pool, "STALL_SECONDS", PATIENCE)
    order, turns = [], threading.Semaphore(0)

    def note():
        order.append(threading.current_thread())
        assert turns.acquire(timeout=PATIENCE)

    model = calling(note)
    callers = [threading.Thread(target=model.run, args=[X]) for _ in range(10)]
    for count, each in enumerate(callers, 1):
        each.start()
        eventually(lambda n=count: len(order) + len(model._engine.arena_pool._waiting) == n)
    assert len(order) == 2
    for count in range(3, 13):
        turns.release()
        eventually(lambda n=count: len(order) == min(n, 10))
    for each in callers:
        each.join()
    assert (order, len(memories)) == (callers, 2)


def test_runs_within_runs_never_wait_and_leave_no_arenas(two_arenas, memories, monkeypatch):
    monkeypatch.setattr(arena_pool, "STALL_SECONDS", 10 * PATIENCE)
    depth, together = threading.local(), threading.Barrier(2)

    def descend():
        depth.now = getattr(depth, "now", 0) + 1
        together.wait(PATIENCE)
        if depth.now < 7:
            models[depth.now % 2].run(X)

    models = [calling(descend), calling(descend)]
    for future in [model.run_async(X) for model in models]:
        assert np.array_equal(future.result(PATIENCE)["y"], X)
    assert len(memories) <= 4


def test_a_callback_may_wait_for_a_run_on_another_thread(two_arenas, memories, monkeypatch):
    monkeypatch.setattr(arena_pool, "STALL_SECONDS", 0.01)
    remaining = [None] * 4

    def hand_on(_):
        if remaining:
            remaining.pop()
            with ThreadPoolExecutor(1) as other:
                other.submit(model.run, X).result(PATIENCE)

    model = sartor.load(one_node("Neg", (2,)), backends=["reference"], debug=hand_on)
    assert np.array_equal(model.run(X)["y"], -X)
    assert (remaining, len(memories)) == ([], 2)


def test_a_failed_run_passes_its_arena_on(two_arenas, monkeypatch):
    monkeypatch.setattr(arena_pool, "STALL_SECONDS", 10 * PATIENCE)
    gate = Gate()
    model = calling(lambda: (gate(), 1 / 0))
    with ThreadPoolExecutor(5) as callers:
        futures = [callers.submit(model.run, X) for _ in range(5)]
        eventually(lambda: len(model._engine.arena_pool._waiting) == 3)
        gate.open.set()
        assert all(each.exception(PATIENCE) for each in futures)


@needs_proc
@needs_two_cores
def test_models_share_workers_which_sleep_when_idle(own_workers):
    before = threads()
    models = [sartor.load(one_node(op), threads=2) for op in ("Relu", "Neg")]
    (worker,) = threads() - before
    for model in models:
        model.run(WIDE)
    task = Path(f"/proc/self/task/{worker}")
    assert (task / "comm").read_text() == "sartor-1\n"
    eventually(lambda: "State:\tS" in (task / "status").read_text())


@needs_two_cores
def test_a_worker_that_the_system_refuses_is_done_without(own_workers, monkeypatch):
    monkeypatch.setattr(thread_pool._libc(), "pthread_create", lambda *_: 11)
    with sartor.load(one_node("Neg"), threads=2) as model:
        assert np.array_equal(model.run(WIDE)["y"], -WIDE)


def test_a_run_that_another_of_other_shapes_overtakes_leaves_no_wrong_sizes(monkeypatch):
    builder = sartor.Network()
    builder.output(builder.relu(builder.input("x", (None,))), "y")
    model, short, long = sartor.load(builder), noise(3), noise(40) + 2
    model.run(short)
    attempt = model._engine._attempt

    def overtaken(*arguments):
        monkeypatch.undo()
        run = attempt(*arguments)
        model.run(long)
        return run

    monkeypatch.setattr(model._engine, "_attempt", overtaken)
    model._engine.run(short, None, model._engine.state, None)
    np.testing.assert_array_equal(model.run(long + 1)["y"], long + 1)
