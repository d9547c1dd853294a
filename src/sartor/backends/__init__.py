"""The back ends, by name. Each is imported only when it is asked for."""

import pkgutil

from sartor.backends.contract import Backend, Options
from sartor.support.errors import BackendError

BUILT_IN = {
    "reference": "sartor.backends.reference:ReferenceBackend",
    "cpu": "sartor.backends.cpu:CpuBackend",
    "opencl": "sartor.backends.opencl:OpenClBackend",
}


def start(name: str, options: Options) -> Backend:
    if name not in BUILT_IN:
        raise BackendError(f"there is no back end {name!r}; choose from {', '.join(BUILT_IN)}")
    backend: Backend = pkgutil.resolve_name(BUILT_IN[name])(options)
    return backend
