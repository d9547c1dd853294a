"""The soak's trials run, and it sees what leaks."""

import contextlib

import pytest

from tools import soak


@pytest.mark.parametrize("work", [soak.inferences, soak.loads, soak.shapes])
def test_each_kind_of_trial_takes_its_steps(work):
    with work("reference") as step:
        assert not any(map(step, range(8)))  # a true result would end a caller's share early


def test_a_leak_is_seen(monkeypatch, tmp_path):
    for name in ("SARTOR_CACHE", "SARTOR_CACHE_SIZE"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(soak.gc, "collect", lambda: None)  # it is slow among the tests' objects

    @contextlib.contextmanager
    def leaking(_):
        with contextlib.ExitStack() as files:
            yield lambda n: not files.enter_context((tmp_path / str(n)).open("w"))

    _, more = soak.growth(soak.Trial(leaking, 100, "cpu", has_cache=False))
    assert more.files > 20 > soak.ALLOWED.files
