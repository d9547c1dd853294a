"""Runs a batch on a Dask cluster. Files and outputs travel, so the workers need no shared disk."""

import functools
import hashlib
import pickle
import socket
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any

from sartor import BackendError, InputError, SartorError
from sartor.tools import terminal
from sartor.tools.batch.finding import Item
from sartor.tools.batch.job import Job, Outcome, contents

try:
    import distributed
except ImportError:
    raise BackendError("--scheduler needs Dask: pip install 'sartor[dask]'") from None

_AHEAD = 3  # files on their way, for each thread of the workers
_loading = threading.Lock()


class _Carrier(distributed.WorkerPlugin):
    """The scheduler hands a plugin to every worker, also to those that join or restart later."""

    def __init__(self, job: Job) -> None:
        self._pickled = pickle.dumps(job)

    @functools.cached_property
    def job(self) -> Job:
        """A task loads it, so that a failure reaches the client as that task's."""
        job: Job = pickle.loads(self._pickled)
        return job


def _run(plugin: str, path: str, data: bytes) -> Outcome:
    carrier: Any = distributed.get_worker().plugins[plugin]
    with _loading:
        job: Job = carrier.job
    return job.run(Path(path), data)


def run_there(
    address: str, job: Job, items: Sequence[Item], destination: str
) -> Generator[tuple[Item, Outcome]]:
    """In the order in which they finish."""
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError("--scheduler takes an address, such as tcp://host:8786")
    if not items:
        return
    try:
        client: Any = distributed.Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    # A restart has the same name, and so replaces the plugin that a killed batch left behind.
    owner = ascii((socket.gethostname(), destination)).encode()
    plugin = f"sartor-{hashlib.sha256(owner).hexdigest()[:16]}"
    try:
        with client:
            try:
                client.register_plugin(_Carrier(job), name=plugin)
                yield from _outcomes(client, plugin, items)
            finally:
                with suppress(OSError, ValueError, RuntimeError, CancelledError):
                    client.unregister_worker_plugin(plugin)
    except SartorError:
        raise
    except Exception as error:  # whatever a worker raised comes back as it was
        cause = f"{type(error).__name__}: {error}"
        raise BackendError(f"the Dask cluster at {address} failed with {cause}") from error


def _outcomes(client: Any, plugin: str, items: Sequence[Item]) -> Iterator[tuple[Item, Outcome]]:
    if not client.nthreads():
        terminal.warn("the cluster has no workers yet; waiting for one")
        client.wait_for_workers(1)
    running: dict[Any, Item] = {}
    finished: Any = distributed.as_completed(loop=client.loop)  # type: ignore[no-untyped-call]
    most = 0

    def next_outcome() -> tuple[Item, Outcome]:
        item = running.pop(future := next(finished))
        try:
            return item, future.result()
        except distributed.KilledWorker:
            return item, f"workers died each time that they ran {item.path}"

    for number, item in enumerate(items):
        if number % 64 == 0:  # workers come and go
            most = _AHEAD * max(sum(client.nthreads().values()), 1)
        if isinstance(data := contents(item), str):
            yield item, data
            continue
        future = client.submit(_run, plugin, str(item.path), data, pure=False)
        running[future] = item
        finished.add(future)
        while len(running) >= most:
            yield next_outcome()
    while running:
        yield next_outcome()
