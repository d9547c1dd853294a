"""The thread pool on which `Model.run_async` runs inferences."""

from __future__ import annotations

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

from sartor.runtime.execution.arena_pool import most_at_once
from sartor.support import forks

_starting = forks.lock()
_users: weakref.WeakKeyDictionary[object, ThreadPoolExecutor] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_users.clear)


def executor(user: object) -> ThreadPoolExecutor:
    """Returns the process's one executor, and keeps it alive for as long as `user` lives.

    Its threads end when the last user has been freed and the queued work is done.
    """
    with _starting:
        shared = next(iter(_users.values()), None)
        _users[user] = shared = shared or ThreadPoolExecutor(most_at_once(), "sartor-run")
        return shared
