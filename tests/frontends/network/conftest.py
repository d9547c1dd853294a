import pytest

from tests.targets import start_or_skip


@pytest.fixture(scope="module", params=["reference", "cpu", "opencl"])
def backend(request):
    return start_or_skip(request.param).name


@pytest.fixture(scope="module", params=["cpu", "opencl"])
def generating(request):
    return start_or_skip(request.param).name
