"""Getting a runner ready for the next run, on the guess that it will be like the last one.

The runner attaches to Ray as a new job, starts workers that import the last run's packages, and analyses
the project. A run that turns out to differ discards those workers.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from msgspec import structs

from barca.daemon.instance import START_FAILED, Instance
from barca.errors import InfraError
from barca.planner.graph import Graph
from barca.planner.observed import Fingerprints
from barca.planner.snapshot import snapshot_of
from barca.runtime import ray_compat
from barca.runtime.dispatch.local_pool import LocalPool
from barca.runtime.messages import Warm
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.store.known_hits import find_hits
from barca.system import linux, log
from barca.tracking.implicit import SETTINGS_FILES

_MAX_WARM_WORKERS = 8
_BURST_SECONDS = 0.7
_WARM_SECONDS = 20
_ANSWER_SECONDS = 10
_IGNORED_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL", "PYTEST_CURRENT_TEST")
_SAME_IN_ANY_FOLDER = {"numpy", "pandas", "polars", "pyarrow", "duckdb"}
"""Packages known to read nothing from the working directory as they are imported."""


class PrewarmHint(NamedTuple):
    """What the last run needed, and so what the next is likely to need."""

    settings: Settings
    files: list[str]
    warm: Warm
    at_once: int  # the most workers that it used

    def with_workers(self, most: int) -> "PrewarmHint":
        """Return this hint with at most that many workers, and at least one."""
        return self._replace(warm=structs.replace(self.warm, workers=max(1, min(most, self.warm.workers))))

    def read_project(self) -> None:
        """Analyse the project, so that this process and its forks find the unchanged files done."""
        with suppress(Exception):  # the next command reports any error
            snapshot_of(Graph(self.settings, self._present_files(), tolerant=self.settings.served))

    def plan_ahead(self) -> Generator[None, None, None]:
        """Do `read_project`, then find the cache hits, yielding now and then so that the caller can stop.

        This is for a runner, since a fork must not inherit an open ledger.
        """
        with suppress(Exception):
            graph = Graph(self.settings, self._present_files(), tolerant=self.settings.served)
            snapshot_of(graph)
            yield
            yield from find_hits(graph, self.settings.state_path)

    def _present_files(self) -> list[str]:
        return list(filter(os.path.exists, self.files))


class PrewarmedJob:
    """A runner's Ray job. It gives a run its `Workers`, and listens to the pool until then."""

    def __init__(self, instance: Instance, engine: Connection, ray_ready: int) -> None:
        self._instance, self._engine, self._ray_ready = instance, engine, ray_ready
        self._pool: LocalPool | None = None
        self._thread: threading.Thread | None = None
        self._warm: Warm | None = None
        self._settings_files: list[str] = []  # their signatures, from before the workers could read them
        self._burst_until = 0.0
        self._sending = threading.Lock()
        self.spent = False
        self.engine_pid = instance.pid
        self.next_hint: PrewarmHint | None = None
        self.address = instance.run_socket(os.getpid())

    def warm(self, warm: Warm, in_burst: bool) -> None:
        """Start workers in the background, unless this job has some already."""
        if not self._thread and not self._pool:
            self._burst_until = time.monotonic() + _BURST_SECONDS * in_burst
            self._warm, self._settings_files = warm, _settings_files(warm)
            self._thread = threading.Thread(target=self._start_workers, args=(warm,), daemon=True)
            self._thread.start()

    def await_workers(self) -> None:
        """Wait until the workers that `warm` asked for have started. Their imports may go on."""
        if self._thread:
            self._thread.join()

    def tell_engine(self, *message: object) -> None:
        with self._sending:
            self._engine.send(message)

    def pool(self, wanted: Warm, pristine: bool) -> LocalPool:
        self.spent = True
        if time.monotonic() < self._burst_until or not self._is_warm():
            self.tell_engine("burst", wanted.root)
        self.await_workers()
        may_be_preloaded = not pristine and suits(wanted, wanted)
        self.tell_engine("wanted", wanted if may_be_preloaded else None)
        pool = self._pool or self._attach()
        if self._warm and self._warm.packages:
            pool.poll(0)
            unwanted = pool.warming and not set(self._warm.packages) <= {
                *wanted.packages,
                *_SAME_IN_ANY_FOLDER,
            }
            outdated = self._settings_files != _settings_files(self._warm)
            if pristine or unwanted or outdated or not suits(self._warm, wanted):
                log.debug("discards the prewarmed workers, whose imports do not suit this run")
                pool.discard_workers()
                if pool.has_late_workers:  # they may be preloaded, and only the end of their job ends them
                    ray_compat.detach()
                    self._join_ray()
        deadline = time.monotonic() + _WARM_SECONDS
        while pool.warming and time.monotonic() < deadline:
            pool.poll(1)
        if pool.warming:  # an import that hangs is left to a step, which has a timeout and shows its output
            pool.discard_workers()
        return pool

    def release(self) -> None:
        self.spent = True
        self.await_workers()
        if self._pool:
            ray_compat.detach()

    def _exit_status(self, pid: int) -> int | None:
        if not linux.ENABLED:
            return None  # the worker is a child of Ray's, and not of the engine
        self.tell_engine("exit status", pid)
        while self._engine.poll(_ANSWER_SECONDS):
            kind, *details = self._engine.recv()
            if kind == "exit status" and details[0] == pid:
                return int(details[1])
        return None

    def expect(self, project: Project, wanted: Warm, at_once: int) -> None:
        self.next_hint = PrewarmHint(project.settings, list(project.graph.files), wanted, at_once)

    def _is_warm(self) -> bool:
        if not (self._pool and self._thread) or self._thread.is_alive():
            return False
        self._pool.poll(0)
        return not self._pool.warming

    def _attach(self) -> LocalPool:
        """Join Ray, and return an empty pool."""
        self._join_ray()
        server = socket.create_server(self.address, family=socket.AF_UNIX, backlog=ray_compat.LOGICAL_CPUS)
        self._pool = LocalPool(server, self._exit_status)
        return self._pool

    def _join_ray(self) -> None:
        """Wait for Ray to start, and attach to it as a new job."""
        self.tell_engine("start ray")
        log.debug("waits for Ray")
        os.read(self._ray_ready, 1)
        try:
            with open(self._instance.address_file) as file:
                address = file.read()
            if address.startswith(START_FAILED):
                raise RuntimeError(address.removeprefix(START_FAILED))
            self.tell_engine("attached", ray_compat.attach_to_own(address))
        except Exception as error:
            if self.spent:
                os.kill(self._instance.pid, signal.SIGHUP)
            raise InfraError(
                f"Ray is not available: {error}", "Run the command again, which starts a new engine."
            ) from None

    def _start_workers(self, warm: Warm) -> None:
        with suppress(InfraError):  # a run will meet the same error, and report it
            self._attach().warm(warm, min(warm.workers, _MAX_WARM_WORKERS))
        if warm.store and not self.spent:
            from barca.store.remote.connections import import_library

            import_library(warm.store)


def _settings_files(warm: Warm) -> list[str]:
    """Return the signatures of the project's files that packages read as they are imported."""
    return list(map(Fingerprints(warm.root, warm.environ, lambda _: None).signature, SETTINGS_FILES.values()))


def suits(warm: Warm, wanted: Warm) -> bool:
    """Return whether the packages imported for `warm` are what the run would get by importing them itself."""
    packages = {package.partition(".")[0] for package in warm.packages}
    differing = {name for name, _ in warm.environ.items() ^ wanted.environ.items()}
    same_place = warm.root == wanted.root or packages <= _SAME_IN_ANY_FOLDER
    return (
        same_place
        and not wanted.environ.get("PYTHONPATH")
        and "BARCA_ENV" not in differing
        and all(name in _IGNORED_VARIABLES or name.startswith("BARCA_") for name in differing)
    )
