import pytest

from tests.targets import start_or_skip


@pytest.fixture(params=["reference", "cpu", "opencl"])
def backend_name(request):
    return start_or_skip(request.param).name
