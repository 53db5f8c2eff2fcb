"""Running tasks on a Dask cluster. Workers send their results back, so they need no shared file system."""

import collections
import itertools
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from gtdjax.engine import devices
from gtdjax.engine.job import Job
from gtdjax.engine.runner import Piece, Runner
from gtdjax.engine.threads import Bar
from gtdjax.engine.tiling import Tiling
from gtdjax.simulation import tasks
from gtdjax.simulation.tasks import Progress, Task

TASKS_PER_THREAD = 3


@runtime_checkable
class Client(Protocol):
    """What is used of a ``dask.distributed.Client``. Dask is optional, so its futures have no type here."""

    def submit(self, function: Callable[..., object], /, *arguments: object, **options: object) -> Any: ...

    def nthreads(self) -> dict[str, int]: ...

    def cancel(self, futures: list[object], /) -> None: ...


def check_client(client: object) -> None:
    if not isinstance(client, Client):
        raise ValueError(f"client must be a dask.distributed.Client; got {repr(client)[:80]}")


def _threads(client: Client) -> int:
    return max(1, sum(client.nthreads().values()))


def worker_tiling(client: Client, job: Job) -> Tiling:
    """The tiling that suits the workers, whose devices may differ from this machine's."""
    device = client.submit(_describe_worker, pure=False).result()
    return devices.tiling_for(job, _threads(client), *device)


def _describe_worker() -> tuple[str, int]:
    return devices.describe(devices.workers()[0])


def run(client: Client, todo: list[Task], bar: Bar) -> None:
    """A task runs for a few seconds at a time, so that little is lost with a worker or with this process."""
    from distributed import as_completed

    # As the result of a task, a job can be made again if every worker that holds it dies.
    runners = {id(task.runner): task.runner for task in todo}
    jobs = {
        key: client.submit(_Shipment, runner.job, runner.tiling, _code_of(runner), key=f"gtdjax-job-{uuid.uuid4()}")
        for key, runner in runners.items()
    }
    queue, running, finished = collections.deque(todo), {}, as_completed()

    def submit(task: Task, checkpoint: bytes | None, updates: int) -> None:
        future = client.submit(
            _advance, jobs[id(task.runner)], task.piece, checkpoint, key=f"gtdjax-piece-{uuid.uuid4()}"
        )
        running[future] = task, updates
        finished.add(future)

    try:
        while queue or running:
            for _ in range(min(len(queue), TASKS_PER_THREAD * _threads(client) - len(running))):
                task = queue.popleft()
                submit(task, task.sink.checkpoint(), 0)
            future = next(finished)
            (task, before), (outcome, updates) = running.pop(future), future.result()
            bar.update(updates - before)
            if isinstance(outcome, bytes):
                submit(task, outcome, updates)
                task.sink.keep(outcome)
            else:
                task.sink.finish(outcome)
    finally:
        client.cancel([*running, *jobs.values()])


class _Shipment:
    """A job on a worker. It compiles there, once for all the worker's threads."""

    def __init__(self, job: Job, tiling: Tiling, code: tuple[str, str]) -> None:
        self.job = job
        self.tiling = tiling
        self.code = code
        self._runner: Runner | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Shipment, (self.job, self.tiling, self.code)

    def runner(self) -> Runner:
        with _compiling:
            self._runner = self._runner or self._checked_runner()
            return self._runner

    def _checked_runner(self) -> Runner:
        runner = Runner(self.job, devices.plan(self.job, devices.workers(), self.tiling))
        release, digest = _code_of(runner)
        if release == self.code[0] and digest != self.code[1]:
            raise ValueError(
                "a worker's copy of your code computes something else than the client's: a module that it imports, or "
                "a global in one, differs. Restart the workers, and make any value that you change a field of the rule"
            )
        return runner


def _code_of(runner: Runner) -> tuple[str, str]:
    """JAX's release, and the identity of a run. Identities can be compared only within a release."""
    with jax.enable_x64():
        return jax.__version__, runner.program.blueprint.digest


_compiling, _turns = threading.Lock(), itertools.count()


def _advance(shipment: _Shipment, piece: Piece, checkpoint: bytes | None) -> tuple[dict[str, np.ndarray] | bytes, int]:
    """The finished arrays or a checkpoint, and the updates done so far."""
    runner, workers = shipment.runner(), devices.workers()
    progress, device = Progress.from_bytes(checkpoint, runner, piece), workers[next(_turns) % len(workers)]
    runner.prepare(device)
    started = time.monotonic()
    for _ in progress.advance(runner, piece, device):
        if time.monotonic() - started > tasks.CHECKPOINT_SECONDS:
            return progress.to_bytes(runner), progress.updates
    return progress.arrays, progress.updates
