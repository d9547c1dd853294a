from tests.runtime.conftest import backend_name

__all__ = ["backend_name"]
