"""The process's threads for inferences that callers do not wait for."""

from __future__ import annotations

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from sartor.support.cores import usable_cores

_starting = threading.Lock()


@functools.cache
def _executor() -> ThreadPoolExecutor:
    # Even on one core, one inference can wait for a device while another runs.
    return ThreadPoolExecutor(max(2, usable_cores()), "sartor-run")


def executor() -> ThreadPoolExecutor:
    with _starting:
        return _executor()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_executor.cache_clear)
