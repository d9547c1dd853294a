from tests.runtime.conftest import backend_name  # noqa: F401
