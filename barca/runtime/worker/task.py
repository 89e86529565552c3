"""The one Ray task: whatever a run asks of a worker comes through `perform`."""

import os
import pickle
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from barca.runtime.messages import Chunk, Setup, Warm
from barca.runtime.worker import hooks
from barca.runtime.worker.channel import Channel
from barca.runtime.worker.execution import Executor
from barca.store import values

_SET_BY_RAY_PER_TASK = "OMP_NUM_THREADS"


class _Worker:
    def __init__(self, address: str) -> None:
        self._channel = Channel(address)
        self._executor: Executor | None = None
        self._environ: dict[str, str] = {}

    def warm(self, warm: Warm) -> None:
        """Import packages ahead of a run, under the environment that it is expected to have."""
        # Held until every warming task has a worker of its own. One that came too late gets the run's setup.
        if isinstance(message := self._channel.received.get(), Setup):
            self._channel.received.put(message)
            return
        self._set_environment(warm.environ)
        hooks.install(None)
        with suppress(OSError):
            os.chdir(warm.root)
        for package in warm.packages:
            with suppress(Exception):  # the step that needs it will report why it fails
                import_module(package)
        with suppress(Exception):
            values.warm({package.partition(".")[0] for package in warm.packages})

    def run(self, task: int, chunk: Chunk, shared: list[Any]) -> values.Packed | None:
        if self._executor is None:
            setup: Setup = self._channel.received.get()
            self._set_environment(setup.environ)
            os.umask(setup.umask)
            sys.argv = ["barca"]
            self._channel.project_modules = list(setup.snapshot.modules)
            self._executor = Executor(self._channel, setup)
        # Ray's default would hold numpy and pyarrow to one thread, and Ray removes it after each task.
        if _SET_BY_RAY_PER_TASK in self._environ:
            os.environ[_SET_BY_RAY_PER_TASK] = self._environ[_SET_BY_RAY_PER_TASK]
        else:
            os.environ.pop(_SET_BY_RAY_PER_TASK, None)
        return self._executor.run(task, chunk, partial(_fetch, shared))

    def _set_environment(self, environ: dict[str, str]) -> None:
        if environ == self._environ:
            return
        self._environ = environ
        wanted = {name: value for name, value in os.environ.items() if name.startswith("RAY_")} | environ
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        time.tzset()
        tempfile.tempdir = None
        sys.dont_write_bytecode = bool(environ.get("PYTHONDONTWRITEBYTECODE"))


def _fetch(references: list[Any], position: int) -> values.Packed:
    """Only when a step needs it, since this imports pyarrow, which must see the run's environment."""
    import ray

    with hooks.paused():
        packed: values.Packed = ray.get(references[position])
    return packed


_worker: _Worker | None = None


def perform(address: str, task: int, payload: bytes, shared: list[Any]) -> tuple[None, values.Packed | None]:
    """The first return value only tells the run that the task is over. The second may be large."""
    global _worker
    _worker = _worker or _Worker(address)
    work = pickle.loads(payload)
    if isinstance(work, Warm):
        _worker.warm(work)
        return None, None
    return None, _worker.run(task, work, shared)
