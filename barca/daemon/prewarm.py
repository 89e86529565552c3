"""A runner's Ray job: attached, and its workers warmed, before any run asks for them."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from barca.daemon.instance import Instance
from barca.daemon.prewarm_hint import PrewarmHint
from barca.errors import InfraError
from barca.runtime import ray_compat
from barca.runtime.dispatch.output import Printed
from barca.runtime.dispatch.pool import Pool, Worker
from barca.runtime.messages import Report, Waiting, Warm
from barca.runtime.project import Project

_MAX_WARM_WORKERS = 8
_BURST_SECONDS = 0.7
_START_SECONDS = 10
_WARM_SECONDS = 20
_ANSWER_SECONDS = 10
_SHELL_NOISE = ("_", "OLDPWD", "PWD", "SHLVL", "PYTEST_CURRENT_TEST")
_IGNORE_THEIR_FOLDER = {"numpy", "pandas", "polars", "pyarrow", "duckdb"}
"""Packages known to read nothing from the working directory as they are imported."""


class PrewarmedJob:
    """A `running.Workers`, and a `pool.Listener` while it warms."""

    def __init__(self, instance: Instance, engine: Connection, ray_ready: int) -> None:
        self._instance, self._engine, self._ray_ready = instance, engine, ray_ready
        self._pool: Pool | None = None
        self._thread: threading.Thread | None = None
        self._warm: Warm | None = None
        self._warming: set[int] = set()
        self._burst_until = 0.0
        self._sending = threading.Lock()
        self.spent = False
        self.expected: tuple[PrewarmHint, ...] = ()
        self.address = os.path.join(instance.folder, f"run-{os.getpid()}")

    def warm(self, warm: Warm, in_burst: bool) -> None:
        if not self._thread and not self._pool:
            self._burst_until = time.monotonic() + _BURST_SECONDS * in_burst
            self._warm = warm
            self._thread = threading.Thread(target=self._warm_up, args=(warm,), daemon=True)
            self._thread.start()

    def tell_engine(self, *message: object) -> None:
        with self._sending:
            self._engine.send(message)

    def pool(self, wanted: Warm, pristine: bool, project_modules: set[str]) -> Pool:
        self.spent = True
        if time.monotonic() < self._burst_until or not self._is_warm():
            self.tell_engine("hurried", wanted.root)
        if self._thread:
            self._thread.join()
        pool = self._pool or self._attach()
        if self._warm and self._warm.packages:
            pool.poll(0)
            unwanted = self._warming and not set(self._warm.packages) <= {
                *wanted.packages,
                *_IGNORE_THEIR_FOLDER,
            }
            if pristine or unwanted or not _suits(self._warm, wanted, project_modules):
                self._warming.clear()
                pool.discard_workers()
        deadline = time.monotonic() + _WARM_SECONDS
        while self._warming and time.monotonic() < deadline:
            pool.poll(1)
        if self._warming:  # an import that hangs is left to a step, which has a timeout and shows its output
            self._warming.clear()
            pool.discard_workers()
        return pool

    def release(self) -> None:
        self.spent = True
        if self._thread:
            self._thread.join()
        if self._pool:
            ray_compat.detach()

    def exit_status(self, pid: int) -> int | None:
        self.tell_engine("exit", pid)
        while self._engine.poll(_ANSWER_SECONDS):
            kind, *details = self._engine.recv()
            if kind == "exit" and details[0] == pid:
                return int(details[1])
        return None

    def expect(self, project: Project, wanted: Warm, at_once: int) -> None:
        self.expected = (PrewarmHint(project.settings, list(project.graph.files), wanted, at_once),)

    def ended(self, task: int, error: BaseException | None) -> None:
        self._warming.discard(task)

    def reported(self, worker: Worker, report: Report) -> bool:
        if isinstance(report, Waiting):
            self._warming.discard(report.task)
        return False

    def printed(self, stream: str, printed: Printed) -> None:
        """What a package prints as it is imported belongs to no run."""

    def died(self, worker: Worker) -> None:
        """Ray starts another when a task needs one."""

    def _is_warm(self) -> bool:
        if not (self._pool and self._thread) or self._thread.is_alive():
            return False
        self._pool.poll(0)
        return not self._warming

    def _attach(self) -> Pool:
        self.tell_engine("ray")
        os.read(self._ray_ready, 1)
        try:
            with open(self._instance.address_file) as file:
                address = file.read()
            if address.startswith("!"):
                raise RuntimeError(address[1:])
            self.tell_engine("job", ray_compat.attach_to_own(address))
        except Exception as error:
            if self.spent:
                os.kill(self._instance.pid, signal.SIGHUP)
            raise InfraError(
                f"Ray is not available: {error}", "Run the command again, which starts a new engine."
            ) from None
        self._pool = Pool(
            socket.create_server(self.address, family=socket.AF_UNIX, backlog=ray_compat.LOGICAL_CPUS)
        )
        self._pool.listener = self
        return self._pool

    def _warm_up(self, warm: Warm) -> None:
        with suppress(InfraError):  # a run will meet the same error, and report it
            pool, count = self._attach(), min(warm.workers, _MAX_WARM_WORKERS)
            self._warming = {pool.submit(warm, 1)[0] for _ in range(count)}
            deadline = time.monotonic() + _START_SECONDS
            while len(pool.workers) < len(self._warming) and time.monotonic() < deadline:
                pool.poll(0.1)
            if len(pool.workers) < len(self._warming):
                self._warming.clear()
            for worker in pool.workers:
                worker.send("go")
        if warm.store and not self.spent:
            from barca.store.remote.connections import import_library

            import_library(warm.store)


def _suits(warm: Warm, wanted: Warm, project_modules: set[str]) -> bool:
    """Whether packages imported for `warm` are just what the run would get by importing them itself."""
    packages = {package.partition(".")[0] for package in warm.packages}
    differing = {name for name, _ in warm.environ.items() ^ wanted.environ.items()}
    same_place = warm.root == wanted.root or packages <= _IGNORE_THEIR_FOLDER
    shadowed = not project_modules.isdisjoint(packages | _IGNORE_THEIR_FOLDER)
    return (
        same_place
        and not shadowed
        and not wanted.environ.get("PYTHONPATH")
        and "BARCA_ENV" not in differing
        and all(name in _SHELL_NOISE or name.startswith("BARCA_") for name in differing)
    )
