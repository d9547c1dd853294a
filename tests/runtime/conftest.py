import weakref

import pytest

from sartor.runtime import background
from tests.targets import start_or_skip


@pytest.fixture(params=["reference", "cpu", "opencl"])
def backend_name(request):
    return start_or_skip(request.param).name


@pytest.fixture
def own_workers(monkeypatch):
    """Models that other tests have left open share no threads with this test's."""
    monkeypatch.setattr("sartor.backends.cpu.pool._pools", weakref.WeakValueDictionary())
    background._users.clear()
