"""The entry points of a worker. All of a run's work comes through one Ray task, `perform`."""

import os
import pickle
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NoReturn

from barca import isolation
from barca.runtime.messages import Began, Chunk, Job, Setup, Waiting, Warm
from barca.runtime.worker import cpu_limits, nesting
from barca.runtime.worker.channel import Channel, connect_locally
from barca.runtime.worker.execution import Executor
from barca.store import artifacts, values
from barca.system import limits, log
from barca.tracking import hooks
from barca.tracking.watcher import Watcher


class _Worker:
    """A worker on the run's own machine."""

    def __init__(self, address: str) -> None:
        with suppress(OSError):
            os.setpgid(0, 0)  # a worker is killed with its group, and one that Ray started may have none yet
        self._channel = Channel(partial(connect_locally, address))
        self._address = address
        self._environ: dict[str, str] = {}
        self._may_have_used_a_gpu = False

    def await_run(self, task: int, warm: Warm) -> tuple[int, Chunk] | None:
        """Warm this worker, then wait for the run's first task, which saves the 3 ms of starting a Ray
        task.
        """
        # Wait until every warming task has its own worker. One that came too late gets the run's setup.
        if isinstance(message := self._channel.received.get(), Setup):
            self._channel.received.put(message)
            return None
        self._warm(warm)
        self._channel.send(Waiting(task))
        _ = self.executor  # the setup comes first
        work: tuple[int, Chunk] | None = self._channel.received.get()
        return work

    def _warm(self, warm: Warm) -> None:
        """Import packages ahead of a run, under the environment that it is expected to have."""
        self._set_environment(warm.environ)
        self._may_have_used_a_gpu |= bool(warm.packages)
        import_packages(warm)
        with suppress(Exception):
            _warm_storage({package.partition(".")[0] for package in warm.packages})
        nesting.enable(self._address, join_as_nested)

    @cached_property
    def executor(self) -> Executor:
        setup: Setup = self._channel.received.get()
        self._set_environment(setup.environ)
        _apply_setup(self._channel, setup)
        cpu_limits.limit_nested_tasks(setup.capacity)
        watcher = Watcher(setup.snapshot, setup.environ, setup.digests, [os.path.dirname(self._address)])
        nesting.enable(self._address, join_as_nested)
        return Executor(self._channel, setup, watcher, setup.snapshot.root)

    def run(self, task: int, chunk: Chunk, shared: list[Any]) -> values.Packed | None:
        executor = self.executor
        cpu_limits.set_thread_count(self._environ)
        if chunk.gpus and not self._channel.interrupted:
            self._run_on_gpus(task, chunk, shared)
        self._may_have_used_a_gpu = True
        return executor.run(task, chunk, shared)

    def _run_on_gpus(self, task: int, chunk: Chunk, shared: list[Any]) -> NoReturn:
        """Run a chunk as this worker's only one: CUDA reads its variable once, and keeps memory until exit.

        Reads of the variable are recorded with the shell's value, so no result depends on the GPU.
        """
        if self._may_have_used_a_gpu:
            self._channel.send(Began(task))
        else:
            with hooks.paused():
                os.environ[limits.VISIBLE_GPUS] = chunk.gpus
            for job in chunk.jobs:
                if isinstance(job, Job):
                    job.share = False  # only a Ray task that returns can put a result in the object store
            self.executor.run(task, chunk, shared)
        self.executor.hand_over()

    def _set_environment(self, environ: dict[str, str]) -> None:
        if environ != self._environ:
            self._environ = environ
            set_environment(environ)


class _NodeWorker:
    """A worker on a node of a cluster."""

    def __init__(self, address: str) -> None:
        from barca.runtime.cluster.node.bootstrap import NodeSession
        from barca.runtime.cluster.node.executor import NodeExecutor

        session = NodeSession(address)
        setup = session.apply_setup()
        _apply_setup(session.channel, setup)
        nesting.enable(address, join_as_nested)
        self.executor: Executor = NodeExecutor(session, setup)
        self.run = self.executor.run


def set_environment(environ: dict[str, str]) -> None:
    """Give this process the variables of a run's shell, beside Ray's own."""
    wanted = {name: value for name, value in os.environ.items() if name.startswith("RAY_")} | environ
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())
    cpu_limits.set_thread_count(environ)
    cpu_limits.shorten_spinning(environ)
    time.tzset()
    tempfile.tempdir = None
    sys.dont_write_bytecode = bool(environ.get("PYTHONDONTWRITEBYTECODE"))


def import_packages(warm: Warm) -> None:
    """Import a run's packages ahead of it, with the hooks that watch them."""
    hooks.install(None)
    isolation.install_hooks()
    with suppress(OSError):
        os.chdir(warm.root)
    for package in warm.packages:
        with suppress(Exception):  # the step that needs it will report why it fails
            import_module(package)


def _warm_storage(packages: set[str]) -> None:
    """Store and load a value of each kind that the run may have, since the first time is much slower."""
    with tempfile.TemporaryDirectory() as folder:
        values.warm(packages, folder)
        artifact = artifacts.write(folder, "json", "example", values.pack([0], None))
        values.decode(artifacts.read_bytes(folder, artifact), artifact.format, None)


def _apply_setup(channel: Channel, setup: Setup) -> None:
    os.umask(setup.umask)
    channel.streams.mark = setup.mark
    sys.argv = ["barca"]
    channel.project_modules = list(setup.snapshot.modules)
    if setup.debug:
        log.forward_to(channel.log)
        log.debug("joined the run, with %d modules imported", len(sys.modules))


_worker: _Worker | _NodeWorker | None = None


def _joined(address: str) -> _Worker | _NodeWorker:
    global _worker
    _worker = _worker or (_Worker(address) if address.startswith("/") else _NodeWorker(address))
    return _worker


def perform(address: str, task: int, payload: bytes, shared: list[Any]) -> tuple[None, values.Packed | None]:
    """Run a chunk, or warm the worker.

    The first return value only tells the run that the task is over. The second is a large result, if any.
    """
    worker, work = _joined(address), pickle.loads(payload)
    if isinstance(work, Warm):
        assert isinstance(worker, _Worker)
        task, work = worker.await_run(task, work) or (task, None)
    return None, worker.run(task, work, shared) if work else None


def join_as_nested() -> None:
    """Join the run as the worker of a step's own Ray task or actor. Ray calls this: see `nesting`."""
    with suppress(OSError):
        os.setpgid(0, 0)
    names = os.environ.get(nesting.GIVEN_NAMES, "").split("=")
    given = {name: os.environ.pop(name) for name in names if name in os.environ}
    executor = _joined(os.environ[nesting.VARIABLE].partition(" ")[2]).executor
    os.environ.update(given)
    executor.serve_nested()
