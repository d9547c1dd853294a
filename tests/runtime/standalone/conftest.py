import pytest

from sartor.workloads import CompileContext, MemoryManager
from tests.targets import start_or_skip


@pytest.fixture(params=["reference", "cpu", "opencl"])
def manager(request):
    return MemoryManager(CompileContext(start_or_skip(request.param).name, threads=2))
